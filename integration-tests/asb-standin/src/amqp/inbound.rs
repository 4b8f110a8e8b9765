//! Transfers from a client.

use fe2o3_amqp_types::performatives::Transfer;

use super::context::Context;
use super::incoming_delivery::IncomingDelivery;
use super::link::{Link, LinkRole, LinkTarget};
use super::request::Request;
use crate::clock;
use crate::error::{NO_CREDIT, NOT_ALLOWED, NOT_IMPLEMENTED, Result, TOO_LARGE};
use crate::message::Message;
use crate::namespace::Node;

const BATCH_FORMAT: u32 = 0x8001_3700;

impl Link {
    /// Processes a transfer frame. Returns a complete request, because its response uses another
    /// link.
    pub fn handle_transfer(
        &mut self,
        context: &mut Context,
        transfer: &Transfer,
        payload: &[u8],
    ) -> Option<Request> {
        self.last_active = clock::now();
        let assembled = self.assemble(context, transfer, payload);
        let delivery = assembled.map_err(|error| self.detach_with_error(context, error)).ok()??;
        self.grant_credit(context);
        let LinkTarget::Entity(node) = &self.target else {
            let (target, path) = (self.target.clone(), self.path.clone());
            return Some(Request { link: self.id, target, path, delivery });
        };
        let result = enqueue(context, node, &delivery);
        delivery.send_outcome(context, result);
        None
    }

    fn assemble(
        &mut self,
        context: &mut Context,
        transfer: &Transfer,
        payload: &[u8],
    ) -> Result<Option<IncomingDelivery>> {
        let LinkRole::Inbound(partial) = &mut self.role else {
            return Err(NOT_ALLOWED.error("A receiver cannot send."));
        };
        let mut delivery = match (partial.take(), transfer.delivery_id, &transfer.delivery_tag) {
            (Some(delivery), _, _) => delivery,
            (None, Some(id), Some(_)) => {
                NO_CREDIT.ensure(self.credit > 0, "The link has no credit for the transfer.")?;
                self.credit -= 1;
                self.delivery_count = self.delivery_count.wrapping_add(1);
                let format = transfer.message_format.unwrap_or(0);
                IncomingDelivery { id, format, settled: false, bytes: Vec::new() }
            }
            _ => return Err(NOT_ALLOWED.error("A delivery needs an id and a tag.")),
        };
        delivery.settled |= transfer.settled == Some(true);
        delivery.bytes.extend_from_slice(payload);
        let (size, limit) = (delivery.bytes.len(), context.service.config.max_message_size);
        if size > limit {
            let error = TOO_LARGE.error(format!(
                "The received message (delivery-id:{}, size:{size} bytes) exceeds the limit \
                 ({limit} bytes) currently allowed on the link.",
                delivery.id
            ));
            delivery.send_outcome(context, Err(error.clone()));
            return Err(error);
        }
        if transfer.aborted {
            return Ok(None);
        }
        if transfer.more {
            *partial = Some(delivery);
            return Ok(None);
        }
        self.validate(context)?;
        Ok(Some(delivery))
    }

    pub fn grant_credit(&mut self, context: &mut Context) {
        let max_credit = context.service.config.link_credit;
        let withheld =
            context.service.withholding_credit && matches!(self.target, LinkTarget::Entity(_));
        if matches!(self.role, LinkRole::Inbound(_)) && self.credit <= max_credit / 2 && !withheld {
            self.credit = max_credit;
            self.send_flow(context);
        }
    }
}

fn enqueue(context: &mut Context, node: &Node, delivery: &IncomingDelivery) -> Result<()> {
    context.service.activity.transfers += 1;
    context.service.check_throttle()?;
    let message = Message::decode(&delivery.bytes)?;
    let messages = match delivery.format {
        0 => vec![message],
        BATCH_FORMAT => message.unbatch()?,
        _ => return Err(NOT_IMPLEMENTED.error("The message format is not supported.")),
    };
    context.service.namespace.send(node, messages).map(drop)
}
