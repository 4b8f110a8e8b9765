//! Everything that can fail when a bus starts: the stores, the connection, the topology, the receivers.

use futures_util::future::try_join_all;

use super::components::Components;
use crate::{
    consume::ActiveReceiver,
    error::{Error, StoreError, TransportError},
    runtime::call_store,
};

/// Opening a receiver takes several round trips, and a broker may throttle a larger burst.
const MAX_CONCURRENT_OPENS: usize = 8;

/// Returns one receiver for each consumer. With `start_offline`, an outage is no error, and if it is the
/// broker's, there are no receivers.
pub(super) async fn connect_components(
    components: &Components,
    start_offline: bool,
) -> Result<Vec<ActiveReceiver>, Error> {
    let are_stores_reachable = match verify_stores(components).await {
        Err(error) if error.is_outage() && start_offline => false,
        result => result.map(|()| true)?,
    };
    let error = match open_receivers(components).await {
        Ok(receivers) => {
            // After an outage, the outbox's monitor registers the broker instead.
            let outbox = components.outbox.as_ref().filter(|_| are_stores_reachable);
            let Some(outbox) = outbox else { return Ok(receivers) };
            match outbox.register_broker(&components.producer.broker).await {
                Err(error) if !(error.is_outage() && start_offline) => error,
                _ => return Ok(receivers),
            }
        }
        Err(error) if error.is_outage() && start_offline => {
            components.connection.report_problem(Some(error.to_string()));
            return Ok(Vec::new());
        }
        Err(error) => error.into(),
    };
    components.connection.close().await;
    Err(error)
}

async fn verify_stores(components: &Components) -> Result<(), StoreError> {
    if let Some(outbox) = &components.outbox {
        call_store(outbox.store.verify_schema()).await?;
    }
    for inbox in &components.inboxes {
        call_store(inbox.store.verify_schema()).await?;
    }
    Ok(())
}

async fn open_receivers(components: &Components) -> Result<Vec<ActiveReceiver>, TransportError> {
    components.producer.broker.connect(&components.topology).await?;
    let mut receivers = Vec::new();
    for consumers in components.consumers.chunks(MAX_CONCURRENT_OPENS) {
        receivers
            .extend(try_join_all(consumers.iter().map(|consumer| consumer.open_receiver())).await?);
    }
    Ok(receivers)
}
