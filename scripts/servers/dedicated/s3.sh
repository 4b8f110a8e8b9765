# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables
# SeaweedFS, for its S3 API. The fixture writes its accounts to config/s3.json.

ready_line='Start Seaweed S3 API Server'
port_names=(client client-grpc master master-grpc volume volume-grpc filer filer-grpc)

server_install() { install_conda_package "$prefix" seaweedfs 4.18; }

server_start() {
    local component flags=()
    for component in master volume filer; do
        flags+=("-$component.port=$(get_port "$component")" "-$component.port.grpc=$(get_port "$component-grpc")")
    done
    mkdir -p "$dir/data"
    spawn_process server env -i HOME="$dir" "$prefix/bin/weed" server -dir="$dir/data" \
        -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false "${flags[@]}" \
        -master.raftHashicorp -master.electionTimeout=300ms -master.heartbeatInterval=100ms \
        -master.volumeSizeLimitMB=256 -volume.max=32 -volume.minFreeSpace=0 \
        -filer.localSocket=filer.sock -s3.localSocket=s3.sock \
        -s3 -s3.config="$dir/config/s3.json" -s3.port.iceberg=0 \
        -s3.port="$(get_port client)" -s3.port.grpc="$(get_port client-grpc)"
}

# SeaweedFS has no flag that changes the paths of these sockets.
server_cleanup() {
    local component
    for component in master volume filer; do
        rm -f "/tmp/seaweedfs-$component-grpc-$(get_port "$component-grpc").sock"
    done
    rm -f "/tmp/seaweedfs-s3-grpc-$(get_port client-grpc).sock"
}
