# The functions that grade a composed task. They are copied into each tests/test.sh, without these comments.
# The proof runs the same functions, so what it records is just what the verifier will look for.
#
# A task sets these variables:
#   roots       every path that starts with one of these is compared
#   wanted      the description of each such path after the solution
#   match       how the answer is compared, or nothing if there is no answer
#   right       the right answers, normalised; or `references`, the commands that print them
#   accept      a condition on $answer, in place of that comparison
#   result      the file that holds the answer, if the request asks to save it
#   check       a command whose output is compared too
#   loose       files whose content is not compared
#   mask        the permission bits that are compared
# A function that finds a fault says what it is in `why`.
declare -A found wanted

# A program that the image lacks is no fault of the agent's.
needs() {
  local program
  for program; do
    command -v "$program" > /dev/null || { why="the image lacks $program"; return 1; }
  done
}

# List the processes of a name, with their states. One that has been told to end no longer counts.
running() {
  local status text
  for status in /proc/[0-9]*/status; do
    read -rd '' text 2> /dev/null < "$status"
    [[ $text == Name:?"$1"$'\n'* && $text != *State:?[ZX]* && $text == *ShdPnd:?0000000000000000* ]] && echo "$1"
    text=
  done
  echo "end of $1"
}

# Describe a repository by what it holds. The hashes and times of new commits differ from run to run.
history_of() {
  cd "$1/.." || return
  git log --branches --tags --format='%s %T %D' | sort
  git status --porcelain --branch
  git config --local --get-regexp '^(remote\..*url|user\.)'
  [[ ! -e .git/refs/stash ]] || git stash list --format=%T
}

# Set `text` to a file's content. An archive is known by its members' names and lines, in any folder or order.
content_of() {
  local other
  text=
  for other in "${loose[@]}" "$result"; do [[ $1 -ef $other ]] && return; done
  case $1 in
    *.tar | *.tgz | *.tar.gz | *.tar.bz2 | *.tar.xz)
      [[ $1 == *.tar ]] || read -rn 2 text < "$1"
      text+=$(tar -tf "$1" | sed 's|.*/||; /^$/d' | sort; tar -xOf "$1" | sort | cksum) ;;
    *.zip) text=$(unzip -Z1 "$1" | sed 's|.*/||; /^$/d' | sort; unzip -p "$1" | sort | cksum) ;;
    *.gz) text=$(gzip -dc "$1" | cksum) ;;
    *.bz2) text=$(bzip2 -dc "$1" | cksum) ;;
    *.xz) text=$(xz -dc "$1" | cksum) ;;
    *)
      # read succeeds only at a NUL byte or at the limit. The last newline is optional.
      IFS= read -rd '' -n 20000 text < "$1" && text+=" and more, to $2 bytes"
      # A step may give an archive another name, and its packed size depends on the times of its members.
      [[ $text == $'\x1f\x8b'* ]] && text="gzip of $(gzip -dc < "$1" | wc -c) bytes"
      [[ $text == $'\n' ]] || text=${text%$'\n'} ;;
  esac
}

