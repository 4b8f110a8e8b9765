//! The messages of the telemetry tests, and the capture of logs and spans.

use std::{io, sync::Arc, time::Duration};

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::Message;
use tracing::{
    Dispatch,
    subscriber::{DefaultGuard, NoSubscriber},
};
use tracing_subscriber::{
    fmt::{self, format::FmtSpan},
    layer::SubscriberExt,
};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const SECRET: &str = "4111\"hunter2";

#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "charge", response = Charged)]
pub struct Charge {
    pub how: String,
    #[message(not_logged)]
    pub card: Card,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub number: String,
    pub pin: u64,
}

#[derive(Debug, Serialize, Deserialize, Message)]
#[message(name = "charged")]
pub enum Charged {
    Paid(#[message(not_logged)] String),
    Free,
}

pub fn new_charge(how: &str) -> Charge {
    Charge { how: how.into(), card: Card { number: SECRET.into(), pin: 90_817_263 } }
}

/// Captures this thread's log output at every level, and its spans as the SDK exports them.
pub struct TelemetryCapture {
    log: LogBuffer,
    exporter: InMemorySpanExporter,
    _default: DefaultGuard,
    /// With only one registered subscriber, a thread that has none can disable a callsite globally.
    _second_dispatch: Dispatch,
}

#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl TelemetryCapture {
    pub fn start() -> Self {
        let (log, exporter) = (LogBuffer::default(), InMemorySpanExporter::default());
        let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
        let (writer, _second_dispatch) = (log.clone(), NoSubscriber::new().into());
        let text = fmt::layer().with_ansi(false).with_span_events(FmtSpan::CLOSE);
        let subscriber = tracing_subscriber::registry()
            .with(text.with_writer(move || writer.clone()))
            .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")));
        Self {
            log,
            exporter,
            _default: tracing::subscriber::set_default(subscriber),
            _second_dispatch,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.0.lock()).into_owned()
    }

    pub fn spans(&self) -> Vec<SpanData> {
        self.exporter.get_finished_spans().unwrap()
    }
}

impl io::Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
