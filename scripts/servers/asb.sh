# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables
# The stand-in for Azure Service Bus, built from this checkout.

image=
ready_line='ready at'
port_names=(client http)

# Each instance gets its own copy of the binary, because checkouts share $prefix.
server_install() {
    require_program cargo "it builds the Service Bus stand-in; install Rust with rustup"
    cargo install --quiet --locked --debug --force --no-track --root "$dir" \
        --path "$root/integration-tests/asb-standin"
}

server_configure() { :; }

server_start() { spawn_process server "$dir/bin/asb-standin" 127.0.0.1 "$(get_port client)" "$(get_port http)"; }

# server_url PORT [HTTP_PORT]. Microsoft's emulator uses the same key.
server_url() {
    printf '%s;' "Endpoint=sb://127.0.0.1:$1" SharedAccessKeyName=RootManageSharedAccessKey \
        SharedAccessKey=SAS_KEY_VALUE UseDevelopmentEmulator=true
    echo "ManagementEndpoint=http://127.0.0.1:${2:-$(get_port http)}"
}
