//! `migrate` and `outbox`.

use surebus::{
    Memory, OutboxOptions,
    prelude::*,
    sql::{Dialect, SqlStore},
    sqlx,
};
use surebus_integration_tests::wait_for_value;
use tempfile::TempDir;

use super::{
    fixture::Charge,
    output::{build_command, extract_column, parse_json_lines, run_process},
};

async fn check_dead_row_commands<DB: Dialect>(url: &str, directory: &TempDir) {
    let run_cli = |line: &str, input: &str| {
        run_process(
            build_command(line).env("DATABASE_URL", url).current_dir(directory),
            input.as_bytes(),
        )
    };
    run_cli("migrate --print", "").assert_contains("CREATE TABLE IF NOT EXISTS surebus_outbox");
    run_cli("outbox status", "").assert_exit_code(1, &[]);
    assert_eq!(
        directory.path().read_dir().unwrap().count(),
        0,
        "a read-only command created a database"
    );
    for _ in 0..2 {
        run_cli("migrate", "").assert_contains("up to date");
    }
    run_cli("outbox status", "").assert_contains("no rows");

    let (store, broker) = (SqlStore::<DB>::connect(url).await.unwrap(), Memory::new());
    let poll_interval = std::time::Duration::from_millis(50);
    let options = OutboxOptions { max_attempts: 1, poll_interval, ..Default::default() };
    let outbox = Outbox::new("shop", store.clone()).options(options);
    let bus = Bus::builder().outbox(outbox.clone()).start(broker.clone()).await.unwrap();
    let mut transaction = store.begin().await.unwrap();
    for (n, endpoint) in (0..).zip(["billing", "billing", "typo"]) {
        let (charge, id) =
            (Charge { n, failure: String::new() }, SendOptions::new().id(format!("m{n}\x1b")));
        bus.within(&store, &mut transaction).send_with(endpoint, &charge, id).await.unwrap();
    }
    transaction.commit().await.unwrap();
    wait_for_value("the outbox's rows", 3, async || outbox.status().await.unwrap().dead).await;

    assert_eq!(
        extract_column(&run_cli("outbox status --bus shop --json", "").parse_rows(), "dead"),
        ["3"]
    );
    run_cli("outbox status", "").assert_contains("shop: 3 dead rows");
    run_cli("outbox retry --row 1", "").assert_exit_code(2, &["is not a row id"]);
    run_cli("outbox purge --yes --row 1-0000000000000000", "").assert_exit_code(3, &["Purged 0"]);
    let row_id = &extract_column(&run_cli("outbox list --json", "").parse_rows(), "row")[0];
    run_cli(&format!("outbox retry --dry-run --row {row_id}"), "").assert_contains("Would retry 1");
    run_cli("outbox reset-broker", "").assert_exit_code(2, &["--bus"]);
    run_cli("outbox reset-broker --bus shop --dry-run", "").assert_contains("Would reset");
    run_cli("outbox reset-broker --bus shop", "").assert_contains("which was memory");
    assert_eq!(outbox.describe_broker().await.unwrap(), None);
    run_cli("outbox status --bus other", "").assert_exit_code(3, &["shop"]);
    run_cli("outbox list", "")
        .assert_exit_code(0, &["endpoint:typo", r"m2\u{1b}", "3 dead rows"])
        .assert_not_contains("failure");
    run_cli("outbox list --type cli.charge --limit 1 --show-body", "")
        .assert_contains(r#"{"n":0"#)
        .assert_contains("1 dead row");
    run_cli("outbox retry", "").assert_exit_code(2, &["--all"]);
    run_cli("outbox retry --older-than 1h", "").assert_exit_code(3, &["Retried 0"]);
    run_cli("outbox retry --all --dry-run", "").assert_contains("Would retry 3");
    run_cli("outbox purge --error typo", "n").assert_exit_code(1, &["Delete 1 dead row"]);
    run_cli("outbox purge --error typo --export no/such", "y")
        .assert_exit_code(1, &["cannot export"]);
    run_cli("outbox purge --error typo --export out", "y").assert_contains("Purged 1 dead row");
    let exported =
        parse_json_lines(&std::fs::read_to_string(directory.path().join("out")).unwrap());
    assert_eq!(extract_column(&exported, "body"), [r#"{"n":2,"failure":""}"#]);

    let billing = Endpoint::new("billing")
        .handler(Handler::new("charge", async |_: Charge, _: Context| Ok(())));
    let _billing = Bus::builder().endpoint(billing).start(broker).await.unwrap();
    run_cli("outbox retry --all", "").assert_contains("Retried 2 dead rows");
    wait_for_value("the outbox's rows", (0, 2), async || {
        outbox.status().await.map(|status| (status.dead, status.sent)).unwrap()
    })
    .await;
    bus.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn dead_rows_are_listed_retried_and_purged_on_sqlite() {
    let directory = TempDir::new().unwrap();
    let url = format!("sqlite:{}/shop.db", directory.path().display());
    check_dead_row_commands::<sqlx::Sqlite>(&url, &directory).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn dead_rows_are_listed_retried_and_purged_on_postgres() {
    let server = crate::servers::postgres::DedicatedServer::start("").await;
    let (url, directory) = (server.url(), TempDir::new().unwrap());
    check_dead_row_commands::<sqlx::Postgres>(&url, &directory).await;
    let unknown_user_url = format!("postgres://nobody:hunter2@127.0.0.1:{}/none", server.port());
    run_process(build_command("outbox status").env("DATABASE_URL", unknown_user_url), b"")
        .assert_exit_code(1, &["nobody"])
        .assert_not_contains("hunter2");
}

#[tokio::test(flavor = "multi_thread")]
async fn status_and_doctor_report_a_dead_row() {
    let directory = TempDir::new().unwrap();
    let url = format!("sqlite:{}/shop.db", directory.path().display());
    let store = SqlStore::<sqlx::Sqlite>::connect(&url).await.unwrap();
    store.migrate().await.unwrap();
    let options = OutboxOptions { max_attempts: 1, ..Default::default() };
    let outbox = Outbox::new("shop", store.clone()).options(options);
    let bus = Bus::builder().outbox(outbox.clone()).start(Memory::new()).await.unwrap();
    let broker = crate::servers::asb::DedicatedServer::start();
    let run_cli = |line: &str| {
        run_process(build_command(line).env("DATABASE_URL", &url).env("BUS_URL", broker.url()), b"")
    };
    run_cli("doctor").assert_exit_code(0, &["outbox shop"]);

    let (mut transaction, charge) =
        (store.begin().await.unwrap(), Charge { n: 0, failure: String::new() });
    let keyed = SendOptions::new().key("order-1");
    bus.within(&store, &mut transaction).send_with("typo", &charge, keyed).await.unwrap();
    transaction.commit().await.unwrap();
    wait_for_value("the dead rows", 1, async || outbox.status().await.unwrap().dead).await;
    let expected = ["outbox shop", "1 dead row", "order-1", "`typo`"];
    run_cli("status").assert_exit_code(0, &expected);
    run_cli("doctor").assert_exit_code(1, &expected);
}
