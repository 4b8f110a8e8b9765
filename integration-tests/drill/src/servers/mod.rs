//! The servers that a drill starts. Its workers connect to them through proxies.

mod broker;
mod deletion;
mod native;
mod network;
mod standby;

pub(crate) use broker::{Broker, BrokerKind};
pub(crate) use native::NativeServer;
pub(crate) use network::ZONE_COUNT;
pub(crate) use standby::Standby;
