//! The message types and the endpoints. Each handler prints what it received.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::json;
use surebus::prelude::*;

use crate::{Config, database::Database};

type HandlerResult = Result<(), HandlerError>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Payload {
    /// The `Config::prefix` of the sender.
    prefix: String,
    label: String,
    failure: Option<Failure>,
    padding: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Failure {
    Transient,
    Permanent,
}

macro_rules! define_messages {
    ($($type:ident $name:literal $topic:literal;)*) => {$(
        #[derive(Serialize, Deserialize, Message)]
        #[message(name = $name, topic = $topic)]
        pub(crate) struct $type(pub(crate) Payload);
    )*};
}

define_messages! {
    Job "job" "surebus-upgrade.commands";
    Deposit "deposit" "surebus-upgrade.commands";
    Refund "refund" "surebus-upgrade.commands";
    Event "event" "surebus-upgrade.events";
    FanOut "fan-out" "surebus-upgrade.commands";
    Quote "quote" "surebus-upgrade.commands";
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "get-quote", topic = "surebus-upgrade.commands", response = Quote)]
pub(crate) struct GetQuote(pub(crate) Payload);

/// A message whose key comes from a field, and not from a send option.
#[derive(Serialize, Deserialize, Message)]
#[message(name = "keyed", topic = "surebus-upgrade.commands")]
struct Keyed {
    #[message(key)]
    account: String,
}

/// The endpoint's name is `Config::prefix`, a hyphen, and the variant in lower case.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum EndpointKind {
    Plain,
    Inbox,
    Ordered,
    /// Provisioned after a send to it has become a dead outbox row. Its name ends in the number.
    Late(u8),
}

pub(crate) fn build_endpoint<D: Database>(
    kind: EndpointKind,
    store: &D,
    config: &Config,
) -> Endpoint<Config> {
    let new_endpoint = |suffix: &str| Endpoint::new(format!("{}-{suffix}", config.prefix));
    let process = Handler::new("process", process_job);
    match kind {
        EndpointKind::Plain => {
            let endpoint = new_endpoint("plain")
                .ignore("keyed")
                .handler(process.redelivery(Redelivery::fixed(1000, Duration::from_secs(5))))
                .handler(Handler::new("audit", |job: Job, ctx| report_call(job.0, ctx)))
                .handler(Handler::new("event", |event: Event, ctx| report_call(event.0, ctx)))
                .handler(Handler::new("fan-out", send_with_derived_ids));
            if config.inject_failures {
                return endpoint;
            }
            endpoint
                .handler(Handler::new("refund", |refund: Refund, ctx| report_call(refund.0, ctx)))
        }
        EndpointKind::Inbox => new_endpoint("inbox")
            .inbox(Inbox::new(store.clone()))
            .handler(Handler::transactional("record", record_deposit::<D>))
            .handler(Handler::new("notify", |deposit: Deposit, ctx| report_call(deposit.0, ctx)))
            .handler(Handler::responder("quote", respond_with_quote)),
        EndpointKind::Ordered => {
            new_endpoint("ordered").ordered(Ordered::ParkAndContinue).handler(process)
        }
        EndpointKind::Late(number) => new_endpoint(&format!("late-{number}")).handler(process),
    }
}

async fn report_call(payload: Payload, ctx: Context<Config>) -> HandlerResult {
    print_call(&payload, &ctx, json!(null));
    Ok(())
}

async fn process_job(Job(payload): Job, ctx: Context<Config>) -> HandlerResult {
    match payload.failure.filter(|_| ctx.state().inject_failures) {
        Some(Failure::Transient) => Err(HandlerError::transient("injected transient failure")),
        Some(Failure::Permanent) => Err(HandlerError::permanent("injected permanent failure")),
        None => report_call(payload, ctx).await,
    }
}

async fn record_deposit<D: Database>(
    Deposit(payload): Deposit,
    ctx: Context<Config>,
    mut tx: Tx<D>,
) -> HandlerResult {
    D::insert_effect(&mut tx, &payload.label).await.map_err(HandlerError::transient)?;
    let receipt = Payload { label: format!("{}-receipt", payload.label), ..payload.clone() };
    ctx.send(&format!("{}-plain", payload.prefix), &Job(receipt))?;
    report_call(payload, ctx).await
}

async fn respond_with_quote(
    GetQuote(payload): GetQuote,
    ctx: Context<Config>,
) -> Result<Quote, HandlerError> {
    print_call(&payload, &ctx, json!(null));
    Ok(Quote(payload))
}

/// Makes each kind of send that has no header or key option, and prints the derived ids.
async fn send_with_derived_ids(FanOut(payload): FanOut, ctx: Context<Config>) -> HandlerResult {
    let child = Payload { label: "derived".into(), ..payload.clone() };
    let (endpoint, job) = (ctx.endpoint(), Job(child.clone()));
    let delayed = SendOptions::new().delay(Duration::from_millis(100));
    let correlated = SendOptions::new().correlation_id("order-1");
    let ids = json!({
        "send": ctx.send(endpoint, &job)?.as_str(),
        "identical_send": ctx.send(endpoint, &job)?.as_str(),
        "delayed_send": ctx.send_with(endpoint, &job, delayed)?.as_str(),
        "correlated_send": ctx.send_with(endpoint, &job, correlated)?.as_str(),
        "typed_key_send": ctx.send(endpoint, &Keyed { account: "a1".into() })?.as_str(),
        "publish": ctx.publish(&Event(child))?.as_str(),
    });
    print_call(&payload, &ctx, ids);
    Ok(())
}

fn print_call(payload: &Payload, ctx: &Context<Config>, sent_ids: serde_json::Value) {
    // Concurrent scenarios on one broker receive each other's events.
    if payload.prefix != ctx.state().prefix {
        return;
    }
    let call = json!({
        "endpoint": ctx.endpoint(),
        "handler": ctx.handler(),
        "id": ctx.message_id(),
        "key": ctx.key(),
        "correlation_id": ctx.correlation_id(),
        "tenant": ctx.header("tenant"),
        "redeliveries": ctx.redeliveries(),
        "payload": payload,
        "sent_ids": sent_ids,
        "time": SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
    });
    println!("{}", json!({ "call": call }));
}
