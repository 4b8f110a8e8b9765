# shellcheck shell=bash
# shellcheck disable=SC2154 # scripts/brokers sets `dir`
# The background processes of the server instance in $dir.

# Prints the pid, start time and boot id of a live process, which identify it even if its pid is reused.
get_process_identity() {
    local stat fields
    stat=$(cat "/proc/$1/stat" 2>/dev/null) || return 1
    read -ra fields <<<"${stat##*) }"
    # A process whose main thread has exited appears as a zombie while its other threads keep its ports open.
    [[ ${fields[0]} != [ZX] || ${fields[17]} -gt 1 ]] || return 1
    echo "$1 ${fields[19]} $(</proc/sys/kernel/random/boot_id)"
}

# spawn_process NAME COMMAND…: the command outlives this script, and does not inherit its lock.
spawn_process() {
    local process=$1
    shift
    : >"$dir/$process.log"
    (cd "$dir" && exec setsid "$@") </dev/null >>"$dir/$process.log" 2>&1 9>&- &
    get_process_identity $! >"$dir/$process.pid" || true
    disown
}

is_running() {
    local record
    record=$(cat "$dir/$1.pid" 2>/dev/null) || return 1
    [[ -n $record && $(get_process_identity "${record%% *}") == "$record" ]]
}

# SIGKILL is right for both callers: a test needs a crash, and `down` deletes the data anyway.
kill_process() {
    local pid children child
    if is_running "$1"; then
        read -r pid _ <"$dir/$1.pid"
        # PostgreSQL's children leave its process group. SIGSTOP keeps the parent from forking more of them.
        kill -STOP "$pid" 2>/dev/null || true
        read -ra children <<<"$(cat "/proc/$pid"/task/*/children 2>/dev/null </dev/null)"
        kill -KILL -- "${children[@]}" "-$pid" "$pid" 2>/dev/null || true
        while is_running "$1"; do sleep 0.05; done
        for child in "${children[@]}"; do
            while get_process_identity "$child" >/dev/null; do sleep 0.05; done
        done
    fi
    rm -f "$dir/$1.pid"
}

# The server is killed first, because it may restart an auxiliary process that it finds dead.
kill_all_processes() {
    local file
    kill_process server
    for file in "$dir"/*.pid; do kill_process "$(basename "$file" .pid)"; done
}
