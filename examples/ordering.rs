//! Each account's entries are posted in order, despite concurrency and failed attempts.
//!
//! `cargo run --example ordering`

mod common;

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use serde::{Deserialize, Serialize};
use surebus::{MessageId, prelude::*};
use tokio::{sync::mpsc, time::sleep};

const ENTRIES: u64 = 8;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "ledger.post-entry")]
struct PostEntry {
    #[message(key)]
    account: String,
    number: u64,
    /// Distinguishes this run's entries from those that an earlier run left on the broker.
    run: MessageId,
}

type EntrySender = mpsc::UnboundedSender<PostEntry>;

async fn post_entry(entry: PostEntry, ctx: Context<EntrySender>) -> Result<(), HandlerError> {
    // Early entries are the slowest, and every third is retried, so only the key preserves the
    // order.
    sleep(Duration::from_millis(10 * ENTRIES.saturating_sub(entry.number))).await;
    if entry.number.is_multiple_of(3) && ctx.attempt() == 1 {
        return Err("the database was busy".into());
    }
    Ok(ctx.state().send(entry)?)
}

async fn run_example(url: &str) -> common::ExampleResult {
    let handler =
        Handler::new("post", post_entry).retry(Retry::fixed(3, Duration::from_millis(50)));
    let ledger = Endpoint::new("ledger").ordered(Ordered::HoldKey).handler(handler);
    let (sender, mut posted) = mpsc::unbounded_channel();
    let bus = Bus::builder().state(sender).endpoint(ledger).connect(url).await?;

    let (run, accounts) = (MessageId::fresh(), ["alice", "bob", "carol"]);
    for number in 1..=ENTRIES {
        for account in accounts {
            bus.send("ledger", &PostEntry { account: account.into(), number, run: run.clone() })
                .await?;
        }
    }

    let mut last_numbers = BTreeMap::from(accounts.map(|account| (account.to_owned(), 0)));
    while last_numbers.values().any(|&number| number < ENTRIES) {
        let entry = posted.recv().await.ok_or("the bus stopped")?;
        if entry.run == run {
            println!("  {:?} {}", entry.account, entry.number);
            if last_numbers.insert(entry.account, entry.number) != Some(entry.number - 1) {
                return Err("an entry was posted out of order".into());
            }
        }
    }
    println!("Every account was posted in order.");
    Ok(bus.shutdown().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    common::run(run_example).await
}
