//! The helpers that the outbox tests share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use surebus::{
    MessageId, OutboxOptions,
    prelude::*,
    store::{BeginOutcome, InboxKey, OutboxStore, TransactionalStore},
};
use surebus_integration_tests::wait_for_value;
use surebus_store_sql::{PostgresStore, SqliteStore};
use tokio::sync::Semaphore;

use crate::stores::fixtures::Job;

pub const HOUR: Duration = Duration::from_hours(1);
pub const MINUTE: Duration = Duration::from_mins(1);

pub trait TestStore: TransactionalStore + OutboxStore {}

impl<T: TransactionalStore + OutboxStore> TestStore for T {}

pub trait SqlTestStore: TestStore {
    /// Deletes every row and restarts the numbering, as a failover to a standby that lags does.
    const SIMULATE_FAILOVER: &str;

    async fn execute(&self, sql: &'static str);
}

impl SqlTestStore for PostgresStore {
    const SIMULATE_FAILOVER: &str = "TRUNCATE surebus_outbox RESTART IDENTITY";

    async fn execute(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(self.pool()).await.unwrap();
    }
}

impl SqlTestStore for SqliteStore {
    const SIMULATE_FAILOVER: &str = "DELETE FROM surebus_outbox; DELETE FROM sqlite_sequence";

    async fn execute(&self, sql: &'static str) {
        sqlx::raw_sql(sql).execute(self.pool()).await.unwrap();
    }
}

/// Generates a SQLite test and a PostgreSQL test for each case.
macro_rules! on_sql_stores {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[tokio::test(flavor = "multi_thread")]
            async fn on_sqlite() {
                let (store, _directory) = $crate::stores::databases::create_sqlite_store().await;
                super::$case(&store).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs PostgreSQL"]
            async fn on_postgres() {
                let (store, _schema) = $crate::stores::databases::create_postgres_store().await;
                super::$case(&store).await;
            }
        }
    )+};
}
pub(super) use on_sql_stores;

/// The jobs that a handler has received. For a job whose `n` is below 100, the handler returns only
/// once `handler_semaphore` is closed.
#[derive(Clone)]
pub struct ReceivedJobs {
    pub jobs: Arc<Mutex<Vec<i64>>>,
    pub handler_semaphore: Arc<Semaphore>,
}

impl ReceivedJobs {
    pub fn sorted_jobs(&self) -> Vec<i64> {
        let mut jobs = self.jobs.lock().clone();
        jobs.sort_unstable();
        jobs
    }

    pub async fn wait_for_jobs(&self, expected: &[i64]) {
        wait_for_value("the jobs received", expected.to_vec(), async || self.sorted_jobs()).await;
    }
}

pub fn create_outbox(store: &impl TestStore, max_attempts: u32) -> Outbox {
    let poll_interval = Duration::from_millis(50);
    let options = OutboxOptions { max_attempts, poll_interval, ..Default::default() };
    Outbox::new("shop", store.clone()).options(options)
}

pub async fn start_bus(outbox: &Outbox) -> (Bus, ReceivedJobs) {
    let received =
        ReceivedJobs { jobs: Arc::default(), handler_semaphore: Arc::new(Semaphore::new(0)) };
    let record_job = async |job: Job, ctx: Context<ReceivedJobs>| {
        ctx.state().jobs.lock().push(job.n);
        if job.n < 100 {
            ctx.state().handler_semaphore.acquire().await.unwrap_err();
        }
        Ok(())
    };
    let endpoint = Endpoint::new("main").handler(Handler::new("record", record_job));
    let builder = Bus::builder().state(received.clone()).outbox(outbox.clone());
    (builder.endpoint(endpoint).connect("memory://").await.unwrap(), received)
}

pub async fn commit_jobs<T: TestStore>(
    bus: &Bus,
    store: &T,
    endpoint: &str,
    jobs: &[i64],
    options: SendOptions,
) {
    let message_id = MessageId::fresh();
    let keys = [InboxKey { endpoint: "test".into(), handler: "test".into(), message_id }];
    let BeginOutcome::Open(mut transaction) =
        store.begin_transaction(&keys, HOUR, HOUR).await.unwrap()
    else {
        panic!("a new inbox key is in use")
    };
    for &n in jobs {
        let mut sender = bus.within(store, &mut transaction);
        sender.send_with(endpoint, &Job { n }, options.clone()).await.unwrap();
    }
    store.commit_transaction(transaction).await.unwrap();
}

pub fn keyed_options() -> SendOptions {
    SendOptions::new().key("order-1")
}

pub async fn wait_for_dead_rows(outbox: &Outbox, expected: u64) {
    wait_for_value("the dead rows", expected, async || outbox.status().await.unwrap().dead).await;
}

pub async fn wait_for_outbox_problem(bus: &Bus) -> String {
    wait_for_value("`outbox_problem`", true, async || bus.health().outbox_problem.is_some()).await;
    bus.health().outbox_problem.unwrap()
}
