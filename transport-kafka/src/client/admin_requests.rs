//! Submits requests through the admin client, and survives the loss of the controller.

use std::{sync::Arc, time::Duration};

use rdkafka::{admin::AdminOptions, error::KafkaResult};
use surebus_core::transport::TransportError;

use crate::connection::{Clients, DropOnThread, KafkaAdminClient, PROBE_TOPIC, REQUEST_TIMEOUT};

/// How often the controller is looked up again while an admin request is pending.
const CONTROLLER_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn require_admin_client(
    clients: &Clients,
) -> Result<Arc<DropOnThread<KafkaAdminClient>>, TransportError> {
    clients.admin()?.ok_or_else(|| {
        TransportError::refused(
            "topics cannot be created or deleted with an OAUTHBEARER token; add \
             `Kafka::administered_through`, or start the bus as `verify_only`",
        )
    })
}

pub(crate) fn build_admin_options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(2 * REQUEST_TIMEOUT))
        .operation_timeout(Some(2 * REQUEST_TIMEOUT))
}

/// Waits for the result of `request`, which was submitted to `admin`.
///
/// librdkafka queues the request for the controller in its cached metadata. If that node is down,
/// it does not refresh the metadata for five minutes. Any metadata response names the current
/// controller, and the request is then sent there.
pub(crate) async fn await_admin_result<T>(
    clients: &Arc<Clients>,
    admin: &Arc<DropOnThread<KafkaAdminClient>>,
    operation: &str,
    request: impl Future<Output = KafkaResult<T>>,
) -> Result<T, TransportError> {
    let mut request = std::pin::pin!(request);
    loop {
        let admin = Arc::clone(admin);
        let refresh_controller = async {
            tokio::time::sleep(CONTROLLER_REFRESH_INTERVAL).await;
            clients
                .run_blocking(move |_| {
                    Ok(admin.inner().fetch_metadata(Some(PROBE_TOPIC), REQUEST_TIMEOUT).is_ok())
                })
                .await
        };
        tokio::select! {
            result = &mut request => return result.map_err(|error| clients.handle_admin_error(operation, &error)),
            _ = refresh_controller => {}
        }
    }
}
