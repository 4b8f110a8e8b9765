//! The metrics, as Prometheus would scrape them.

use std::{collections::BTreeSet, sync::Arc};

use metrics_exporter_prometheus::PrometheusBuilder;
use surebus::{MemoryStore, OutboxOptions, prelude::*, transport::Transport};
use surebus_transport_memory::Memory;
use surebus_transport_rabbitmq::RabbitMq;
use tokio::time::sleep;

use super::fixtures::{Charge, Charged, MINUTE, SECOND, new_charge};

#[tokio::test(start_paused = true)]
async fn every_metric_is_documented_and_has_the_expected_value() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let work = async |charge: Charge, _: Context| {
        sleep(SECOND).await;
        if charge.how == "fails" { Err("boom".into()) } else { Ok(()) }
    };
    let work = Handler::new("work", work)
        .retry(Retry::fixed(2, SECOND))
        .redelivery(Redelivery::fixed(1, SECOND));
    let store = MemoryStore::new();
    let outbox = Outbox::new("shop", store.clone())
        .options(OutboxOptions { max_attempts: 2, ..Default::default() });
    let claims = ClaimCheck::new(surebus::store::MemoryBlobs::new()).threshold(20_000);
    let bus = Bus::builder().inbox(Inbox::new(store.clone())).outbox(outbox).claim_check(claims);
    let bus = bus.endpoint(Endpoint::new("main").handler(work)).connect("memory://").await.unwrap();
    for (id, how) in [("a", "works"), ("a", "works"), ("b", "fails"), ("c", &"x".repeat(30_000))] {
        bus.send_with("main", &new_charge(how), SendOptions::new().id(id)).await.unwrap();
        sleep(MINUTE).await;
    }
    bus.send("main", &Charged::Free).await.unwrap();
    let mut transaction = store.begin();
    bus.within(&store, &mut transaction).send("missing", &Charged::Free).await.unwrap();
    bus.within(&store, &mut transaction).publish(&Charged::Free).await.unwrap();
    transaction.commit();
    sleep(MINUTE + SECOND).await;
    store.set_down(true);
    bus.send("main", &new_charge("works")).await.unwrap();
    sleep(SECOND / 2).await;

    let rendered = recorder
        .handle()
        .render()
        .replace("endpoint=\"main\"", "e")
        .replace("handler=\"work\"", "h");
    let lines: BTreeSet<_> =
        rendered.lines().filter_map(|line| line.strip_prefix("surebus_")).collect();
    let expected = [
        "handled_total{e,h} 2",
        "failed_attempts_total{e,h} 4",
        "retried_total{e,h} 2",
        "handler_seconds_sum{e,h} 6",
        "queue_seconds_count{e} 6",
        "redelivered_total{e} 1",
        "parked_total{e} 1",
        "skipped_total{e} 1",
        "duplicates_total 1",
        "offloaded_total 1",
        "unrouted_total 1",
        "flow{e,flow=\"open\"} 0",
        "flow{e,flow=\"cooling_down\"} 1",
        "trips_total{e} 1",
        "consuming{e} 1",
        "can_send 1",
        "outbox_oldest_seconds{outbox=\"shop\"} 60",
        "outbox_relayed_total{outbox=\"shop\"} 1",
        "outbox_refused_total{outbox=\"shop\"} 2",
        "outbox_dead_total{outbox=\"shop\"} 1",
    ];
    assert_eq!(
        Vec::from_iter(expected.into_iter().filter(|line| !lines.contains(line))),
        [""; 0],
        "{rendered}"
    );
    let registered =
        rendered.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let page = include_str!("../../../../docs/telemetry.md").lines();
    let documented = page
        .filter(|line| line.starts_with("| `surebus_"))
        .filter_map(|line| line.split('`').nth(1));
    assert_eq!(BTreeSet::from_iter(registered), BTreeSet::from_iter(documented));
}

#[tokio::test(start_paused = true)]
async fn the_gauges_of_two_buses_show_the_worse_state_and_omit_a_stopped_bus() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let start_bus = async |transport: Arc<dyn Transport>| {
        let handler = Handler::new("work", async |_: Charge, _: Context| Ok(()));
        let builder = Bus::builder().endpoint(Endpoint::new("main").handler(handler));
        let bus = builder.start_offline().start_dyn(transport).await;
        sleep(SECOND).await;
        bus.unwrap()
    };
    let read_gauges = || {
        let text = recorder.handle().render();
        ["surebus_can_send 1", "surebus_consuming{endpoint=\"main\"} 1"]
            .map(|up| text.lines().any(|line| line == up))
    };
    let silent_listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("amqp://{}", silent_listener.local_addr().unwrap());
    let disconnected = start_bus(Arc::new(RabbitMq::from_url(&url).unwrap())).await;
    let _connected = start_bus(Arc::new(Memory::new())).await;
    assert_eq!(read_gauges(), [false, false]);
    disconnected.shutdown().await.unwrap();
    assert_eq!(read_gauges(), [true, true]);
}
