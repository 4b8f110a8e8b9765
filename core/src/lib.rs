//! The core of surebus: messages, every policy, and the contracts of transports and stores.
//!
//! Applications depend on the `surebus` crate, which re-exports this one and selects a transport by
//! URL. Authors of a transport start at [`transport`], and those of a store at [`store`].
#![warn(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod admin;
mod broker;
mod bus;
mod capability;
mod claim_check;
mod consume;
mod endpoint;
mod error;
mod execute;
mod flow;
#[cfg(test)]
mod fuzz;
mod handler;
mod inbox;
mod message;
mod observe;
mod options;
mod outbox;
mod policy;
mod request;
mod runtime;
mod send;
mod settle;
pub mod store;
#[cfg(feature = "testing")]
pub mod testing;
pub mod transport;

pub use admin::{
    Destination, EndpointStatus, Filter, Operator, Parked, ParkedMessage, Progress, RawMessage,
    Replay, ReplayOptions, Unread,
};
pub use bus::{Bus, BusBuilder, DispatchError, shutdown_signal};
pub use capability::{Capabilities, Capability, Support};
pub use claim_check::{ClaimCheck, ClaimCheckOptions, ClaimError};
pub use endpoint::{Endpoint, Peer};
pub use error::Error;
pub use handler::{
    Context, Handler, HandlerError, HandlerFn, Middleware, Next, OrPermanent, TransactionalFn, Tx,
};
pub use inbox::{Inbox, InboxOptions};
pub use message::{
    Codec, CodecError, Failure, Fault, HeaderValue, Headers, Json, Message, MessageId, Reason,
    Request, Translation,
};
pub use observe::{
    Counters, EndpointHealth, EndpointState, Finding, Flow, Health, Phase, Severity,
};
pub use options::{BusOptions, EndpointOptions, HandlerPolicy};
pub use outbox::{Outbox, OutboxOptions, Staging};
pub use policy::{CircuitBreaker, KillSwitch, Ordered, RateLimit, Redelivery, Retry};
pub use request::RequestError;
pub use send::{BatchError, Schedule, SendError, SendErrorKind, SendOptions};
pub use store::{MemoryBlobs, MemoryStore};

#[doc(hidden)]
pub use message::{Secrets as __Secrets, is_portable as __is_portable};
