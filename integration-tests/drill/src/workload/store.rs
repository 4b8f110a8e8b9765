//! The database of the workload: PostgreSQL in a drill, and memory in the simulation.

use sqlx::{Connection, PgConnection};
use surebus::{
    Inbox, InboxOptions, MemoryStore, Outbox, OutboxOptions, PostgresStore,
    store::{MemoryTransaction, MemoryWrites, OutboxStore, TransactionalStore, async_trait},
};

use super::app::App;
use crate::{Error, Event, timeouts::FAILOVER_TIMEOUT};

#[async_trait]
pub(crate) trait WorkloadStore: TransactionalStore + OutboxStore {
    /// Begins a transaction that the application owns.
    async fn begin_application_transaction(&self) -> Result<Self::Transaction, Error>;

    /// Inserts a row for message `number`, even if it already has one.
    async fn insert_effect(
        connection: &mut Self::Connection,
        app: &App,
        number: u64,
    ) -> Result<(), Error>;

    fn inbox(&self) -> Inbox {
        Inbox::new(self.clone())
            .options(InboxOptions { lease: FAILOVER_TIMEOUT, ..Default::default() })
    }

    fn outbox(&self, relay: bool) -> Outbox {
        let options = OutboxOptions { relay, lease: FAILOVER_TIMEOUT, ..Default::default() };
        Outbox::new("drill", self.clone()).options(options)
    }
}

#[async_trait]
impl WorkloadStore for MemoryStore {
    async fn begin_application_transaction(&self) -> Result<MemoryTransaction, Error> {
        Ok(self.begin())
    }

    async fn insert_effect(writes: &mut MemoryWrites, app: &App, number: u64) -> Result<(), Error> {
        let event_log = app.event_log.clone();
        writes.on_commit(move || event_log.record(Event::Effect(number)));
        Ok(())
    }
}

#[async_trait]
impl WorkloadStore for PostgresStore {
    async fn begin_application_transaction(&self) -> Result<Self::Transaction, Error> {
        Ok(self.begin().await?)
    }

    async fn insert_effect(
        connection: &mut PgConnection,
        _: &App,
        number: u64,
    ) -> Result<(), Error> {
        let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(number.cast_signed());
        Ok(insert.execute(connection).await.map(drop)?)
    }
}

/// The table has no primary key, so that a duplicate effect is visible.
pub(crate) async fn create_tables(url: &str) -> Result<(), Error> {
    let store = PostgresStore::connect(url).await?;
    store.migrate().await?;
    sqlx::query("CREATE TABLE effects (n BIGINT NOT NULL)").execute(store.pool()).await?;
    store.pool().close().await;
    Ok(())
}

/// Returns the message number of each effect row.
pub(crate) async fn fetch_effects(url: &str) -> Result<Vec<u64>, Error> {
    let mut connection = PgConnection::connect(url).await?;
    let rows = sqlx::query_scalar("SELECT n FROM effects").fetch_all(&mut connection).await?;
    Ok(rows.into_iter().map(i64::cast_unsigned).collect())
}
