//! A fault of the store is not a failure of the message.

use surebus::{Phase, prelude::*};
use tokio::time::sleep;

use super::fixtures::{Counter, CustomStore, SECOND};
use crate::stores::fixtures::Job;

#[tokio::test(start_paused = true)]
async fn a_panic_in_any_store_method_stops_neither_the_inbox_nor_the_bus() {
    let mut failed_methods = Vec::new();
    for method in [
        "acquire_leases",
        "mark_done",
        "release_leases",
        "purge_expired",
        "begin_transaction",
        "commit_transaction",
        "rollback_transaction",
    ] {
        let store = CustomStore::default();
        *store.panicking_method.lock() = Some(method);
        let reject_zero = |job: Job| match job.n {
            0 => Err(HandlerError::permanent("n is 0")),
            _ => Ok(()),
        };
        let leased = Handler::new("leased", move |job: Job, ctx: Context<Counter>| async move {
            reject_zero(job).map(|()| _ = ctx.state().increment())
        });
        let transactional = Handler::transactional(
            "transactional",
            move |job: Job, ctx: Context<Counter>, mut tx: Tx<CustomStore>| async move {
                tx.on_commit(move || _ = ctx.state().increment());
                reject_zero(job)
            },
        );
        let effect_count = Counter::default();
        let builder = Bus::builder().state(effect_count.clone()).inbox(Inbox::new(store.clone()));
        let endpoint = Endpoint::new("main").handler(leased).handler(transactional);
        let bus = builder.endpoint(endpoint).connect("memory://").await.unwrap();
        for n in [0, 1, 2, 1] {
            let options = SendOptions::new().id(n.to_string());
            drop(bus.send_with("main", &Job { n }, options).await);
            sleep(60 * SECOND).await;
        }

        assert_eq!(*store.panicking_method.lock(), None, "{method} was never called");
        // An interrupted handler fails later than its sibling, and parks a copy of its own.
        let parked = bus.errors("main").browse(&Filter::all()).await.unwrap_or_default();
        let mut parked_jobs: Vec<_> =
            parked.iter().map(|message| message.decode::<Job>().unwrap().n).collect();
        parked_jobs.dedup();
        let actual =
            (bus.health().phase, effect_count.get(), bus.counters().duplicates, parked_jobs);
        if actual != (Phase::Running, 4, 1, vec![0]) {
            failed_methods.push((method, actual));
        }
    }
    assert_eq!(failed_methods, []);
}
