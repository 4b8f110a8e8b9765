//! The claim check together with an inbox.

use serde::{Deserialize, Serialize};
use surebus::{MemoryBlobs, MemoryStore, prelude::*};
use surebus_integration_tests::wait_until;
use surebus_transport_memory::Memory;
use tokio::sync::watch;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "job")]
struct Job;

#[tokio::test]
async fn a_transactional_handler_gets_the_body_and_its_duplicate_reads_none() {
    let (blobs, store, call_count) =
        (MemoryBlobs::new(), MemoryStore::new(), watch::Sender::new(0));
    let handler_call_count = call_count.clone();
    let handler = Handler::transactional("work", move |_: Job, _: Context, _: Tx<MemoryStore>| {
        handler_call_count.send_modify(|count| *count += 1);
        async { Ok(()) }
    });
    let builder = Bus::builder().claim_check(ClaimCheck::new(blobs.clone()).threshold(0));
    let builder = builder
        .inbox(Inbox::new(store))
        .endpoint(Endpoint::new("work").handler(handler).concurrency(1));
    let bus = builder.start(Memory::new()).await.unwrap();
    let send = async || bus.send_with("work", &Job, SendOptions::new().id("same")).await.unwrap();
    send().await;
    wait_until("the run", || *call_count.borrow() == 1).await;

    bus.pause("work").unwrap();
    send().await;
    blobs.set_down(true);
    bus.resume("work").unwrap();
    wait_until("the duplicate", || bus.counters().duplicates == 1).await;
    assert_eq!(*call_count.borrow(), 1);
}
