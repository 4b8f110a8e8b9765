//! The three results of a request: a response, a fault and a timeout.
//!
//! `cargo run --example request`

mod common;

use std::{process::ExitCode, time::Duration};

use serde::{Deserialize, Serialize};
use surebus::{RequestError, prelude::*};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "pricing.get-quote", response = Quote)]
struct GetQuote {
    product: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "pricing.quote")]
struct Quote {
    cents: u64,
}

async fn get_quote(request: GetQuote, _: Context) -> Result<Quote, HandlerError> {
    match request.product.as_str() {
        "mug" => Ok(Quote { cents: 1200 }),
        "yacht" => {
            tokio::time::sleep(Duration::from_secs(2)).await;
            Ok(Quote { cents: 900_000_000 })
        }
        _ => Err(HandlerError::permanent("no such product")),
    }
}

async fn run_example(url: &str) -> common::ExampleResult {
    let pricing = Endpoint::new("pricing").handler(Handler::responder("quote", get_quote));
    let bus = Bus::builder().endpoint(pricing).connect(url).await?;
    let new_request = |product: &str| GetQuote { product: product.into() };

    match bus.request("pricing", &new_request("mug")).await? {
        Quote { cents: cents @ 1200 } => println!("A mug costs {cents} cents."),
        Quote { cents } => return Err(format!("a mug was quoted at {cents} cents").into()),
    }

    let Err(RequestError::Fault(fault)) = bus.request("pricing", &new_request("unicorn")).await
    else {
        return Err("the request for a unicorn did not return a fault".into());
    };
    println!("Asking for a unicorn was parked: {}", fault.failures[0]);
    bus.errors("pricing").purge(&Filter::all().id(&fault.message_id)).await?;

    let short_timeout = Duration::from_secs(1);
    match bus
        .request_with("pricing", &new_request("yacht"), SendOptions::new(), short_timeout)
        .await
    {
        Err(timeout @ RequestError::Timeout { .. }) => {
            println!("A yacht takes too long: {timeout}")
        }
        _ => return Err("the request for a yacht did not time out".into()),
    }
    println!("Each request ended as it should.");
    Ok(bus.shutdown().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    common::run(run_example).await
}
