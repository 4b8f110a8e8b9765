//! Plain values that say how long to wait, how often to try, and when to stop.

mod backoff;
mod breaker;
pub(crate) mod delay;
mod kill_switch;
mod ordering;
mod rate_limit;
mod redelivery;
mod retry;
mod serde_forms;
mod validate;

pub(crate) use backoff::{Backoff, BackoffKind};
pub use breaker::CircuitBreaker;
pub(crate) use delay::MAX_DELAY;
pub use kill_switch::KillSwitch;
pub(crate) use kill_switch::KillSwitchTrigger;
pub use ordering::Ordered;
pub use rate_limit::RateLimit;
pub use redelivery::Redelivery;
pub use retry::Retry;
pub(crate) use validate::validate_periods;
