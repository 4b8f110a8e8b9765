//! A repeated request is answered from the inbox.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;
use surebus::{
    InboxOptions, Memory, MemoryStore, RequestError, prelude::*, store::TransactionalStore,
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};
use surebus_store_sql::PostgresStore;
use tokio::time::sleep;

use super::fixtures::{Counter, CustomStore, SECOND, build_key};
use crate::stores::databases::{Schema, create_postgres_store, create_sqlite_store};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The `padding_bytes` of the largest receipt that is stored by default.
const MAX_PADDING_BYTES: usize = (64 << 10) - r#"{"call_number":1,"padding":""}"#.len();

#[derive(Serialize, Deserialize, Message)]
#[message(name = "charge", response = Receipt)]
struct Charge {
    padding_bytes: usize,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "receipt")]
struct Receipt {
    call_number: u32,
    padding: String,
}

fn build_receipt(charge: &Charge, call_count: &Counter) -> Receipt {
    Receipt { call_number: call_count.increment(), padding: "x".repeat(charge.padding_bytes) }
}

/// Sends the request from a new bus, which has a reply address of its own.
async fn request_charge(
    broker: &Memory,
    id: &str,
    padding_bytes: usize,
    timeout: Duration,
) -> Result<Receipt, RequestError<Charge>> {
    let bus = Bus::builder().start(broker.clone()).await.unwrap();
    bus.request_with("main", &Charge { padding_bytes }, SendOptions::new().id(id), timeout).await
}

fn build_leased_responder() -> Handler<Counter> {
    Handler::responder("charge", async |charge: Charge, ctx: Context<Counter>| {
        Ok(build_receipt(&charge, ctx.state()))
    })
}

fn build_transactional_responder<S: TransactionalStore>() -> Handler<Counter> {
    let respond = async |charge: Charge, ctx: Context<Counter>, _: Tx<S>| {
        Ok(build_receipt(&charge, ctx.state()))
    };
    Handler::transactional_responder("charge", respond)
}

/// Returns the bus, its broker and the handler's call count.
async fn start_responder(inbox: Inbox, handler: Handler<Counter>) -> (Bus, Memory, Counter) {
    let (broker, call_count) = (Memory::new(), Counter::default());
    let builder = Bus::builder().state(call_count.clone()).inbox(inbox);
    let builder = builder.endpoint(Endpoint::new("main").handler(handler));
    (builder.start(broker.clone()).await.unwrap(), broker, call_count)
}

#[track_caller]
fn assert_unavailable(result: Result<Receipt, RequestError<Charge>>, expected_cause: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, RequestError::ResponseUnavailable { .. }), "{error}");
    assert_contains_all(error, &["already handled", expected_cause]);
}

async fn assert_repeats_are_answered<S: TransactionalStore>(store: S) {
    let responders = [
        ("leased", build_leased_responder()),
        ("transactional", build_transactional_responder::<S>()),
    ];
    for (mode, handler) in responders {
        let (bus, broker, call_count) = start_responder(Inbox::new(store.clone()), handler).await;
        let request = async |id: &str, padding_bytes| {
            request_charge(&broker, &format!("{mode}-{id}"), padding_bytes, REQUEST_TIMEOUT).await
        };
        let receipt = request("stored", MAX_PADDING_BYTES).await.unwrap();
        assert!(request("stored", 0).await.unwrap() == receipt, "{mode}");

        assert_eq!(request("too-large", MAX_PADDING_BYTES + 1).await.unwrap().call_number, 2);
        assert_unavailable(request("too-large", 0).await, "65537 bytes");

        // The released version writes this record.
        store
            .mark_done(&[build_key("charge", &format!("{mode}-old"))], 3600 * SECOND)
            .await
            .unwrap();
        assert_unavailable(request("old", 0).await, "older version");

        bus.shutdown().await.unwrap();
        assert_eq!((call_count.get(), bus.counters().duplicates), (2, 3), "{mode}");
    }
}

#[tokio::test]
async fn a_repeated_request_is_answered_from_memory() {
    assert_repeats_are_answered(MemoryStore::new()).await;
}

