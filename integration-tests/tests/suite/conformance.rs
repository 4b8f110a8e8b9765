//! The conformance suite, on every transport.

use surebus_integration_tests::conformance;
use surebus_transport_kafka::Kafka;
use surebus_transport_memory::Memory;
use surebus_transport_rabbitmq::RabbitMq;

use crate::servers;

conformance!(
    memory,
    memory_factory(),
    unsupported: [Durability, Attaching, AttachingQueues, Exchanges],
);
conformance!(
    #[ignore = "needs RabbitMQ"]
    rabbitmq_quorum,
    rabbitmq_factory("quorum").await,
    unsupported: [ScheduledPublish, CancelSchedule],
);
conformance!(
    #[ignore = "needs RabbitMQ"]
    rabbitmq_classic,
    rabbitmq_factory("classic").await,
    unsupported: [ScheduledPublish, CancelSchedule, DeliveryCounting],
);
conformance!(
    #[ignore = "needs Kafka"]
    kafka,
    kafka_factory().await,
    unsupported: [ScheduledPublish, CancelSchedule, AttachingQueues, Exchanges],
);

fn memory_factory() -> impl Fn() -> Memory {
    let broker = Memory::new();
    move || broker.clone()
}

async fn rabbitmq_factory(queue_type: &str) -> impl Fn() -> RabbitMq + use<> {
    let mut url = url::Url::parse(&servers::rabbitmq::get_shared_url().await).unwrap();
    url.query_pairs_mut().append_pair("queue_type", queue_type);
    move || RabbitMq::from_url(url.as_str()).unwrap()
}

async fn kafka_factory() -> impl Fn() -> Kafka {
    let url = servers::kafka::get_shared_url().await;
    // Without a fixed name, each build of the tests would leave its own reply topic on the broker.
    let url = format!(
        "{url}{}reply_topic=surebus-tests_reply",
        if url.contains('?') { '&' } else { '?' }
    );
    move || Kafka::from_url(&url).unwrap()
}
