# fumehood's Bash interpreter. Cells come on the channel as "ID\0CODE\0", and answers go back as JSON.
#
# `exit`, `set -e` and an interrupt all end a shell. So when this one ends, it writes down its state and
# executes itself again, which leaves its directory, descriptors and background jobs as they are.
# shellcheck shell=bash

__fumehood_reply() {
    local error=null message="the cell ended with exit code $1"
    [[ $1 == 0 ]] || error="{\"name\":\"ExitStatus\",\"message\":\"$message\",\"traceback\":\"$message\\n\"}"
    builtin printf '\n{"type":"done","id":"%s","error":%s}\n' "$__fumehood_id" "$error" >&250
    __fumehood_id=
}

__fumehood_state() {
    local __fumehood_name IFS=$'\n'
    for __fumehood_name in $(builtin compgen -v); do
        case $__fumehood_name in
            BASH | BASH_* | BASHOPTS | BASHPID | SHELLOPTS | FUNCNAME | GROUPS | DIRSTACK | PIPESTATUS | IFS | _) ;;
            EUID | UID | PPID | RANDOM | SRANDOM | LINENO | EPOCH* | __fumehood_name | __fumehood_code) ;;
            *) builtin declare -p "$__fumehood_name" ;;
        esac
    done
    builtin shopt -p
    builtin shopt -po pipefail noglob noclobber allexport
    builtin declare -f
    builtin alias -p
}

__fumehood_restart() {
    builtin trap : INT
    exec "$BASH" --norc -c "$BASH_EXECUTION_STRING" bash "$__fumehood_status" \
        0< <(__fumehood_state 2>/dev/null) 1>&251 2>&252
}

# Strict mode and tracing last for one cell, as they would for one script.
__fumehood_settle='{ __fumehood_status=$?; builtin set +euxv; builtin trap - ERR DEBUG RETURN; } 2>/dev/null'

builtin trap : INT
if (($#)); then
    # shellcheck disable=SC1091
    builtin source /dev/stdin 2>/dev/null
    # Without its state this is no longer the same interpreter, and must not pass for it.
    [[ -v __fumehood_id ]] || builtin exit 1
    exec 0</dev/null
    [[ -z $__fumehood_id ]] || __fumehood_reply "$1"
    builtin set --
else
    exec 250<&3 3<&- 251>&1 252>&2
    builtin shopt -s expand_aliases
    builtin printf '{"type":"ready"}\n' >&250
fi

while IFS= TMOUT='' builtin read -r -d '' -u 250 __fumehood_id && IFS= builtin read -r -d '' -u 250 __fumehood_code; do
    # shellcheck disable=SC2064
    builtin trap "$__fumehood_settle; __fumehood_restart" EXIT
    builtin trap 'builtin exit 130' INT
    # The loop is for a stray `break` or `continue` to end.
    for _ in once; do builtin eval -- "$__fumehood_code"; done
    { builtin eval "$__fumehood_settle"; } 2>/dev/null
    builtin trap : INT
    exec 0</dev/null 1>&251 2>&252
    __fumehood_reply "$__fumehood_status"
done
builtin trap - EXIT
