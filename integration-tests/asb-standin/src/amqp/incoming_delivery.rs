//! A delivery from a client, and its outcome.

use fe2o3_amqp_types::definitions::Role;
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Rejected};

use super::context::Context;
use crate::error::{Result, ServiceError};

/// A delivery, with the bytes that have been received so far.
pub struct IncomingDelivery {
    pub id: u32,
    pub format: u32,
    pub settled: bool,
    pub bytes: Vec<u8>,
}

impl IncomingDelivery {
    pub fn send_outcome(&self, context: &mut Context, result: Result<()>) {
        let state = match result {
            Ok(()) => DeliveryState::Accepted(Accepted {}),
            Err(error) => build_rejection(context, error),
        };
        if !self.settled {
            context.channel.send_disposition(
                &mut context.peer.writer,
                Role::Receiver,
                self.id,
                state,
            );
        }
    }
}

pub fn build_rejection(context: &mut Context, error: ServiceError) -> DeliveryState {
    DeliveryState::Rejected(Rejected { error: Some(context.service.record_error(error).into()) })
}