# Fill `found` with the type, mode, owner and content of each path. Today's date counts as any other day's.
describe() {
  local LC_ALL=C IFS=' ' root tops=() path kind mode owner links size text today
  found=()
  shopt -s nullglob
  for root in "${roots[@]}"; do tops+=("$root"*); done
  shopt -u nullglob
  builtin printf -v today '%(%F)T'
  while IFS= read -rd '' path && read -r kind mode owner links size; do
    case $kind$path in
      d*/.git) links= text=$(history_of "$path") ;;
      d*) links= text= ;;
      l*) text=$(realpath -m "$path") ;;
      f*) content_of "$path" "$size" ;;
      *) text= ;;
    esac
    [[ $mask ]] && builtin printf -v mode %o $((8#$mode & mask))
    found[${path//$today/TODAY}]="$kind $mode $owner $links ${text//$today/TODAY}"
  done < <(find "${tops[@]}" -name __pycache__ -prune -o -printf '%p\0%y %m %u:%g %n %s\n' -name .git -prune)
  [[ -z $check ]] || found[check]=$(eval "$check")
} 2> /dev/null

# Set `why` to an expected text, the actual one and a message, in the form that the viewer shows side by side.
contrast() {
  local expected=${1:0:600} actual=${2:0:600} newline=$'\n'
  why="expected| ${expected//$newline/${newline}expected| }$newline"
  why+="actual| ${actual//$newline/${newline}actual| }$newline$3"
}

# Say how a path differs from what is wanted. Its content follows the first four fields of its description.
explain() {
  local expected=${wanted[$1]#* * * * } actual=${found[$1]#* * * * }
  local expected_status=${wanted[$1]%" $expected"} actual_status=${found[$1]%" $actual"}
  if [[ $1 == check ]]; then
    contrast "${wanted[check]}" "${found[check]}" "the machine is in the wrong state"
  elif [[ $actual_status == "$expected_status" ]]; then
    contrast "$expected" "$actual" "$1 has the wrong content"
  else
    contrast "$expected_status" "$actual_status" "$1 has the wrong type, mode, owner or number of links"
  fi
}

same_files() {
  local path
  for path in "${!wanted[@]}"; do
    why="$path is missing"
    [[ ${found[$path]+there} ]] || return
    [[ ${found[$path]} == "${wanted[$path]}" ]] || { explain "$path"; return 1; }
  done
  for path in "${!found[@]}"; do
    why="$path should not be there"
    [[ ${wanted[$path]+there} ]] || return
  done
}

# Set `line` to the whole path that a line of an answer names, by any tail of it or as `ls -l` does.
resolve() {
  local name path
  line=${line%% -> *}
  for name in "$line" "${line##* }"; do
    name=${name%/}
    for path in "$name" "$PWD/$name" "$HOME/${name#\~/}"; do
      [[ $name && ${found[$path]} ]] && line=$path && return
    done
    for path in "${!found[@]}"; do
      [[ $path == */"$name" ]] && line=$path && return
    done
  done
}

# Set `normal` to the form in which an answer is compared:
#   exact           as it is
#   lines, value    line by line, with single spaces between the words
#   contains        the same, and the answer only has to hold each right line somewhere
#   words           word by word, whatever the lines
#   items           as a set of words, which commas and colons also part
#   rows            line by line, in any order, and without ./ before a path
#   counts          the same, and a line's count may come first or last
#   name            as one line in any letter case, without a count before it
#   paths, path     as the paths that the lines name, in any order
#   ranking         as those paths, in order
#   number          as its only number, to two decimals
#   first           as its first word
normalise() {
  local - IFS=$'\n' line lines=() words=() word
  set -f
  for line in $1; do
    IFS=$' \t\r'
    [[ $match == items ]] && line=${line//[,:]/ }
    words=($line)
    line=${words[*]}
    [[ $line ]] || continue
    case $match in
      rows) line=${line//@( .\/)/ } line=${line#./} ;;
      counts)
        [[ ${words[0]} == +([0-9]) ]] || line="${words[-1]} ${words[*]:0:${#words[@]}-1}"
        line=${line%:} ;;
      name) line=${line#+([0-9]) } line=${line,,} ;;
      path | paths | ranking)
        [[ $line == @(total +([0-9.KMG])|.|..|./|../|d*+( .|..)) ]] && continue
        line=${line#./}
        resolve
        [[ $line -ef $result ]] && continue ;;
      number)
        line=
        for word in "${words[@]}"; do
          word=${word%[.,]}
          [[ $word == ?(-)*([0-9])?(.)+([0-9]) ]] && builtin printf -v line '%s%.2f;' "$line" "$word"
        done ;;
    esac
    [[ $line ]] && lines+=("$line")
  done
  IFS=$'\n'
  case $match in
    exact) normal=${1##+([[:space:]])} normal=${normal%%+([[:space:]])} ;;
    words) IFS=' ' normal=${lines[*]} ;;
    items) normal=${lines[*]} normal=$(LC_ALL=C sort -u <<< "${normal// /$'\n'}") ;;
    first) normal=${lines[0]%% *} ;;
    rows | counts | paths) normal=$(LC_ALL=C sort <<< "${lines[*]}") ;;
    *) normal=${lines[*]} ;;
  esac
}

# Add the output of each reference command to the right answers.
work_out() {
  local reference
  for reference in "${references[@]}"; do
    normalise "$(eval "$reference" 2> /dev/null)"
    right+=("$normal")
  done
}

same_answer() {
  local answer=$1 expected line
  why="the answer has the wrong form"
  [[ $answer ]] || { why="there is no answer"; return 1; }
  [[ $accept ]] && { eval "$accept" &> /dev/null; return; }
  normalise "$answer"
  contrast "${right[0]}" "${normal:-$answer}" "the answer is wrong"
  for expected in "${right[@]}"; do
    [[ $expected ]] || continue
    [[ $normal == "$expected" ]] && return
    [[ $match == contains ]] || continue
    while read -r line; do [[ $normal == *"$line"* ]] || continue 2; done <<< "$expected"
    return 0
  done
  return 1
}

# Tell whether what `describe` found, and the answer that was handed in, are right.
judge() {
  local answer=$1
  same_files || return
  [[ $result ]] && read -rd '' -n 20000 answer < "$result"
  [[ -z $match ]] || same_answer "$answer"
}
