//! A rate-limited handler whose circuit breaker pauses the endpoint during an outage that outlasts
//! its retries.
//!
//! `cargo run --example protection`

mod common;

use std::{
    collections::BTreeSet,
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use surebus::{Flow, prelude::*};
use tokio::{sync::mpsc, time::sleep};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "mail.send-receipt")]
struct SendReceipt {
    order: u32,
}

struct Mailer {
    provider_is_up: Arc<AtomicBool>,
    sent: mpsc::UnboundedSender<String>,
}

async fn send_receipt(_: SendReceipt, ctx: Context<Mailer>) -> Result<(), HandlerError> {
    if !ctx.state().provider_is_up.load(Ordering::SeqCst) {
        return Err("the mail provider is down".into());
    }
    Ok(ctx.state().sent.send(ctx.message_id().to_owned())?)
}

async fn wait_for_flow(bus: &Bus, flow: Flow) {
    while bus.health().endpoints[0].flow != flow {
        sleep(Duration::from_millis(5)).await;
    }
}

async fn run_example(url: &str) -> common::ExampleResult {
    let handler = Handler::new("send-receipt", send_receipt)
        .retry(Retry::fixed(3, Duration::from_millis(20)))
        .timeout(Duration::from_secs(10))
        .concurrency_limit(4)
        .rate_limit(RateLimit::new(100, Duration::from_secs(1)))
        .circuit_breaker(CircuitBreaker::new(3, Duration::from_millis(500)));
    let (provider_is_up, (sender, mut sent)) =
        (Arc::new(AtomicBool::new(false)), mpsc::unbounded_channel());
    let mailer = Mailer { provider_is_up: Arc::clone(&provider_is_up), sent: sender };
    let bus = Bus::builder()
        .state(mailer)
        .endpoint(Endpoint::new("mail").handler(handler))
        .connect(url)
        .await?;
    let parked_before = bus.errors("mail").count().await?;

    println!("Asking for 150 receipts while the mail provider is down.");
    let receipts: Vec<_> = (0..150).map(|order| SendReceipt { order }).collect();
    let mut pending_ids: BTreeSet<String> =
        bus.send_batch("mail", &receipts).await?.into_iter().map(Into::into).collect();
    wait_for_flow(&bus, Flow::CoolingDown).await;
    println!("  paused: {}", bus.health().endpoints[0].tripped_by.as_deref().unwrap_or_default());
    sleep(Duration::from_secs(2)).await;

    println!("The provider is back.");
    provider_is_up.store(true, Ordering::SeqCst);
    wait_for_flow(&bus, Flow::Open).await;
    println!("  a probe succeeded, and the endpoint resumed");
    while !pending_ids.is_empty() {
        pending_ids.remove(&sent.recv().await.ok_or("the bus stopped")?);
    }
    if bus.errors("mail").count().await? != parked_before {
        return Err("a receipt was parked".into());
    }
    println!("All 150 receipts were sent, and none was parked.");
    Ok(bus.shutdown().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    common::run(run_example).await
}
