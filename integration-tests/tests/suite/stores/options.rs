//! Every option has an observable effect. The option names come from the serialized defaults, so a
//! new option fails here until it has a probe.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use surebus::{
    InboxOptions, MemoryStore, OutboxOptions,
    prelude::*,
    store::{InboxKey, InboxStore, Lease, LeaseOutcome, OutboxStore},
};
use tokio::time::sleep;

use super::{databases::create_sqlite_store, fixtures::Job};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// For each option, `find_case` returns a non-default value, the result of `probe` with the
/// defaults, and its result with that value.
async fn assert_each_option_has_effect<O: Default + Serialize + DeserializeOwned>(
    find_case: impl Fn(&str) -> (Value, u64, u64),
    probe: impl AsyncFn(&str, O) -> u64,
) {
    for option in json!(O::default()).as_object().unwrap().keys() {
        let (value, expected_default, expected_changed) = find_case(option);
        let options = serde_json::from_value(json!({ option: value })).unwrap();
        let actual = (probe(option, O::default()).await, probe(option, options).await);
        assert_eq!(actual, (expected_default, expected_changed), "`{option}`");
    }
}

#[tokio::test(start_paused = true)]
async fn each_option_of_the_outbox_has_its_effect() {
    let find_case = |option: &str| match option {
        "relay" => (json!(false), 1, 0),
        "poll_interval" => (json!("1h"), 1, 0),
        "batch_size" => (json!(3), 20, 6),
        "max_attempts" => (json!(2), 5, 2),
        "backoff" => (json!("10m"), 5, 3),
        "lease" => (json!("1s"), 0, 1),
        "retention" => (json!("1m"), 1, 0),
        "purge_interval" => (json!("30days"), 0, 1),
        unknown => panic!("`{unknown}` has no probe"),
    };
    assert_each_option_has_effect(find_case, probe_outbox).await;
}

async fn probe_outbox(option: &str, options: OutboxOptions) -> u64 {
    let store = MemoryStore::new();
    let outbox = Outbox::new("shop", store.clone()).options(options.clone());
    let call_count = Arc::new(AtomicU32::new(0));
    let work = |job: Job, ctx: Context<Arc<AtomicU32>>| async move {
        ctx.state().fetch_add(1, Ordering::Relaxed);
        match job.n {
            0 => Ok(()),
            1 => Err("boom".into()),
            _ => pending().await,
        }
    };
    let endpoint = Endpoint::new("main").handler(Handler::new("work", work));
    let builder =
        Bus::builder().state(Arc::clone(&call_count)).endpoint(endpoint).outbox(outbox.clone());
    let bus = builder.connect("memory://").await.unwrap();
    let send_and_wait = async |jobs: &[i64], duration| {
        let mut transaction = store.begin();
        for &n in jobs {
            bus.within(&store, &mut transaction).send("main", &Job { n }).await.unwrap();
        }
        transaction.commit();
        sleep(duration).await;
        (u64::from(call_count.load(Ordering::Relaxed)), outbox.status().await.unwrap().sent)
    };
    match option {
        "relay" => send_and_wait(&[0], HOUR).await.1,
        "poll_interval" => std::thread::spawn(|| probe_polling(options)).join().unwrap(),
        "batch_size" => send_and_wait(&[2; 20], SECOND).await.0,
        "max_attempts" | "backoff" => send_and_wait(&[1], HOUR).await.0,
        "lease" => {
            send_and_wait(&[2], SECOND).await;
            store.set_down(true);
            sleep(2 * SECOND).await;
            store.set_down(false);
            store.acquire_relay_lease("shop", 1, SECOND).await.unwrap().into()
        }
        "retention" => send_and_wait(&[0], 2 * HOUR).await.1,
        _ => send_and_wait(&[0], 80 * HOUR).await.1,
    }
}

/// Returns 1 if a row is sent although its commit does not wake the relay. SQLite has its own
/// threads, so the clock cannot be paused.
#[tokio::main]
async fn probe_polling(options: OutboxOptions) -> u64 {
    let ((store, _directory), is_default) =
        (create_sqlite_store().await, options == OutboxOptions::default());
    let outbox = Outbox::new("shop", store.clone()).options(options);
    let bus = Bus::builder().outbox(outbox.clone()).connect("memory://").await.unwrap();
    sleep(2 * SECOND).await;
    let mut transaction = store.pool().begin().await.unwrap();
    bus.within(&store, &mut transaction).publish(&Job { n: 0 }).await.unwrap();
    transaction.commit().await.unwrap();
    for _ in 0..if is_default { 600 } else { 30 } {
        sleep(SECOND / 10).await;
        if outbox.status().await.unwrap().sent > 0 {
            return 1;
        }
    }
    0
}

#[tokio::test(start_paused = true)]
async fn each_option_of_the_inbox_has_its_effect() {
    let find_case = |option: &str| match option {
        "retention" => (json!("1h"), 0, 1),
        "purge_interval" => (json!("30days"), 1, 0),
        "lease" => (json!("90s"), 30, 90),
        "max_response_bytes" => (json!(0), 1, 0),
        unknown => panic!("`{unknown}` has no probe"),
    };
    assert_each_option_has_effect(find_case, async |option, options: InboxOptions| {
        if option == "max_response_bytes" {
            return super::inbox::is_response_stored(options).await.into();
        }
        let (leased, transactional) =
            (probe_inbox(option, &options, false), probe_inbox(option, &options, true));
        let actual = leased.await;
        assert!(
            option == "lease" || transactional.await == actual,
            "`{option}` differs between the modes"
        );
        actual
    })
    .await;
}

/// Returns the seconds for which the key is still busy. If it is not busy, returns 1 if its record
/// was purged, and otherwise 0.
async fn probe_inbox(option: &str, options: &InboxOptions, is_transactional: bool) -> u64 {
    let handler = match is_transactional {
        true => {
            Handler::transactional("work", async |_: Job, _: Context, _: Tx<MemoryStore>| Ok(()))
        }
        false => Handler::new("work", async |_: Job, _: Context| {
            sleep(SECOND).await;
            Ok(())
        }),
    };
    let store = MemoryStore::new();
    let builder = Bus::builder().inbox(Inbox::new(store.clone()).options(options.clone()));
    let bus = builder.endpoint(Endpoint::new("main").handler(handler)).connect("memory://");
    let bus = bus.await.unwrap();
    bus.send_with("main", &Job { n: 0 }, SendOptions::new().id("id")).await.unwrap();
    sleep(match option {
        "lease" => SECOND / 2,
        "retention" => 7 * HOUR,
        _ => 8 * 24 * HOUR,
    })
    .await;
    let key = InboxKey { endpoint: "main".into(), handler: "work".into(), message_id: "id".into() };
    match store.acquire_leases(&[Lease { key, owner: 1 }], SECOND).await.unwrap()[0] {
        LeaseOutcome::Busy(remaining) => remaining.as_secs() + 1,
        outcome => (outcome == LeaseOutcome::Acquired).into(),
    }
}
