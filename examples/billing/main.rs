//! A billing service that runs until it receives SIGTERM or Ctrl-C.
//!
//! `BUS_URL=amqp://localhost cargo run --example billing --features rabbitmq`

mod gateway;

use std::{error::Error, process::ExitCode, time::Duration};

use serde::{Deserialize, Serialize};
use surebus::prelude::*;

use crate::gateway::{ChargeError, Gateway};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "billing.charge-card")]
struct ChargeCard {
    order_id: String,
    amount_cents: u64,
    card: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "billing.card-charged")]
struct CardCharged {
    order_id: String,
    amount_cents: u64,
}

async fn charge_card(command: ChargeCard, ctx: Context<Gateway>) -> Result<(), HandlerError> {
    let ChargeCard { order_id, amount_cents, card } = command;
    match ctx.state().charge(&card, ctx.redeliveries()).await {
        Err(declined @ ChargeError::Declined) => return Err(HandlerError::permanent(declined)),
        result => result?,
    }
    // The id is untrusted, so control characters are replaced to prevent terminal injection.
    println!("charged {}", order_id.replace(char::is_control, "\u{fffd}"));
    ctx.publish(&CardCharged { order_id, amount_cents })?;
    Ok(())
}

async fn serve(url: &str) -> Result<(), Box<dyn Error>> {
    let billing = Endpoint::new("billing").handler(
        Handler::new("charge", charge_card)
            .retry(Retry::exponential(3, Duration::from_millis(20)).with_jitter())
            .redelivery(Redelivery::exponential(3, Duration::from_secs(1)))
            .timeout(Duration::from_secs(20)),
    );
    let shutdown = shutdown_signal();
    let bus = Bus::builder().state(Gateway).endpoint(billing).connect(url).await?;
    println!("ready");
    Ok(bus.run_until(shutdown).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let url = std::env::var("BUS_URL").unwrap_or_else(|_| "memory://".into());
    match serve(&url).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
