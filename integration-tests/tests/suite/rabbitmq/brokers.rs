//! A dedicated broker, shared by the tests that need `rabbitmqctl` and do not interfere with each
//! other.

use tokio::sync::OnceCell;

use crate::servers::rabbitmq::DedicatedServer;

/// The broker's `max_message_size`, which is far below the transport's default.
pub const MESSAGE_LIMIT: usize = 1 << 20;

/// The broker's `channel_max`, which is the default of the newest releases.
pub const CHANNEL_LIMIT: usize = 256;

pub async fn get_dedicated_broker() -> &'static DedicatedServer {
    static BROKER: OnceCell<DedicatedServer> = OnceCell::const_new();
    let start = async || {
        let conf = format!("max_message_size = {MESSAGE_LIMIT}\nchannel_max = {CHANNEL_LIMIT}");
        let broker = DedicatedServer::start_with_management(&conf).await;
        require_permissions_for_passive_declares(&broker).await;
        broker
    };
    BROKER.get_or_init(start).await
}

async fn require_permissions_for_passive_declares(broker: &DedicatedServer) {
    let source = include_bytes!("passive_permissions.erl");
    let code = format!(
        r#"case rabbit_misc:version() of
            "4.2.5" ->
                Path = filename:join(rabbit:data_dir(), "passive_permissions.erl"),
                ok = file:write_file(Path, {source:?}),
                {{ok, Module, Binary}} = compile:file(Path, [binary, warnings_as_errors]),
                {{module, _}} = code:load_binary(Module, Path, Binary),
                ok = rabbit_registry:register(channel_interceptor, <<"passive">>, Module);
            _ -> ok
        end."#
    );
    broker.run_ctl(&["eval", &code]).await;
}

/// The URL of the default vhost, with `management_url` as its last setting.
pub async fn url_with_management() -> String {
    let broker = get_dedicated_broker().await;
    format!("{}?management_url={}", broker.url(), broker.management_url())
}

/// The URL of a new, empty vhost.
pub async fn create_vhost() -> String {
    let (broker, name) = (get_dedicated_broker().await, format!("{:016x}", fastrand::u64(..)));
    broker.run_ctl(&["add_vhost", &name]).await;
    broker.run_ctl(&["set_permissions", "-p", &name, "guest", ".*", ".*", ".*"]).await;
    format!("{}/{name}", broker.url())
}
