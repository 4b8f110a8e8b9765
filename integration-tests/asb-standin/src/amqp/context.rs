//! The state outside a link that the link's methods use.

use super::frames::{Channel, FrameWriter};
use crate::auth::Claims;
use crate::service::Service;

pub struct Context<'a> {
    pub service: &'a mut Service,
    pub peer: &'a mut Peer,
    pub channel: &'a mut Channel,
}

/// The part of a connection that its links use.
pub struct Peer {
    pub id: u64,
    pub claims: Claims,
    pub writer: FrameWriter,
}
