//! The total run time of `surebus errors replay`, compared with a raw client that moves the same
//! number of messages between two queues, 256 at a time.

use std::{process::Command, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use harness::{Broker, Flow, Load, Measurement, Plan, Sample, Stopwatch, measure};
use surebus::prelude::*;

use super::Case;
use crate::{
    bench_endpoint::BenchEndpoint,
    targets::{Lapin, Rdkafka, surebus::Order},
};

pub fn cases() -> Vec<Case> {
    let load = Load::new(30_000, 1024);
    let case = |name, broker| {
        Case::new(name, move || {
            BenchEndpoint::run(broker, move |bench| measure_replay(bench, load))
        })
    };
    let raw_move_plan = move |broker| Plan {
        flow: Flow::Forward,
        concurrency: 256,
        ..Plan::new(broker, Measurement::Drain, load)
    };
    vec![
        case("rabbitmq-cli-replay", Broker::RabbitMq)
            .compare_with("lapin", move || measure::<Lapin<true>>(raw_move_plan(Broker::RabbitMq))),
        case("kafka-cli-replay", Broker::Kafka).compare_with("rdkafka", move || {
            measure::<Rdkafka<true>>(raw_move_plan(Broker::Kafka))
        }),
    ]
}

async fn measure_replay(bench: Arc<BenchEndpoint>, load: Load) -> Result<Sample> {
    park_messages(&bench, load).await?;
    let mut command = Command::new(std::env::current_exe()?.with_file_name("surebus"));
    command.args(["errors", "replay", &bench.endpoint, "--all", "--url", &bench.url]);
    let stopwatch = Stopwatch::start_for_children()?;
    let output = tokio::task::spawn_blocking(move || command.output()).await??;
    let sample = stopwatch.rate(load.messages)?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    bench.wait_for_queue_depth(load.messages).await.map(|()| sample)
}

async fn park_messages(bench: &BenchEndpoint, load: Load) -> Result<()> {
    let reject = |_: Order, _: Context| async { Err(HandlerError::permanent("out of stock")) };
    let endpoint = Endpoint::new(&bench.endpoint).handler(Handler::new("refuse", reject));
    let bus = Bus::builder().endpoint(endpoint.concurrency(256)).connect(&bench.url).await?;
    bench.send_load(load, 256).await?;
    while bus.errors(&bench.endpoint).count().await? < load.messages as u64 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(bus.shutdown().await?)
}
