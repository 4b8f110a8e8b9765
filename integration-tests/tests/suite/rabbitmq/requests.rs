//! Requests from other clients, and across a broker restart.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::{BasicProperties, Connection, options::BasicConsumeOptions};
use serde::{Deserialize, Serialize};
use surebus::prelude::*;
use surebus_integration_tests::wait_for_value;

use super::fixture::{Fixture, Note};
use crate::servers::rabbitmq::DedicatedServer;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "test.double", response = Note)]
struct Double(u32);

fn doubling_endpoint(name: &str) -> Endpoint {
    let double = |Double(number), _: Context| async move { Ok(Note(2 * number)) };
    Endpoint::new(name).handler(Handler::responder("double", double))
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_direct_reply_to_client_receives_a_reply_with_its_correlation_id() {
    let fixture = Fixture::new().await;
    let bus = fixture.start_bus(doubling_endpoint(&fixture.name)).await;
    let connection = Connection::connect(&fixture.url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let (direct_reply_to, no_ack) =
        ("amq.rabbitmq.reply-to", BasicConsumeOptions { no_ack: true, ..Default::default() });
    let mut replies = channel
        .basic_consume(direct_reply_to.into(), "".into(), no_ack, Default::default())
        .await
        .unwrap();
    let properties = BasicProperties::default()
        .with_type(Double::NAME.into())
        .with_correlation_id("mine".into())
        .with_reply_to(direct_reply_to.into());
    channel
        .basic_publish(
            "".into(),
            fixture.name.as_str().into(),
            Default::default(),
            b"21",
            properties,
        )
        .await
        .unwrap();

    let reply = tokio::time::timeout(Duration::from_secs(60), replies.next())
        .await
        .unwrap()
        .unwrap()
        .unwrap();
    assert_eq!(
        (&reply.data[..], reply.properties.correlation_id()),
        (&b"42"[..], &Some("mine".into()))
    );
    bus.shutdown().await.unwrap();
    assert_eq!(bus.counters().lost_replies, 0);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn requests_work_again_after_a_restart_of_the_broker_and_leave_no_queue_behind() {
    let broker = DedicatedServer::start("").await;
    let bus =
        Bus::builder().endpoint(doubling_endpoint("double")).connect(&broker.url()).await.unwrap();
    assert_eq!(bus.request("double", &Double(1)).await.unwrap().0, 2);
    // A node that is killed within a second of creating a quorum queue can come back without it.
    tokio::time::sleep(Duration::from_secs(3)).await;
    broker.kill().await;
    broker.restart().await;

    assert!(bus.ready().await);
    assert_eq!(bus.request("double", &Double(2)).await.unwrap().0, 4);
    let count_reply_queues =
        async || broker.run_ctl(&["list_queues", "name"]).await.matches("_reply").count();
    assert_eq!(count_reply_queues().await, 1);
    bus.shutdown().await.unwrap();
    wait_for_value("the reply queues", 0, count_reply_queues).await;
}
