# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables
# Azurite, Microsoft's emulator of Azure Blob Storage. The fixture writes config/accounts.

version=3.38.0
ready_line='successfully listens'
port_names=(client)

server_install() {
    require_program npm "it installs Azurite; install Node.js 26"
    [[ ! -d $prefix/$version ]] || return 0
    log_message "installing azurite $version"
    rm -rf "$prefix/partial"
    npm install --prefix "$prefix/partial" --ignore-scripts --no-audit --no-fund \
        --loglevel error "azurite@$version"
    mv "$prefix/partial" "$prefix/$version"
}

server_start() {
    mkdir -p "$dir/data"
    spawn_process server env -i PATH="$PATH" AZURITE_ACCOUNTS="$(<"$dir/config/accounts")" \
        "$prefix/$version/node_modules/.bin/azurite-blob" --location "$dir/data" --silent \
        --blobHost 127.0.0.1 --blobPort "$(get_port client)" --disableTelemetry --skipApiVersionCheck
}
