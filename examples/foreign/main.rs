//! One endpoint that reads what other systems write: CloudEvents, gzip and MessagePack.
//!
//! `cargo run --example foreign`

mod cloud_events;
#[path = "../common/mod.rs"]
mod common;
mod formats;

use std::{io::Write, process::ExitCode, sync::Arc, time::Duration};

use flate2::{Compression, write::GzEncoder};
use serde::{Deserialize, Serialize};
use surebus::{
    CodecError, MessageId, Translation,
    prelude::*,
    transport::{Envelope, Name, Outgoing, QueueKind, Route},
};
use tokio::sync::mpsc;

#[derive(Serialize, Deserialize, Message)]
#[message(name = "com.example.meter-read")]
struct MeterRead {
    meter: String,
}

#[derive(Serialize, Deserialize, Message)]
#[message(name = "meters.meter-fitted", codec = formats::MessagePack)]
struct MeterFitted {
    meter: String,
}

type MeterSender = mpsc::UnboundedSender<String>;

async fn read_meter(event: MeterRead, ctx: Context<MeterSender>) -> Result<(), HandlerError> {
    Ok(ctx.state().send(event.meter)?)
}

async fn fit_meter(event: MeterFitted, ctx: Context<MeterSender>) -> Result<(), HandlerError> {
    Ok(ctx.state().send(event.meter)?)
}

fn translate(message: &Envelope) -> Result<Translation, CodecError> {
    if formats::is_gzip(&message.body) {
        return Ok(Translation::new().body(formats::inflate(&message.body)?));
    }
    cloud_events::translate(message)
}

/// Builds messages as other systems send them. The last is small, but inflates past the limit.
fn build_external_messages() -> common::ExampleResult<[Envelope; 4]> {
    let attributes = [
        ("ce_specversion", "1.0"),
        ("ce_id", "1"),
        ("ce_source", "/grid"),
        ("ce_type", MeterRead::NAME),
    ];
    let binary = Envelope {
        headers: attributes.map(|(name, value)| (name.into(), value.into())).into(),
        body: r#"{"meter": "binary"}"#.into(),
        ..Envelope::default()
    };
    let structured = Envelope {
        content_type: Some("application/cloudevents+json".into()),
        body: r#"{"specversion": "1.0", "id": "2", "source": "/grid",
                  "type": "com.example.meter-read", "data": {"meter": "structured"}}"#
            .into(),
        ..Envelope::default()
    };
    let gzipped = |body: &[u8]| -> common::ExampleResult<_> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(body)?;
        let (id, message_type) = (Some(MessageId::fresh()), Some(MeterRead::NAME.into()));
        Ok(Envelope { id, message_type, body: encoder.finish()?.into(), ..Envelope::default() })
    };
    let bomb = vec![b' '; formats::MAX_INFLATED_BYTES + 1];
    Ok([binary, structured, gzipped(br#"{"meter": "gzip"}"#)?, gzipped(&bomb)?])
}

async fn run_example(url: &str) -> common::ExampleResult {
    let meters = Endpoint::new("meters")
        .translate(translate)
        .handler(Handler::new("read", read_meter))
        .handler(Handler::new("fit", fit_meter));
    let ((sender, mut handled), transport) =
        (mpsc::unbounded_channel(), surebus::transport_for(url)?);
    let bus =
        Bus::builder().state(sender).endpoint(meters).start_dyn(Arc::clone(&transport)).await?;

    bus.send("meters", &MeterFitted { meter: "msgpack".into() }).await?;
    let messages = build_external_messages()?;
    for message in messages.clone() {
        let route = Route::Endpoint(Name::new("meters")?, QueueKind::Input);
        transport.send(&Outgoing::new(route, message)).await?.await?;
    }
    for _ in 0..4 {
        println!("Handled the {} message.", handled.recv().await.ok_or("the bus stopped")?);
    }

    let [.., bomb] = messages;
    let bomb_filter = Filter::all().id(bomb.id.ok_or("the oversized message has no id")?);
    let parked = loop {
        match bus.errors("meters").browse(&bomb_filter).await?.pop() {
            Some(parked) => break parked,
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    };
    if parked.body() != bomb.body {
        return Err("the parked body differs from the sent body".into());
    }
    println!("Parked {} bytes unchanged: {}", bomb.body.len(), parked.error().unwrap_or_default());
    bus.errors("meters").purge(&bomb_filter).await?;
    println!("Every format was read.");
    Ok(bus.shutdown().await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    common::run(run_example).await
}
