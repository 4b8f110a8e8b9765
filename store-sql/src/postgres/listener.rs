//! Wakes the relay when a transaction commits outbox rows.

use std::time::Duration;

use sqlx::{
    ConnectOptions, Connection, Executor, PgPool,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::{sync::Notify, time::timeout};

use super::pooler;
use crate::timeout::{RESPONSE_TIMEOUT, with_timeout};

/// How long the listener may receive nothing before its connection is tested.
const IDLE_TEST_INTERVAL: Duration = Duration::from_secs(5);

/// Notifies `wake` of the commits for `bus`, until the connection fails. Returns `Ok` immediately
/// behind a pooler in transaction mode.
pub(super) async fn listen_for_commits(
    store_pool: &PgPool,
    bus: &str,
    wake: &Notify,
) -> sqlx::Result<()> {
    let options = store_pool.connect_options();
    let detect_pooler = async {
        let mut connection = options.connect().await?;
        let is_pooled = pooler::is_transaction_pooled(&mut connection, &options).await?;
        connection.close().await.map(|()| is_pooled)
    };
    if with_timeout(RESPONSE_TIMEOUT, detect_pooler).await? {
        // A notification would go to whichever client has the listening session at the time.
        return Ok(());
    }

    // The listener holds its connection permanently, so it gets a separate pool.
    let pool = PgPoolOptions::new().max_connections(1).acquire_timeout(RESPONSE_TIMEOUT);
    let mut listener =
        PgListener::connect_with(&pool.connect_lazy_with((*options).clone())).await?;
    with_timeout(RESPONSE_TIMEOUT, listener.listen("surebus_outbox")).await?;
    wake.notify_one();
    loop {
        match timeout(IDLE_TEST_INTERVAL, listener.try_recv()).await {
            Ok(received) => {
                // `None` means that the listener has reconnected, and may have missed
                // notifications.
                if received?.is_none_or(|notification| notification.payload() == bus) {
                    wake.notify_one();
                }
            }
            Err(_) => {
                with_timeout(RESPONSE_TIMEOUT, listener.execute("SELECT")).await?;
            }
        }
    }
}
