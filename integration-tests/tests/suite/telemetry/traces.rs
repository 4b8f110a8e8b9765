//! Trace context propagation: all spans of a message belong to one trace.

use std::sync::atomic::{AtomicU32, Ordering};

use opentelemetry::trace::{SpanKind, Status};
use opentelemetry_sdk::trace::SpanData;
use surebus::{
    MemoryStore,
    prelude::*,
    transport::{Envelope, Name, Outgoing, QueueKind, Route, Transport},
};
use surebus_integration_tests::wait_for_value;
use surebus_transport_asb::ServiceBus;
use surebus_transport_kafka::Kafka;
use surebus_transport_memory::Memory;
use surebus_transport_rabbitmq::RabbitMq;
use tracing::{Instrument, info_span};

use super::fixtures::{Charge, Charged, MINUTE, SECOND, TelemetryCapture, new_charge};

fn get_attribute(span: &SpanData, key: &str) -> String {
    let found = span.attributes.iter().find(|attribute| attribute.key.as_str() == key);
    found.map(|attribute| attribute.value.to_string()).unwrap_or_default()
}

/// Publishes an event through the outbox. Its handler sends a charge, which fails until it is
/// replayed.
async fn check_trace_propagation(transport: impl Transport, system: &str) {
    let (capture, store) = (TelemetryCapture::start(), MemoryStore::new());
    let forward =
        async |_: Charged, ctx: Context<AtomicU32>| ctx.send("traced", &new_charge("")).map(drop);
    let work = async |_: Charge, ctx: Context<AtomicU32>| match ctx
        .state()
        .fetch_add(1, Ordering::Relaxed)
    {
        0 | 1 => Err("boom".into()),
        _ => Ok(()),
    };
    let endpoint = Endpoint::new("traced")
        .handler(Handler::new("forward", forward))
        .handler(Handler::new("work", work).redelivery(Redelivery::fixed(1, SECOND)));
    let builder =
        Bus::builder().state(AtomicU32::new(0)).outbox(Outbox::new("shop", store.clone()));
    let bus = builder.endpoint(endpoint).start(transport).await.unwrap();
    let request = async {
        let mut transaction = store.begin();
        let id = bus.within(&store, &mut transaction).publish(&Charged::Free).await.unwrap();
        transaction.commit();
        id
    };
    let id = request.instrument(info_span!("request")).await;
    wait_for_value("the errors", 1, async || bus.errors("traced").count().await.unwrap()).await;
    bus.errors("traced").replay(&Filter::all()).await.unwrap();
    let find_spans =
        |name: &str| Vec::from_iter(capture.spans().into_iter().filter(|span| span.name == name));
    let is_failed = |span: &SpanData| matches!(span.status, Status::Error { .. });
    wait_for_value("the successes", 2, async || {
        find_spans("process traced").iter().filter(|span| !is_failed(span)).count()
    })
    .await;
    bus.shutdown().await.unwrap();

    let find_span = |name| find_spans(name).remove(0);
    let (request, created, relayed) =
        (find_span("request"), find_span("create charged"), find_span("send charged"));
    let is_child =
        |child: &SpanData, parent: &SpanData| child.parent_span_id == parent.span_context.span_id();
    let mut deliveries = find_spans("process traced");
    deliveries.sort_by_key(|span| span.start_time);
    let (forwarded, charges) = deliveries.split_first().unwrap();
    assert!(
        is_child(&created, &request)
            && is_child(&relayed, &created)
            && is_child(forwarded, &created)
    );
    assert!(is_child(&find_span("create traced"), forwarded));
    assert!(charges.iter().all(|span| is_child(span, &find_span("create traced"))));
    assert!(
        deliveries
            .iter()
            .all(|span| span.span_context.trace_id() == request.span_context.trace_id())
    );
    let errors: Vec<_> = charges.iter().map(|span| get_attribute(span, "error.type")).collect();
    assert_eq!(errors, ["exhausted", "exhausted", ""]);

    for span in [&relayed, forwarded] {
        let links = Vec::from_iter(span.links.iter().map(|link| link.span_context.span_id()));
        assert_eq!(links, [created.span_context.span_id()], "{}", span.name);
    }

    let kinds = [&created, &relayed, forwarded].map(|span| span.span_kind.clone());
    assert_eq!(kinds, [SpanKind::Producer, SpanKind::Client, SpanKind::Consumer]);
    let keys =
        ["system.name", "operation.name", "operation.type", "destination.name", "message.id"];
    let values = keys.map(|key| get_attribute(forwarded, &format!("messaging.{key}")));
    assert_eq!(values, [system, "process", "process", "traced", id.as_str()]);
}

#[tokio::test]
async fn one_trace_spans_outbox_redelivery_and_replay_in_memory() {
    check_trace_propagation(Memory::new(), "memory").await;
}

#[tokio::test]
async fn one_trace_spans_outbox_redelivery_and_replay_on_service_bus() {
    let server = crate::servers::asb::DedicatedServer::start();
    check_trace_propagation(ServiceBus::from_url(&server.url()).unwrap(), "azure.servicebus").await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn one_trace_spans_outbox_redelivery_and_replay_on_rabbitmq() {
    let url = crate::rabbitmq::brokers::create_vhost().await;
    check_trace_propagation(RabbitMq::from_url(&url).unwrap(), "rabbitmq").await;
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn one_trace_spans_outbox_redelivery_and_replay_on_kafka() {
    let url = crate::kafka::fixture::get_shared_broker().await.url();
    check_trace_propagation(Kafka::from_url(&url).unwrap(), "kafka").await;
}

#[tokio::test(start_paused = true)]
async fn an_external_trace_is_continued_and_a_missing_or_invalid_one_is_started_once() {
    let external_trace_id = "0af7651916cd43dd8448eb211c80319c";
    let valid_header = format!("00-{external_trace_id}-b7ad6b7169203331-01");
    for (name, value) in [
        ("traceparent", &*valid_header),
        ("TraceParent", &valid_header),
        ("traceparent", "\u{1b}"),
        ("other", ""),
    ] {
        let (capture, memory) = (TelemetryCapture::start(), Memory::new());
        let fail = Handler::new("work", async |_: Charged, _: Context| Err("boom".into()));
        let endpoint = Endpoint::new("main").handler(fail.redelivery(Redelivery::fixed(1, SECOND)));
        let _bus = Bus::builder().endpoint(endpoint).start(memory.clone()).await.unwrap();
        let envelope = Envelope {
            id: Some("\u{1b}[2J\n".into()),
            message_type: Some("charged".into()),
            headers: [(name.into(), value.into())].into(),
            body: r#""Free""#.into(),
            ..Default::default()
        };
        let route = Route::Endpoint(Name::new("main").unwrap(), QueueKind::Input);
        memory.send(&Outgoing::new(route, envelope)).await.unwrap().await.unwrap();
        tokio::time::sleep(MINUTE).await;

        let deliveries = capture.spans().into_iter().filter(|span| span.name == "process main");
        let traces: Vec<_> =
            deliveries.map(|span| span.span_context.trace_id().to_string()).collect();
        assert!(traces.len() == 2 && traces[0] == traces[1], "{traces:?}");
        assert_eq!(traces[0] == external_trace_id, value == valid_header);
        assert!(!capture.log().contains('\u{1b}'));
    }
}
