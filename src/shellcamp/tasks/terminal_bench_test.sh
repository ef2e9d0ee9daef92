#!/bin/bash
# Run a task of Terminal-Bench's first format, whose verdict is read from what its script prints.
# Only bash's own commands are used, because the agent may have changed any program of the image.
parser=@PARSER@
end="end-of-the-tests-$RANDOM$RANDOM$RANDOM"
declare -A results=()
started='' text=''
shopt -s extglob

# After pytest's first summary, each line that starts with a status gives the result of one test.
read_pytest_line() {
    local status name
    if [[ ! $started ]]; then
        [[ ${1,,} =~ =[[:space:]]*short\ test\ summary\ info[[:space:]]*= ]] && started=yes
        return
    fi
    [[ $1 =~ ^[[:space:]]*([A-Z]+):*[[:space:]]+(.*[^[:space:]]) ]] || return
    status=${BASH_REMATCH[1]} name=${BASH_REMATCH[2]}
    [[ $status = FAILED ]] && name=${name% - *}
    case $status in
        PASSED | SKIPPED | XFAIL) results[test ${name#*::}]=1 ;;
        FAILED | ERROR | XPASS) results[test ${name#*::}]=0 ;;
    esac
}

# The other suites print one phrase between two marker lines. Without the markers there is no result.
read_marked_result() {
    local first="$1 results starts here" last="$1 results ends here" block
    [[ $text = *"$first"* && $text = *"$last"* ]] || return
    block=${text#*"$first"}
    block=${block%"$last"*}
    results[all]=0
    [[ $block =~ ^[[:space:]]*"$2"[[:space:]]*$ ]] && results[all]=1
}

# The last line is a marker, because a service that the script leaves running keeps the pipe open.
while IFS= read -r line && [[ $line != "$end" ]]; do
    printf '%s\n' "$line"
    line=${line%$'\r'}
    [[ $line = *$'\e'* ]] && line=${line//$'\e'\[*([0-9;])[A-Za-z]/}
    if [[ $parser = pytest ]]; then read_pytest_line "$line"; else text+=$line$'\n'; fi
done < <("$BASH" /tests/run-tests.sh 2>&1; printf '\n%s\n' "$end")

case $parser in
    swebench) read_marked_result SWEBench PASSED ;;
    sweperf) read_marked_result SWE-Perf PASSED ;;
    mlebench) results[all]=0; read_marked_result MLEBench 'ALL TESTS PASSED' ;;
    swelancer)
        text=${text,,} results[all]=0
        [[ $text = *user_tool* && $text = *completed* && $text != *'swe lancer failure'* ]] && results[all]=1
        [[ $text = *'swe lancer success'* ]] && results[all]=1
        ;;
esac

if ((${#results[@]} == 0)); then
    printf 'run-tests.sh printed no result that the parser "%s" can read\n' "$parser"
    exit 1
fi
reward=1
[[ ${results[*]} = *0* ]] && reward=0
printf '%s\n' "$reward" >/logs/verifier/reward.txt
