//! Browses, replays and purges parked messages.

mod filter;
mod message;
mod purge;
mod queue;
mod replay;
mod scan;

pub use filter::Filter;
pub use message::ParkedMessage;
pub use queue::Parked;
pub use replay::{Replay, ReplayOptions};
pub use scan::Progress;
