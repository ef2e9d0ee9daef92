#!/usr/bin/env bash
# Stands in for curl and wget: answers a request for uv's installer, and passes on all others.
layer=/tests/.offline program=${0##*/}
PATH=${PATH//$layer\/bin:/}
if [[ ! $* =~ astral\.sh/uv/.*install\.sh|astral-sh/uv/releases/.*installer\.sh ]]; then
    # The script may have skipped installing the program, because it found this one.
    command -v "$program" >/dev/null || "$layer/bin/apt-get" install "$program" >/dev/null 2>&1
    exec "$program" "$@"
fi
target=- previous=''
for word; do
    [[ $program = curl && $previous =~ ^(-[a-zA-Z]*o|--output)$ ]] && target=$word
    [[ $program = wget && $previous =~ ^(-[a-zA-Z]*O|--output-document)$ ]] && target=$word
    [[ $program = curl && $word =~ ^-[a-zA-Z]*O$ ]] && target=install.sh
    previous=$word
done
[[ $program = wget && ! $* =~ (^|\ )(-[a-zA-Z]*O|--output-document) ]] && target=install.sh
[[ $target = - ]] || exec >"$target"
printf '%s\n' "$(<"$layer/install-uv.sh")"
