# Prove composed tasks one after another, in one sandbox. The functions of judge.sh come before this text.
#
# `attempt` takes a task's variables as a script: those of judge.sh, and `workdir`, `programs`, `setup`,
# `turns`, `stumbles` and `most_shown`. It writes three fields to descriptor 3, each ended by a NUL: why the
# task is unfit or nothing, the solution's answer, and the lines of bash that say what the verifier wants.
scratch=/var/tmp/.proof
declare -A accounts
for file in /etc/{passwd,group,shadow,gshadow}; do
  [[ -e $file ]] && IFS= read -rd '' "accounts[$file]" < "$file"
done

# Run the turns as the agent's shell would, and stop at the first that goes otherwise than planned.
solve() {
  local turn status shown
  for turn in "${turns[@]:0:${#turns[@]}-1}"; do
    eval "$turn" &> $scratch/shown
    status=$?
    IFS= read -rd '' shown < $scratch/shown
    ((${#shown} <= most_shown)) || { echo "a turn prints too much: $shown" >&2; exit 1; }
    (((status != 0) == stumbles)) || { echo "a turn ends with $status: $shown" >&2; exit 1; }
    stumbles=0
  done
  # A command that prints may well end with another status than 0, as diff does.
  [[ $match ]] || set -e
  eval "${turns[-1]}" > $scratch/answer
  exit 0
}

prove() {
  local path errors untouched=()
  needs "${programs[@]}" || return
  (set -e; eval "$setup") &> $scratch/errors
  (($? == 0)) || { why="the set-up fails: $(< $scratch/errors)"; return 1; }
  cd "$workdir"
  if [[ -z $match ]]; then
    describe
    for path in "${!found[@]}"; do wanted[$path]=${found[$path]}; done
  fi

  (solve) 2> $scratch/errors
  (($? == 0)) || { why="the solution fails: $(< $scratch/errors)"; return 1; }
  [[ $match && -s $scratch/errors ]] && { why="the solution complains: $(< $scratch/errors)"; return 1; }
  describe
  # Doing nothing leaves the files as they were, and gives no answer.
  [[ -z $match ]] && same_files && { why="doing nothing passes"; return 1; }
  wanted=()
  for path in "${!found[@]}"; do wanted[$path]=${found[$path]}; done

  if [[ $match ]]; then
    read -rd '' answer < "${result:-$scratch/answer}"
    ((${#answer} < 15000)) || { why="the answer is too long"; return 1; }
    [[ $live ]] || { normalise "$answer"; right=("$normal"); }
    work_out
  fi
  judge "$answer" || { why=${why##*$'\n'}; return 1; }
}

record() {
  local LC_ALL=C path
  printf '%s\0%s\0' "$why" "$answer"
  for path in "${!wanted[@]}"; do printf 'wanted[%s]=%s\n' "${path@Q}" "${wanted[$path]@Q}"; done
  [[ $live || -z $match ]] || printf 'right=(%s)\n' "${right[*]@Q}"
  printf '\0'
}

clear_away() {
  local root file tops=()
  cd /
  for root in "${roots[@]}"; do tops+=("$root"*); done
  rm -rf "${tops[@]}"
  [[ $changes_accounts ]] || return
  for file in "${!accounts[@]}"; do printf %s "${accounts[$file]}" > "$file"; done
}

# With job control each task has a process group of its own, by which all that it started can be ended.
attempt() {
  set -m
  (
    set +m
    eval "$1"
    # Before && or ||, the function's `set -e` would have no effect.
    prove < /dev/null 3>&-
    (($? == 0)) && why=
    record >&3
    clear_away
  ) &
  wait $!
  kill -KILL -- -$! 2> /dev/null
}
