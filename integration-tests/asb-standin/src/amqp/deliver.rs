//! Transfers to a client, and their settlement.

use fe2o3_amqp_types::definitions::{ErrorCondition, Fields, Role};
use fe2o3_amqp_types::messaging::{DeliveryState, Rejected};
use fe2o3_amqp_types::performatives::Disposition;

use super::context::Context;
use super::incoming_delivery::build_rejection;
use super::link::{Link, LinkRole, LinkTarget};
use crate::clock;
use crate::error::{NOT_ALLOWED, Result};
use crate::namespace::{LockToken, PropertyChanges, Settlement};

impl Link {
    /// Sends queued replies, or marks the link's queue for the next dispatch.
    pub fn schedule_send(&mut self, context: &mut Context) {
        match (&self.target, &self.role) {
            (_, LinkRole::Replies { .. }) => while self.try_send(context) {},
            (LinkTarget::Entity(node), LinkRole::Outbound { .. }) => {
                context.service.namespace.mark_changed(node);
            }
            _ => {}
        }
    }

    /// Sends one message, accepts a session or completes a drain. Returns `true` if it sent a
    /// message or accepted a session.
    pub fn try_send(&mut self, context: &mut Context) -> bool {
        if let (LinkTarget::Entity(node), LinkRole::AwaitingSession { .. }) =
            (&self.target, &self.role)
        {
            let (node, next) = (node.clone(), context.service.namespace.next_session(node));
            return next.is_some_and(|next| self.accept_session(context, &node, next).is_ok());
        }
        if self.credit > 0 {
            if !context.channel.is_open() || context.peer.writer.is_congested() {
                return false;
            }
            if self.send_next(context).is_some() {
                self.credit -= 1;
                self.delivery_count = self.delivery_count.wrapping_add(1);
                self.last_active = clock::now();
                return true;
            }
        }
        if self.draining && !context.channel.has_backlog() && !self.is_detached() {
            self.delivery_count =
                self.delivery_count.wrapping_add(std::mem::take(&mut self.credit));
            self.send_flow(context);
            self.draining = false;
        }
        false
    }

    fn send_next(&mut self, context: &mut Context) -> Option<()> {
        let Context { service, peer, channel } = context;
        let (handle, writer) = (self.id.handle, &mut peer.writer);
        match (&self.target, &mut self.role) {
            (_, LinkRole::Replies { waiting, .. }) => {
                let (tag, reply) = (self.delivery_count.to_be_bytes(), waiting.pop_front()?);
                channel.send_transfer(writer, handle, &tag, self.presettled, &reply);
            }
            (LinkTarget::Entity(node), LinkRole::Outbound { session }) => {
                let owner = (!self.presettled).then_some(self.id);
                let stored = service.namespace.receive(node, session, owner)?;
                service.namespace.touch(&node.key);
                service.activity.deliveries += 1;
                let token = stored.lock.map(|lock| lock.token);
                let tag = to_guid_bytes(
                    token.unwrap_or_else(|| u128::from(self.delivery_count).to_be_bytes()),
                );
                let message = stored.encode(stored.lock);
                let id = channel.send_transfer(writer, handle, &tag, self.presettled, &message);
                channel.unsettled.extend(token.map(|token| (id, (handle, token))));
            }
            _ => return None,
        }
        Some(())
    }

    pub fn settle(
        &mut self,
        context: &mut Context,
        id: u32,
        token: LockToken,
        frame: &Disposition,
    ) {
        self.last_active = clock::now();
        let state = frame.state.as_ref();
        let Some(state) = state.filter(|state| !matches!(state, DeliveryState::Received(_))) else {
            if frame.settled {
                context.channel.unsettled.remove(&id);
            }
            return;
        };
        context.channel.unsettled.remove(&id);
        let outcome = match (self.apply_settlement(context, token, state), state) {
            (Err(error), _) => build_rejection(context, error),
            (Ok(()), DeliveryState::Rejected(_)) => {
                DeliveryState::Rejected(Rejected { error: None })
            }
            (Ok(()), state) => state.clone(),
        };
        // A client that has already settled the delivery expects no outcome.
        if !frame.settled {
            context.channel.send_disposition(&mut context.peer.writer, Role::Sender, id, outcome);
        }
    }

    fn apply_settlement(
        &self,
        context: &mut Context,
        token: LockToken,
        state: &DeliveryState,
    ) -> Result<()> {
        self.validate(context)?;
        let (settlement, fields) = parse_settlement(state)?;
        if settlement == Settlement::Complete {
            context.service.check_throttle()?;
            context.service.check_completion_throttle()?;
        }
        let changes = fields.into_iter().flatten();
        let changes: PropertyChanges =
            changes.map(|(name, value)| (name.0.clone(), value.clone())).collect();
        let Some(node) = self.node() else { return Ok(()) };
        context.service.namespace.settle(node, token, settlement, &changes)
    }
}

/// An abandon increments the delivery count regardless of `delivery-failed`, which the .NET SDK
/// never sets.
fn parse_settlement(state: &DeliveryState) -> Result<(Settlement, Option<&Fields>)> {
    let dead_letter = || ErrorCondition::Custom("com.microsoft:dead-letter".into());
    match state {
        DeliveryState::Accepted(_) => Ok((Settlement::Complete, None)),
        DeliveryState::Released(_) => Ok((Settlement::Release, None)),
        DeliveryState::Modified(modified) => {
            let defer = modified.undeliverable_here == Some(true);
            let settlement = if defer { Settlement::Defer } else { Settlement::Abandon };
            Ok((settlement, modified.message_annotations.as_ref()))
        }
        DeliveryState::Rejected(Rejected { error: Some(error) })
            if error.condition == dead_letter() =>
        {
            Ok((Settlement::DeadLetter, error.info.as_deref()))
        }
        _ => Err(NOT_ALLOWED.error("To reject a message, give com.microsoft:dead-letter.")),
    }
}

/// A delivery tag is the lock token in .NET's GUID layout, whose first three fields are
/// little-endian.
fn to_guid_bytes(mut token: LockToken) -> [u8; 16] {
    for field in [0..4, 4..6, 6..8] {
        token[field].reverse();
    }
    token
}
