//! Selects a transport by URL scheme.

use std::sync::Arc;

use crate::{Bus, BusBuilder, Error, transport::Transport};

/// Starts a bus on the transport that a URL names.
pub trait Connect {
    /// Checks the configuration, connects, provisions, and starts consuming.
    ///
    /// | scheme | feature |
    /// |---|---|
    /// | `memory://` | `memory`, on by default |
    /// | `amqp://`, `amqps://` | `rabbitmq` |
    /// | `sb://`, or an Azure Service Bus connection string | `asb` |
    /// | `kafka://`, `kafkas://` | `kafka` |
    fn connect(self, url: &str) -> impl Future<Output = Result<Bus, Error>> + Send;
}

impl<S: Send + Sync + 'static> Connect for BusBuilder<S> {
    async fn connect(self, url: &str) -> Result<Bus, Error> {
        self.start_dyn(transport_for(url)?).await
    }
}

/// Creates the transport for `url`, without connecting.
pub fn transport_for(url: &str) -> Result<Arc<dyn Transport>, Error> {
    if is_connection_string(url) {
        #[cfg(feature = "asb")]
        return Ok(Arc::new(crate::ServiceBus::from_url(url)?));
        #[cfg(not(feature = "asb"))]
        return Err(missing_feature_error("a Service Bus connection string", "asb"));
    }
    let scheme = url.trim().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    // A scheme that is not alphanumeric may be a credential, so errors never quote it.
    let scheme = scheme
        .filter(|scheme| scheme.chars().all(|c| c.is_ascii_alphanumeric()))
        .unwrap_or_default();
    let feature = match scheme.as_str() {
        #[cfg(feature = "memory")]
        "memory" => return Ok(Arc::new(crate::Memory::from_url(url)?)),
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => return Ok(Arc::new(crate::RabbitMq::from_url(url)?)),
        #[cfg(feature = "asb")]
        "sb" => return Ok(Arc::new(crate::ServiceBus::from_url(url)?)),
        #[cfg(feature = "kafka")]
        "kafka" | "kafkas" => return Ok(Arc::new(crate::Kafka::from_url(url)?)),
        scheme => SCHEMES.iter().find(|(known, _)| *known == scheme).map(|(_, feature)| feature),
    };
    if let Some(feature) = feature {
        return Err(missing_feature_error(&format!("{scheme}://"), feature));
    }
    let known = SCHEMES.map(|(scheme, _)| format!("{scheme}://")).join(", ");
    let problem = if scheme.is_empty() {
        "no scheme".into()
    } else {
        format!("the unknown scheme {scheme:?}")
    };
    Err(Error::Config(format!("the bus URL has {problem}; start it with one of {known}")))
}

/// Whether `text` is a Service Bus connection string, which has `Endpoint=sb://…` in any position.
fn is_connection_string(text: &str) -> bool {
    let mut parts = text.split(';').filter_map(|part| part.split_once('='));
    parts.any(|(name, _)| name.trim().eq_ignore_ascii_case("endpoint"))
}

fn missing_feature_error(subject: &str, feature: &str) -> Error {
    Error::Config(format!(
        "{subject} needs the `{feature}` feature of surebus; enable it in Cargo.toml, or with \
         `--features surebus/{feature}`"
    ))
}

/// Each URL scheme, with the Cargo feature that it requires.
const SCHEMES: [(&str, &str); 6] = [
    ("memory", "memory"),
    ("amqp", "rabbitmq"),
    ("amqps", "rabbitmq"),
    ("kafka", "kafka"),
    ("kafkas", "kafka"),
    ("sb", "asb"),
];
