//! The byte limit of a batch, at the level of the transport contract.

use surebus::transport::{Delivery, Prefetch, Receiver, Transport};
use surebus_integration_tests::with_timeout;

use super::fixture::{KafkaFixture, connect_transport};

/// The size of `{"number":0}`.
const BODY_BYTES: usize = 12;

/// Receives all 10 jobs in order, and checks that no batch has more than `max_batch_len`.
async fn receive_jobs(receiver: &mut dyn Receiver, max_batch_len: usize) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    while deliveries.len() < 10 {
        let mut batch = Vec::new();
        with_timeout("a batch", receiver.next(&mut batch)).await.unwrap();
        assert!(batch.len() <= max_batch_len, "{batch:?}");
        deliveries.extend(batch);
    }
    assert!(deliveries.iter().all(|delivery| delivery.envelope().body.len() == BODY_BYTES));
    assert!(deliveries.iter().map(Delivery::token).eq(0..10));
    deliveries
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_batch_ends_at_the_byte_limit_and_the_next_call_returns_the_remaining_records() {
    let fixture = KafkaFixture::new("partitions=1").await;
    fixture.send_jobs(&fixture.start_client().await, 0..10).await;
    let transport = connect_transport(&fixture.url).await;
    let mut receiver = transport.open_receiver(&fixture.spec()).await.unwrap();

    // The first round reads from the broker, and the others redeliver the released records.
    for (max_bytes, max_batch_len) in [(2 * BODY_BYTES + 1, 3), (2 * BODY_BYTES, 2), (0, 1)] {
        receiver.resume(Prefetch::new(100).with_bytes(max_bytes)).await.unwrap();
        for delivery in receive_jobs(&mut *receiver, max_batch_len).await {
            delivery.release();
        }
    }
    receiver.close().await;
}
