//! The settings of a `memory://` URL.

use surebus_core::{
    Error,
    transport::{Capabilities, Limits, Settings, Support},
};

const MAX_HEADER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    /// The number of messages in one queue at which senders wait.
    pub(crate) capacity: usize,
    max_message_size: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { capacity: 100_000, max_message_size: 16 << 20 }
    }
}

impl Config {
    pub(crate) fn parse(url: &str) -> Result<Self, Error> {
        let (address, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
        if !address.trim_end_matches('/').eq_ignore_ascii_case("memory:") {
            return Err(Error::Config(
                "a memory URL is `memory://`, with no host or path, because each one creates a \
                 separate broker; to share one between buses, start them with clones of a `Memory`"
                    .into(),
            ));
        }
        let (mut settings, default) = (Settings::parse("memory", query)?, Self::default());
        let config = Self {
            capacity: settings.take_number("capacity", 1..=1 << 30)?.unwrap_or(default.capacity),
            max_message_size: settings
                .take_number("max_message_size", 1..=1 << 30)?
                .unwrap_or(default.max_message_size),
        };
        settings.finish().map(|()| config)
    }

    /// The limits resemble a real broker's, so that a message that is valid in a test is valid in
    /// production.
    pub(crate) fn capabilities(&self) -> Capabilities {
        let limits = Limits::new(self.max_message_size, MAX_HEADER_BYTES);
        let mut capabilities = Capabilities::new("memory", limits);
        capabilities.confirmed_send = Support::Native;
        capabilities.dead_lettering = Support::Native;
        capabilities.delayed_delivery = Support::Native;
        capabilities.scheduled_publish = Support::Native;
        capabilities.cancel_schedule = Support::Native;
        capabilities.delivery_counting = Support::Native;
        capabilities.ordering_by_key = Support::Native;
        capabilities.replies = Support::Native;
        capabilities
    }
}
