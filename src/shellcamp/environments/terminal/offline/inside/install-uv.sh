#!/bin/sh
# Stands in for uv's installer: puts the uv that was prepared for this verifier where that would.
folder=${UV_INSTALL_DIR:-${UV_UNMANAGED_INSTALL:-${XDG_BIN_HOME:-$HOME/.local/bin}}}
mkdir -p "$folder" && rm -f "$folder/uv" "$folder/uvx" "$folder/env" || exit
ln -s /tests/.offline/uv.sh "$folder/uv"
ln -s /tests/.offline/uv.sh "$folder/uvx"
printf 'case ":$PATH:" in *:"%s":*) ;; *) export PATH="%s:$PATH" ;; esac\n' "$folder" "$folder" >"$folder/env"
