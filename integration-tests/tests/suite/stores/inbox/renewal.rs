//! Leases are renewed while a handler blocks the application's runtime.

use std::{thread, time::Duration};

use sqlx::{AssertSqlSafe, postgres::PgPoolOptions};
use surebus::{
    InboxOptions, MemoryStore,
    prelude::*,
    store::{InboxResponse, InboxStore, Lease, LeaseOutcome},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value, wait_until};
use surebus_store_sql::{PostgresStore, SqliteStore};
use tokio::{runtime::Builder, sync::oneshot, time::sleep};

use super::fixtures::{Counter, SECOND, build_key};
use crate::{
    servers,
    stores::{
        databases::{create_postgres_store, create_sqlite_store, sqlite_url},
        fixtures::Job,
    },
};

const LEASE: Duration = Duration::from_secs(12);

async fn start_bus(store: impl InboxStore, handler: Handler) -> Bus {
    let inbox = Inbox::new(store).options(InboxOptions { lease: LEASE, ..Default::default() });
    // An ordered endpoint polls a busy key, so it takes a lease as soon as that expires.
    let endpoint = Endpoint::new("main").ordered(Ordered::ParkAndContinue).handler(handler);
    Bus::builder().inbox(inbox).endpoint(endpoint).connect("memory://").await.unwrap()
}

async fn send_job(bus: &Bus) {
    bus.send_with("main", &Job { n: 0 }, SendOptions::new().id("id").key("key")).await.unwrap();
}

/// Runs one instance on `runtime`, whose only worker the handler blocks past its timeout and its
/// lease. A second instance on `store` gets the same message meanwhile.
async fn assert_runs_once<S: InboxStore + Clone>(
    mut runtime: Builder,
    store: S,
    connect_store: impl AsyncFnOnce() -> S + Send + 'static,
) {
    let call_count = Counter::default();
    let build_handler = |block_duration: Duration| {
        let call_count = call_count.clone();
        let work = move |_: Job, _: Context| {
            let call_count = call_count.clone();
            async move {
                // The timer of the timeout starts at the first await.
                tokio::task::yield_now().await;
                call_count.increment();
                thread::sleep(block_duration);
                Ok(())
            }
        };
        Handler::new("work", work).timeout(LEASE / 2).retry(Retry::fixed(2, SECOND))
    };
    let (blocking_handler, (result_sender, result_receiver)) =
        (build_handler(LEASE + 2 * SECOND), oneshot::channel());
    thread::spawn(move || {
        runtime.enable_all().build().unwrap().block_on(async {
            let store = connect_store().await;
            let keys = [build_key("work", "expired")];
            let expired = [InboxResponse { key: keys[0].clone(), bytes: "response".into() }];
            store.mark_done_with_responses(&expired, Duration::ZERO).await.unwrap();
            let bus = start_bus(store.clone(), blocking_handler).await;
            // The purge at start-up locks SQLite, which would also block the second instance.
            wait_for_value("the purge", None, async || store.fetch_response(&keys).await.unwrap())
                .await;
            // The second copy has the same key, so its arrival shows that the first was settled.
            send_job(&bus).await;
            send_job(&bus).await;
            wait_for_value("the duplicates", 1, async || bus.counters().duplicates).await;
            result_sender.send(bus.errors("main").count().await.unwrap()).unwrap();
        });
    });

    wait_until("the first call", || call_count.get() == 1).await;
    let bus = start_bus(store, build_handler(Duration::ZERO)).await;
    send_job(&bus).await;
    wait_until("the second instance", || {
        bus.counters().duplicates + u64::from(call_count.get()) > 1
    })
    .await;
    assert_eq!(call_count.get(), 1, "the second instance took over the lease");
    assert_eq!((result_receiver.await.unwrap(), call_count.get()), (0, 1));
}

fn build_single_worker_runtime() -> Builder {
    let mut runtime = Builder::new_multi_thread();
    runtime.worker_threads(1);
    runtime
}

#[tokio::test]
async fn a_blocked_handler_keeps_its_lease_in_memory() {
    let run = async |runtime| {
        let store = MemoryStore::new();
        assert_runs_once(runtime, store.clone(), async || store).await;
    };
    tokio::join!(run(Builder::new_current_thread()), run(build_single_worker_runtime()));
}

#[tokio::test]
async fn a_blocked_handler_keeps_its_lease_on_sqlite() {
    let run = async |runtime| {
        let (store, directory) = create_sqlite_store().await;
        let url = sqlite_url(&directory);
        let connect_store = async move || SqliteStore::connect(&url).await.unwrap();
        assert_runs_once(runtime, store, connect_store).await;
    };
    tokio::join!(run(Builder::new_current_thread()), run(build_single_worker_runtime()));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_blocked_handler_keeps_its_lease_on_postgres() {
    let ((store, schema), (hooked_store, hooked_schema)) =
        (create_postgres_store().await, create_postgres_store().await);
    let url = schema.url.clone();
    let connect_store = async move || PostgresStore::connect(&url).await.unwrap();

    // This pool finds its tables only through its `after_connect` hook.
    let server_url = servers::postgres::get_shared_url().await;
    let set_search_path = format!("SET search_path = {}", hooked_schema.name);
    let connect_hooked_store = async move || {
        let pool = PgPoolOptions::new().max_connections(1).after_connect(move |connection, _| {
            let statement = sqlx::query(AssertSqlSafe(set_search_path.clone()));
            Box::pin(async move { statement.execute(connection).await.map(drop) })
        });
        PostgresStore::new(pool.connect_lazy(&server_url).unwrap())
    };
    tokio::join!(
        assert_runs_once(Builder::new_current_thread(), store, connect_store),
        assert_runs_once(build_single_worker_runtime(), hooked_store, connect_hooked_store),
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_background_renewal_reports_a_locked_lease_and_extends_the_others() {
    let (store, _schema) = create_postgres_store().await;
    let leases = ["free", "locked"].map(|id| Lease { key: build_key("work", id), owner: 1 });
    store.acquire_leases(&leases, Duration::ZERO).await.unwrap();
    let mut transaction = store.pool().begin().await.unwrap();
    let lock = "SELECT FROM surebus_inbox WHERE message_id = 'locked' FOR UPDATE";
    sqlx::query(lock).execute(&mut *transaction).await.unwrap();

    let error = store.renew_in_background(&leases, 3600 * SECOND).await.unwrap_err();
    assert_contains_all(error, &["1 of 2", "locked"]);
    transaction.rollback().await.unwrap();
    let outcomes =
        store.acquire_leases(&leases.map(|lease| Lease { owner: 2, ..lease }), LEASE).await;
    assert!(
        matches!(outcomes.as_deref(), Ok([LeaseOutcome::Busy(_), LeaseOutcome::Acquired])),
        "{outcomes:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_on_a_paused_clock() {
    let store = MemoryStore::new();
    let handler = Handler::new("work", async |_: Job, _: Context| {
        sleep(10 * LEASE).await;
        Ok(())
    });
    let bus = start_bus(store.clone(), handler).await;
    send_job(&bus).await;
    sleep(9 * LEASE).await;
    let outcomes =
        store.acquire_leases(&[Lease { key: build_key("work", "id"), owner: 1 }], LEASE).await;
    assert!(matches!(outcomes.as_deref(), Ok([LeaseOutcome::Busy(_)])), "{outcomes:?}");
}
