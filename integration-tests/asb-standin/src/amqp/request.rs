//! A request to `$cbs` or `$management`.

use fe2o3_amqp_types::primitives::Value;

use super::incoming_delivery::IncomingDelivery;
use super::link::LinkTarget;
use crate::namespace::LinkId;

pub struct Request {
    pub link: LinkId,
    pub target: LinkTarget,
    pub path: String,
    pub delivery: IncomingDelivery,
}

/// A status code and a body.
pub type Response = (u16, Value);
