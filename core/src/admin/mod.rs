//! Administrative operations on a broker, which need none of the application's code.

mod doctor;
mod operator;
mod parked;
mod raw_send;
mod remove;
mod topology_file;

pub use operator::{EndpointStatus, Operator};
pub use parked::{Filter, Parked, ParkedMessage, Progress, Replay, ReplayOptions};
pub use raw_send::{Destination, RawMessage};
pub use remove::Unread;
