//! Captures the log output of one test.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use tracing::{Dispatch, Level, subscriber::NoSubscriber};
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt};

#[derive(Clone)]
pub(super) struct Logs {
    buffer: LogBuffer,
    pub(super) dispatch: Dispatch,
    /// If `tracing` has only one dispatcher, a thread without a subscriber can disable a callsite for
    /// every thread. A second dispatcher prevents that.
    _second_dispatch: Dispatch,
}

#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl Logs {
    pub(super) fn new() -> Self {
        let buffer = LogBuffer::default();
        let writer = buffer.clone();
        let levels = Targets::new().with_default(Level::INFO).with_target("surebus", Level::TRACE);
        let subscriber = tracing_subscriber::registry()
            .with(fmt::layer().with_ansi(false).with_writer(move || writer.clone()))
            .with(levels);
        Self { buffer, dispatch: subscriber.into(), _second_dispatch: NoSubscriber::new().into() }
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&self.buffer.0.lock()).into_owned()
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
