#!/usr/bin/env bash
# Runs the prepared uv or uvx. A Python that could not be had is replaced by the one chosen in its place.
layer=/tests/.offline
declare -A replacements=()
while read -r path version; do replacements[$version]=$path; done <"$layer/pythons"
words=() previous=''
for word; do
    version=${word#--python=}
    if [[ $version && ${replacements[$version]} && ($previous =~ ^(-p|--python|pin)$ || $version != "$word") ]]; then
        words+=("${word%"$version"}${replacements[$version]}")
    else
        words+=("$word")
    fi
    previous=$word
done
[[ $UV_PYTHON && ${replacements[$UV_PYTHON]} ]] && UV_PYTHON=${replacements[$UV_PYTHON]}
# Each Python that the script asks for has been installed or replaced already.
[[ ${0##*/} = uv && "$1 $2" = "python install" ]] && exit 0
exec "$layer/uv/${0##*/}" "${words[@]}"
