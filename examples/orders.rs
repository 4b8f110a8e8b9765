//! Four orders that succeed in four ways: immediately, on a retry, on a redelivery and on a replay.
//!
//! `cargo run --example orders`, or on a broker:
//! `BUS_URL=amqp://localhost cargo run --example orders --features rabbitmq`

mod common;

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use surebus::{MessageId, prelude::*};
use tokio::{sync::mpsc, time::sleep};

use crate::common::ExampleResult;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "orders.place-order")]
struct PlaceOrder {
    order_id: String,
    trouble: FailureMode,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum FailureMode {
    None,
    /// Fails only the first attempt.
    Hiccup,
    /// Fails every attempt of the first delivery.
    Outage,
    /// Fails permanently until the shop is restocked.
    OutOfStock,
}

struct Shop {
    restocked: Arc<AtomicBool>,
    /// Reports each success as its message id, attempt number and redelivery count.
    placed: mpsc::Sender<(String, u32, u32)>,
}

async fn place_order(order: PlaceOrder, ctx: Context<Shop>) -> Result<(), HandlerError> {
    let (shop, attempt, redeliveries) = (ctx.state(), ctx.attempt(), ctx.redeliveries());
    let result = match order.trouble {
        FailureMode::Hiccup if attempt == 1 => {
            Err(HandlerError::transient("the database was busy"))
        }
        FailureMode::Outage if redeliveries == 0 => {
            Err(HandlerError::transient("the warehouse is down"))
        }
        FailureMode::OutOfStock if !shop.restocked.load(Ordering::SeqCst) => {
            Err(HandlerError::permanent("out of stock"))
        }
        _ => Ok(()),
    };
    let status =
        result.as_ref().map_or_else(|error| format!("failed: {error}"), |()| "placed".into());
    println!(
        "  order {:?}, delivery {}, attempt {attempt}: {status}",
        order.order_id,
        redeliveries + 1
    );
    result?;
    Ok(shop.placed.send((ctx.message_id().to_owned(), attempt, redeliveries)).await?)
}

struct Demo {
    bus: Bus,
    placed: mpsc::Receiver<(String, u32, u32)>,
}

impl Demo {
    async fn send_order(&self, order_id: &str, trouble: FailureMode) -> ExampleResult<MessageId> {
        Ok(self.bus.send("orders", &PlaceOrder { order_id: order_id.into(), trouble }).await?)
    }

    /// Waits for message `id` to succeed, and checks its attempt number and redelivery count.
    async fn expect_placed(
        &mut self,
        id: &MessageId,
        attempt: u32,
        redeliveries: u32,
    ) -> ExampleResult {
        // The broker may still have orders from an interrupted run.
        while let Some(placed) = self.placed.recv().await {
            if placed == (id.to_string(), attempt, redeliveries) {
                return Ok(());
            } else if placed.0 == id.as_str() {
                break;
            }
        }
        Err(format!(
            "message {id} did not succeed on attempt {attempt} after {redeliveries} redeliveries"
        )
        .into())
    }

    async fn run(&mut self, restocked: &AtomicBool) -> ExampleResult {
        println!("A succeeds at once.");
        let id = self.send_order("A", FailureMode::None).await?;
        self.expect_placed(&id, 1, 0).await?;

        println!("B succeeds on a retry, in this process.");
        let id = self.send_order("B", FailureMode::Hiccup).await?;
        self.expect_placed(&id, 2, 0).await?;

        println!("C runs out of retries, and succeeds when the broker redelivers it.");
        let id = self.send_order("C", FailureMode::Outage).await?;
        self.expect_placed(&id, 1, 1).await?;

        println!(
            "D fails permanently and is parked, until an operator fixes the cause and replays it."
        );
        let id = self.send_order("D", FailureMode::OutOfStock).await?;
        let (errors, this_order) = (self.bus.errors("orders"), Filter::all().id(&id));
        let parked = loop {
            match errors.browse(&this_order).await?.pop() {
                Some(parked) => break parked,
                None => sleep(Duration::from_millis(50)).await,
            }
        };
        println!(
            "  parked in orders_error ({}): {}",
            parked.reason(),
            parked.error().unwrap_or_default()
        );
        println!("  restocking, and replaying");
        restocked.store(true, Ordering::SeqCst);
        if errors.replay(&this_order).await? != 1 || !errors.browse(&this_order).await?.is_empty() {
            return Err("the replay did not move exactly that order".into());
        }
        self.expect_placed(&id, 1, 0).await
    }
}

async fn run_example(url: &str) -> ExampleResult {
    let orders = Endpoint::new("orders").handler(
        Handler::new("place", place_order)
            .retry(Retry::fixed(2, Duration::from_millis(100)))
            .redelivery(Redelivery::fixed(2, Duration::from_secs(1)))
            .timeout(Duration::from_secs(10)),
    );
    let (restocked, (sender, placed)) = (Arc::new(AtomicBool::new(false)), mpsc::channel(1024));
    let shop = Shop { restocked: Arc::clone(&restocked), placed: sender };
    let bus = Bus::builder().state(shop).endpoint(orders).connect(url).await?;
    println!("Running on the {} transport.", bus.capabilities().transport);

    let mut demo = Demo { bus, placed };
    demo.run(&restocked).await?;
    demo.bus.shutdown().await?;
    println!("All four orders were placed.");
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    common::run(run_example).await
}
