#!/usr/bin/env bash
# Stands in for apt and apt-get: installs from the packages that were prepared for this verifier.
layer=/tests/.offline
PATH=${PATH//$layer\/bin:/}
action='' words=()
for word; do
    [[ ! $action && $word =~ ^(update|install)$ ]] && action=$word
    [[ $word = [a-z0-9]*=* && -e $layer/unpinned/${word%%=*} ]] && word=${word%%=*}
    words+=("$word")
done
[[ $action = update ]] && exit 0
[[ $action = install ]] || exec "${0##*/}" "$@"

# apt gets lists of its own, so that the image's sources and lists stay as the agent left them.
lists=$(mktemp -d) && mkdir "$lists/partial" || exit
trap 'rm -rf "$lists"' EXIT
echo "deb [trusted=yes] file:$layer/debs ./" >"$lists/partial/prepared.list"
options=(
    -o "Dir::Etc::SourceList=$lists/partial/prepared.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
    -o APT::Sandbox::User=root -o APT::Get::List-Cleanup=false
)
[[ -s $layer/debs/Packages ]] && apt-get "${options[@]}" update >/dev/null 2>&1
DEBIAN_FRONTEND=noninteractive apt-get "${options[@]}" --yes "${words[@]}"
