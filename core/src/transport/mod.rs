//! The contract between the bus and a broker, for authors of a transport.
//!
//! A transport moves envelopes and has no policy. The bus builds retries, delays, parking, timeouts
//! and reconnection from these calls. For example, to redeliver or park a message it sends a copy,
//! waits for the confirmation, and then completes the original.
//!
//! | implement | for |
//! |---|---|
//! | [`Transport`], [`Receiver`], [`Settler`], [`ReplyReceiver`] | sending and receiving |
//! | [`TransportAdmin`], [`Scan`] | topology, counts and parked messages |
//!
//! [`BrokerUrl`], [`Settings`], [`SendLimiter`], [`ResourceCache`] and [`BackgroundRuntime`] are
//! utilities that most transports need.
//!
//! The bus puts a timeout on every call, so each must be safe to cancel. The crate
//! `surebus-integration-tests` checks an implementation against this contract.
//!
//! # Stability
//!
//! [`Envelope`] and [`Name`] belong to the application API. The rest of this module can change in a
//! release that leaves that API unchanged, and the changelog then gives the upgrade steps. Structs
//! that will gain fields are `#[non_exhaustive]`: start from their constructors.

mod admin;
mod delivery;
mod messaging;
mod pending_handlers;
mod receipt;
mod receive;
mod send;
mod support;
mod topology;

pub use admin::{BrokerIdentity, EndpointUsage, Scan, ScanOptions, TransportAdmin};
pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use delivery::{Delivery, Settler};
pub use messaging::{Status, Transport};
pub(crate) use pending_handlers::PermanentFailure;
pub use receipt::Receipt;
pub(crate) use receipt::{EndpointOutcome, Unfinished};
pub use receive::{Prefetch, ReceiveEvent, Receiver, ReplyReceiver};
pub(crate) use send::TopicState;
pub use send::{Confirmation, Confirmer, Outgoing, Route, SendOutcome};
pub use support::{
    BackgroundRuntime, BrokerUrl, Certificates, Resource, ResourceCache, SendLimiter, SendPermit,
    Settings,
};
pub use topology::{
    EndpointSpec, ExchangeRoute, FAULT_BOUNDS, FaultBounds, Provisioning, QueueKind, REPLY_SUFFIX,
    Topology, build_delay_queue_name,
};

pub use crate::{
    capability::{Capabilities, Capability, Limits, Support},
    error::{ErrorKind, TransportError},
    message::{Envelope, InvalidName, Name, header_names},
};
