# shellcheck shell=bash
# What the steps of the units and of the packages share.

unit=zklb-agent
config=/etc/zklb/agent.toml
output=$(mktemp)
trap '(($? == 0)) || journalctl --unit $unit --lines 30 --no-pager >&2' EXIT

step() { echo "$SECONDS s: $*"; }
fail() {
    echo "error: $*" >&2
    exit 1
}

# eventually COMMAND...: waits until it succeeds.
eventually() {
    local deadline=$((SECONDS + 40))
    until "$@" >"$output" 2>&1; do
        ((SECONDS < deadline)) || fail "waited in vain for: $*; $(cat "$output")"
        sleep 0.1
    done
}

property() { systemctl show --value --property "$1" $unit; }
is() { [[ $(property "$1") == "$2" ]]; }
logged() { journalctl --unit $unit --output cat | grep -- "$1"; }
ready() { curl --silent --show-error --fail-with-body 127.0.0.1:9090/readyz; }
observed() { curl --silent 127.0.0.1:9090/metrics | grep -E "^zklb_server_sessions\{.*\"redis\".* $1$"; }
processes() { pgrep --euid zklb | xargs; }
alone() { is ActiveState active && is MainPID "$(processes)"; }
has_succeeded() { ! is MainPID "$1" && ! is MainPID 0 && is ActiveState active; }

# clients ARGUMENT...: starts clients.py. `none_lost` ends it.
clients() {
    : >clients.log
    python3 tests/clients.py "$@" >clients.log 2>&1 &
    clients=$!
    eventually grep connected clients.log
}
none_lost() {
    kill "$clients" || true
    wait "$clients" || fail "a client noticed: $(tail -n 1 clients.log)"
    echo "    $(tail -n 1 clients.log)"
}