#[tokio::test]
async fn a_repeated_request_is_answered_from_sqlite() {
    let (store, _directory) = create_sqlite_store().await;
    assert_repeats_are_answered(store).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_repeated_request_is_answered_from_postgres() {
    let (store, _schema) = create_postgres_store().await;
    assert_repeats_are_answered(store).await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_keeps_no_responses_answers_a_repeat_with_an_error() {
    for handler in [build_leased_responder(), build_transactional_responder::<CustomStore>()] {
        let (_bus, broker, _) = start_responder(Inbox::new(CustomStore::default()), handler).await;
        request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await.unwrap();
        assert_unavailable(request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await, "keeps no");
    }
}

#[tokio::test(start_paused = true)]
async fn a_renamed_responder_answers_with_the_response_of_its_former_name() {
    let inbox = Inbox::new(MemoryStore::new());
    let renamed = Handler::responder("renamed", async |_: Charge, _: Context<Counter>| {
        Err(HandlerError::permanent("the handler ran again"))
    });
    for handler in [build_leased_responder(), renamed.formerly("charge")] {
        let (bus, broker, _) = start_responder(inbox.clone(), handler).await;
        assert_eq!(request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await.unwrap().call_number, 1);
        bus.shutdown().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_response_of_a_transaction_that_fails_to_commit_is_neither_sent_nor_stored() {
    let (store, _schema) = create_postgres_store().await;
    let create = "CREATE TABLE charges (n BIGINT UNIQUE DEFERRABLE INITIALLY DEFERRED)";
    sqlx::query(create).execute(store.pool()).await.unwrap();
    let respond = async |charge: Charge, ctx: Context<Counter>, mut tx: Tx<PostgresStore>| {
        let receipt = build_receipt(&charge, ctx.state());
        let insert = sqlx::query("INSERT INTO charges VALUES (1), ($1)");
        insert.bind(i64::from(receipt.call_number)).execute(&mut *tx).await?;
        Ok(receipt)
    };
    let handler =
        Handler::transactional_responder("charge", respond).retry(Retry::fixed(2, SECOND / 100));
    let (_bus, broker, _) = start_responder(Inbox::new(store), handler).await;
    for _ in 0..2 {
        assert_eq!(request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await.unwrap().call_number, 2);
    }
}

#[tokio::test]
async fn a_purge_removes_the_responses_whose_records_the_released_version_purged() {
    let (store, _directory) = create_sqlite_store().await;
    let insert = "WITH RECURSIVE ids (n) AS (SELECT 1 UNION SELECT n + 1 FROM ids WHERE n < 2500) \
                  INSERT INTO surebus_inbox_response SELECT 0, 'main', 'charge', n, x'00' FROM ids";
    sqlx::query(insert).execute(store.pool()).await.unwrap();
    let _responder = start_responder(Inbox::new(store.clone()), build_leased_responder()).await;
    let count = "SELECT count(*) FROM surebus_inbox_response";
    let count_rows = async || sqlx::query_scalar(count).fetch_one(store.pool()).await.unwrap();
    wait_for_value("the response count", 0i64, count_rows).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_migration_grants_responses_to_the_roles_that_write_the_inbox() {
    let schema = Schema::new().await;
    let store = PostgresStore::connect(&schema.url).await.unwrap();
    let mut transaction = store.pool().begin().await.unwrap();
    let (writer, reader) = (format!("{} Writer", schema.name), format!("{} Reader", schema.name));
    let script = format!(
        r#"{}; DROP TABLE surebus_inbox_response; CREATE ROLE "{writer}"; CREATE ROLE "{reader}";
        GRANT SELECT, INSERT, UPDATE, DELETE ON surebus_inbox TO "{writer}";
        GRANT SELECT ON surebus_inbox TO "{reader}"; {}"#,
        PostgresStore::schema(),
        PostgresStore::schema(),
    );
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *transaction).await.unwrap();
    for (role, expected_count) in [(writer, 4), (reader, 0)] {
        let count = "SELECT count(*) FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS name \
                     WHERE has_table_privilege($1, 'surebus_inbox_response', name)";
        let count = sqlx::query_scalar::<_, i64>(count).bind(&role).fetch_one(&mut *transaction);
        assert_eq!(count.await.unwrap(), expected_count, "{role}");
    }
    transaction.rollback().await.unwrap();
}

#[tokio::test]
async fn a_response_limit_over_one_mebibyte_is_refused() {
    let options = InboxOptions { max_response_bytes: (1 << 20) + 1, ..Default::default() };
    let builder = Bus::builder().inbox(Inbox::new(MemoryStore::new()).options(options));
    let error = builder.connect("memory://").await.unwrap_err();
    assert_contains_all(error, &["max_response_bytes", "1048576", "1048577"]);
}

/// Whether an inbox with `options` answers a repeat with a small response.
pub(in crate::stores) async fn is_response_stored(options: InboxOptions) -> bool {
    let inbox = Inbox::new(MemoryStore::new()).options(options);
    let (_bus, broker, _) = start_responder(inbox, build_leased_responder()).await;
    request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await.unwrap();
    request_charge(&broker, "id", 0, REQUEST_TIMEOUT).await.is_ok()
}

#[tokio::test(start_paused = true)]
async fn a_repeat_that_arrives_while_the_handler_runs_is_answered_when_that_ends() {
    let handler = Handler::responder("charge", async |charge: Charge, ctx: Context<Counter>| {
        sleep(3 * SECOND).await;
        Ok(build_receipt(&charge, ctx.state()))
    });
    let (_bus, broker, call_count) = start_responder(Inbox::new(MemoryStore::new()), handler).await;

    let first = request_charge(&broker, "id", 0, SECOND).await;
    assert!(matches!(first, Err(RequestError::Timeout { .. })), "{first:?}");
    let receipt = request_charge(&broker, "id", 0, 5 * SECOND).await.unwrap();
    assert_eq!((receipt.call_number, call_count.get()), (1, 1));
}
