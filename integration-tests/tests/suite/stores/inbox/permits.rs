//! A handler that waits holds no permit that other handlers need. Every test has a paused clock.

use serde::{Deserialize, Serialize};
use surebus::{
    ClaimCheck, RateLimit,
    prelude::*,
    store::{BlobList, BlobStore, Bytes, InboxStore, Lease, MemoryBlobs, StoreError, async_trait},
};
use tokio::time::sleep;

use super::fixtures::{Counter, CustomStore, SECOND, build_key};
use crate::stores::fixtures::Job;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "document")]
struct Document(String);

fn build_counting_handler<M: Message>(name: &str, call_count: &Counter) -> Handler {
    let call_count = call_count.clone();
    Handler::transactional(name, move |_: M, _: Context, _: Tx<CustomStore>| {
        call_count.increment();
        async { Ok(()) }
    })
}

#[tokio::test(start_paused = true)]
async fn a_rate_limited_handler_holds_no_shared_permit_while_it_waits() {
    let (limited_count, other_count) = (Counter::default(), Counter::default());
    let limited = build_counting_handler::<Job>("limited", &limited_count)
        .rate_limit(RateLimit::new(1, 20 * SECOND));
    let main = Endpoint::new("main")
        .ordered(Ordered::ParkAndContinue)
        .concurrency(1)
        .handler(limited)
        .handler(build_counting_handler::<Document>("sibling", &other_count));
    let other =
        Endpoint::new("other").handler(build_counting_handler::<Document>("work", &other_count));
    let builder = Bus::builder().inbox(Inbox::new(CustomStore::default()));
    let bus = builder.endpoint(main).endpoint(other).connect("memory://").await.unwrap();
    for n in 0..3 {
        bus.send_with("main", &Job { n }, SendOptions::new().key(n.to_string())).await.unwrap();
    }
    sleep(SECOND).await;
    bus.publish_with(&Document(String::new()), SendOptions::new().key("other")).await.unwrap();
    sleep(SECOND).await;
    assert_eq!((limited_count.get(), other_count.get()), (1, 2));

    for expected_count in [2, 3] {
        sleep(20 * SECOND).await;
        assert_eq!(limited_count.get(), expected_count);
    }
}

#[tokio::test(start_paused = true)]
async fn polling_a_busy_key_does_not_use_up_the_rate_limit() {
    let (store, call_count) = (CustomStore::default(), Counter::default());
    let handler = Handler::new("work", async |_: Job, ctx: Context<Counter>| {
        ctx.state().increment();
        Ok(())
    });
    let endpoint = Endpoint::new("main")
        .ordered(Ordered::ParkAndContinue)
        .handler(handler.rate_limit(RateLimit::new(2, 20 * SECOND)));
    let builder = Bus::builder().state(call_count.clone()).inbox(Inbox::new(store.clone()));
    let bus = builder.endpoint(endpoint).connect("memory://").await.unwrap();
    store
        .acquire_leases(&[Lease { key: build_key("work", "id"), owner: 1 }], 2 * SECOND)
        .await
        .unwrap();
    bus.send_with("main", &Job { n: 0 }, SendOptions::new().id("id").key("key")).await.unwrap();
    sleep(3 * SECOND).await;
    assert_eq!(call_count.get(), 1);
}

/// Each download takes 10 seconds.
#[derive(Default)]
struct SlowBlobs(MemoryBlobs);

#[async_trait]
impl BlobStore for SlowBlobs {
    async fn put(&self, key: &str, bytes: Bytes) -> Result<(), StoreError> {
        self.0.put(key, bytes).await
    }

    async fn get(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>, StoreError> {
        sleep(10 * SECOND).await;
        self.0.get(key, max_bytes).await
    }

    async fn delete(&self, key: &str) -> Result<(), StoreError> {
        self.0.delete(key).await
    }

    fn list(&self, prefix: &str) -> BlobList<'_> {
        self.0.list(prefix)
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_check_download_holds_no_transaction_permit() {
    let (document_count, job_count) = (Counter::default(), Counter::default());
    let endpoint = Endpoint::new("main")
        .handler(build_counting_handler::<Document>("document", &document_count))
        .handler(build_counting_handler::<Job>("job", &job_count));
    let builder = Bus::builder()
        .inbox(Inbox::new(CustomStore::default()))
        .claim_check(ClaimCheck::new(SlowBlobs::default()).threshold(2000));
    let bus = builder.endpoint(endpoint).connect("memory://").await.unwrap();
    bus.send("main", &Document("x".repeat(4000))).await.unwrap();
    sleep(SECOND).await;
    bus.send("main", &Job { n: 0 }).await.unwrap();
    sleep(SECOND).await;
    assert_eq!((document_count.get(), job_count.get()), (0, 1));
    sleep(60 * SECOND).await;
    assert_eq!(document_count.get(), 1);
}
