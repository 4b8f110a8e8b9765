# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables

image=postgres:18
# A standby logs "read-only connections" after these words.
ready_line='database system is ready to accept'
port_names=(client)

server_install() { install_conda_package "$prefix" postgresql 18.6; }

server_configure() {
    cat "$root/scripts/servers/postgresql.conf" - >"$dir/config/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
port = $(get_port client)
CONF
}

server_start() {
    # PostgreSQL refuses to run as root. In a user namespace, root has another uid but still owns
    # the cache directory, which a different user could not access.
    local as_user=(env -i LANG=C.UTF-8)
    ((EUID != 0)) || as_user=(unshare --user --map-user=65534 --map-group=65534 "${as_user[@]}")
    if [[ ! -d $dir/data ]]; then
        echo postgres >"$dir/password"
        # With the default of 4096 iterations, each login costs an unoptimized client 50 ms of CPU.
        "${as_user[@]}" "$prefix/bin/initdb" --pgdata "$dir/data" --no-sync --username postgres \
            --auth scram-sha-256 --set scram_iterations=1 --pwfile "$dir/password" >/dev/null
    fi
    # A killed server leaves this file, and another process may since have reused its pid.
    rm -f "$dir/data/postmaster.pid"
    spawn_process server "${as_user[@]}" "$prefix/bin/postgres" -D "$dir/data" \
        -c "config_file=$dir/config/postgresql.conf" -c unix_socket_directories=
}

# server_ctl PROGRAM ARG…: runs a client program, such as psql or pg_basebackup.
server_ctl() { env -i LANG=C.UTF-8 "$prefix/bin/$1" "${@:2}"; }

server_url() { echo "postgres://postgres:postgres@127.0.0.1:$1/postgres"; }
