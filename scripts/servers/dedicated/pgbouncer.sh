# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables
# Debian's PgBouncer. The fixture writes config/pgbouncer.ini.

ready_line='process up'
port_names=(client)

# The package is unpacked with its missing libraries, since installing it would start a service.
server_install() {
    [[ ! -d $prefix/root ]] || return 0
    require_program apt-get "it downloads pgbouncer; use Debian, or pass -- --skip pgbouncer"
    log_message "installing pgbouncer"
    local as_root=(env) packages archive
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update --quiet
    packages=$(apt-get install --simulate --reinstall --no-install-recommends pgbouncer |
        awk '$1 == "Inst" { print $2 }')
    rm -rf "$prefix/partial"
    mkdir -p "$prefix/partial"
    # shellcheck disable=SC2086 # package names are single words
    (cd "$prefix/partial" && apt-get download --quiet $packages)
    for archive in "$prefix"/partial/*.deb; do dpkg --extract "$archive" "$prefix/partial"; done
    mv "$prefix/partial" "$prefix/root"
}

server_start() {
    local libraries=("$prefix"/root/usr/lib/*-linux-*)
    # Like PostgreSQL, it refuses to run as root.
    local as_user=(env -i "LD_LIBRARY_PATH=${libraries[0]:-$prefix/root/usr/lib}")
    ((EUID != 0)) || as_user=(unshare --user --map-user=65534 --map-group=65534 "${as_user[@]}")
    spawn_process server "${as_user[@]}" "$prefix/root/usr/sbin/pgbouncer" "$dir/config/pgbouncer.ini"
}
