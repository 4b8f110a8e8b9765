//! The entities and their messages, independent of any protocol.

mod address;
mod entity;
mod lock;
mod queue;
mod registry;
mod route;
mod rule;
mod session;
mod stored_message;
mod timers;

pub use address::{LinkId, Node, SubQueue};
pub use entity::{Counts, Entity, EntityKind, Settings, Status, check_name};
pub use lock::{LockLoss, PropertyChanges, Settlement};
pub use queue::Queue;
pub use registry::Namespace;
pub use route::{DEAD_LETTER_DESCRIPTION, DEAD_LETTER_REASON};
pub use rule::{CORRELATION_PROPERTIES, Filter, Rule};
pub use stored_message::{LockToken, StoredMessage};
