# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # scripts/brokers documents the shared variables

image=rabbitmq:4.4
ready_line='Server startup complete'
port_names=(client epmd distribution ctl)

# The newest release on conda-forge.
server_install() { install_conda_package "$prefix" rabbitmq-server 4.2.5; }

server_configure() {
    echo "listeners.tcp.default = 127.0.0.1:$(get_port client)" >"$dir/config/rabbitmq.conf"
}

# An empty environment, a separate epmd and a separate Erlang cookie isolate the node from any other
# RabbitMQ on the machine.
set_node_environment() {
    local loopback='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}' node=surebus
    # The nodes of a cluster each need a name.
    [[ ! -f $dir/config/node ]] || node=$(<"$dir/config/node")
    node_env=(
        env -i LANG=C.UTF-8 HOME="$dir" PATH="$prefix/bin:$PATH"
        ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT="$(get_port epmd)"
        RABBITMQ_NODENAME="$node@localhost" RABBITMQ_DIST_PORT="$(get_port distribution)"
        RABBITMQ_CONFIG_FILE="$dir/config/rabbitmq.conf"
        RABBITMQ_ENABLED_PLUGINS_FILE="$dir/config/enabled_plugins"
        RABBITMQ_MNESIA_BASE="$dir/data" RABBITMQ_LOG_BASE="$dir/log" RABBITMQ_LOGS=-
        RABBITMQ_SCHEDULER_BUSY_WAIT_THRESHOLD=none
        RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="$loopback" RABBITMQ_CTL_ERL_ARGS="$loopback"
        RABBITMQ_CTL_DIST_PORT_MIN="$(get_port ctl)"
    )
}

server_start() {
    set_node_environment
    spawn_process epmd "${node_env[@]}" epmd
    # Without this variable the start script forks, and the pid that we record is not the node's.
    spawn_process server "${node_env[@]}" RUNNING_UNDER_SYSTEMD=true \
        "$prefix/lib/rabbitmq/sbin/rabbitmq-server"
}

server_url() { echo "amqp://guest:guest@127.0.0.1:$1"; }

server_ctl() {
    set_node_environment
    "${node_env[@]}" "$prefix/lib/rabbitmq/sbin/rabbitmqctl" "$@"
}
