//! Utilities that most transports need. The bus does not require their use.

mod background;
mod resource_cache;
mod send_limiter;
mod settings;
mod url;

pub use background::BackgroundRuntime;
pub use resource_cache::{Resource, ResourceCache};
pub use send_limiter::{SendLimiter, SendPermit};
pub use settings::{Certificates, Settings};
pub use url::BrokerUrl;
