//! Microsoft's Service Bus emulator and its SQL Server, as in `scripts/servers/asb-emulator.yml`.
//!
//! This has never run with Microsoft's images.

use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use testcontainers::ImageExt;
use testcontainers::core::{ContainerPort, WaitFor};
use testcontainers::runners::SyncRunner;

use super::cleanup::CleanupProcess;
use super::container::build_request;
use super::host::{
    allocate_port, find_checkout_root, get_cache_directory, read_env_var, run_blocking,
};

const IMAGE: &str = "mcr.microsoft.com/azure-messaging/servicebus-emulator:2.0.1";
const SQL_IMAGE: &str = "mcr.microsoft.com/mssql/server:2022-latest";
const SQL_PASSWORD: &str = "Only-for-tests-1";
const REMOVE_SCRIPT: &str = r#"docker rm --force --volumes "$0" "$0-sql"; docker network rm "$0""#;

/// `accept_eula` is the user's `ACCEPT_EULA` value, which Microsoft's images validate.
pub async fn url(accept_eula: String) -> String {
    static SHARED: OnceLock<Result<(String, CleanupProcess), String>> = OnceLock::new();
    run_blocking(move || match SHARED.get_or_init(|| start_emulator(&accept_eula)) {
        Ok((url, _)) => Ok(url.clone()),
        Err(cause) => Err(format!(
            "cannot start the Service Bus emulator: {cause}\n\
             To use the stand-in, which needs no Docker, unset ACCEPT_EULA."
        )),
    })
    .await
}

fn start_emulator(accept_eula: &str) -> Result<(String, CleanupProcess), String> {
    let name = format!("surebus-test-asb-{:016x}", fastrand::u64(..));
    let directory = get_cache_directory().join("dedicated").join(&name);
    let cleanup =
        CleanupProcess::spawn(Command::new("sh").args(["-c", REMOVE_SCRIPT, &name]), &directory);
    let build_container = |image: &str, container_name: &str| {
        build_request(image, container_name)
            .with_network(&name)
            .with_env_var("ACCEPT_EULA", accept_eula)
            .with_env_var("MSSQL_SA_PASSWORD", SQL_PASSWORD)
            .with_startup_timeout(Duration::from_secs(300))
    };
    let (sql_name, amqp_port, http_port) =
        (format!("{name}-sql"), allocate_port(), allocate_port());
    let image = read_env_var("SUREBUS_TEST_ASB_IMAGE");
    let emulator = build_container(image.as_deref().unwrap_or(IMAGE), &name)
        .with_env_var("SQL_SERVER", &sql_name)
        .with_mapped_port(amqp_port, ContainerPort::Tcp(5672))
        .with_mapped_port(http_port, ContainerPort::Tcp(5300))
        .with_copy_to(
            "/ServiceBus_Emulator/ConfigFiles/Config.json",
            find_checkout_root().join("scripts/servers/asb-emulator.json"),
        )
        .with_ready_conditions(vec![WaitFor::message_on_stdout("Service is Successfully Up")]);
    for request in [build_container(SQL_IMAGE, &sql_name), emulator] {
        // The cleanup process removes the containers, so their handles must not.
        request.start().map(std::mem::forget).map_err(|error| error.to_string())?;
    }
    let url = format!(
        "Endpoint=sb://127.0.0.1:{amqp_port};SharedAccessKeyName=RootManageSharedAccessKey;\
         SharedAccessKey=SAS_KEY_VALUE;UseDevelopmentEmulator=true;\
         ManagementEndpoint=http://127.0.0.1:{http_port}"
    );
    Ok((url, cleanup))
}
