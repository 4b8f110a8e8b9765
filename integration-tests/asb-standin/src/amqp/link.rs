//! The state of a link: credit, authorization and detaching.

use std::collections::VecDeque;

use fe2o3_amqp_types::performatives::{Attach, Detach, Flow};

use super::context::Context;
use super::incoming_delivery::IncomingDelivery;
use crate::auth::Rights;
use crate::clock::{self, Millis};
use crate::error::{DETACH_FORCED, Result, SESSION_LOCK_LOST, ServiceError, TIMEOUT};
use crate::namespace::{LinkId, LockLoss, Node};

#[derive(Clone, PartialEq)]
pub enum LinkTarget {
    Cbs,
    Management(Node),
    Entity(Node),
}

pub enum LinkRole {
    /// Receives a client's messages or requests. Holds the delivery whose frames are incomplete.
    Inbound(Option<IncomingDelivery>),
    /// Sends the responses to requests whose `reply-to` is `address`.
    Replies { address: Option<String>, waiting: VecDeque<Vec<u8>> },
    /// Delivers messages. The session is empty unless the entity requires one.
    Outbound { session: String },
    /// Waits for a free session.
    AwaitingSession { deadline: Millis },
    /// Detached by the server, and waiting for the client's `detach`.
    Detached,
}

pub struct Link {
    pub id: LinkId,
    pub name: String,
    /// The normalized address, against which claims are matched.
    pub path: String,
    pub target: LinkTarget,
    pub role: LinkRole,
    /// The client's `attach`, until the response is sent.
    pub pending_attach: Option<Attach>,
    /// Whether outgoing transfers are sent as already settled.
    pub presettled: bool,
    pub delivery_count: u32,
    pub credit: u32,
    pub draining: bool,
    pub last_active: Millis,
}

impl Link {
    pub fn node(&self) -> Option<&Node> {
        match &self.target {
            LinkTarget::Cbs => None,
            LinkTarget::Management(node) | LinkTarget::Entity(node) => Some(node),
        }
    }

    pub fn is_detached(&self) -> bool {
        matches!(self.role, LinkRole::Detached)
    }

    pub fn handle_flow(&mut self, context: &mut Context, flow: &Flow) {
        self.last_active = clock::now();
        if !matches!(self.role, LinkRole::Inbound(_))
            && let Some(credit) = flow.link_credit
        {
            let in_flight = self.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0));
            self.credit = credit.saturating_sub(in_flight);
            self.draining = flow.drain;
            self.schedule_send(context);
        }
        if flow.echo && !flow.drain && self.pending_attach.is_none() && !self.is_detached() {
            self.send_flow(context);
        }
    }

    pub fn send_flow(&mut self, context: &mut Context) {
        let flow = Flow {
            handle: Some(self.id.handle.into()),
            delivery_count: Some(self.delivery_count),
            link_credit: Some(self.credit),
            available: Some(0),
            drain: self.draining,
            ..context.channel.flow()
        };
        context.peer.writer.send(self.id.channel, &flow);
    }

    /// Ends the link with an error.
    pub fn detach_with_error(&mut self, context: &mut Context, error: ServiceError) {
        self.detach(context, true, Some(error));
    }

    pub fn detach(&mut self, context: &mut Context, closed: bool, error: Option<ServiceError>) {
        if self.is_detached() {
            return;
        }
        if let Some(attach) = self.pending_attach.take() {
            self.send_attach_response(
                context,
                Attach { source: None, target: None, ..attach },
                None,
            );
        }
        let expired = error.as_ref().is_some_and(|error| error.condition == SESSION_LOCK_LOST);
        self.release_resources(
            context,
            if expired { LockLoss::Counted } else { LockLoss::Uncounted },
        );
        let error = error.map(|error| context.service.record_error(error).into());
        let detach = Detach { handle: self.id.handle.into(), closed, error };
        context.peer.writer.send(self.id.channel, &detach);
    }

    /// Releases the link's locks, and unregisters it as a receiver.
    pub fn release_resources(&mut self, context: &mut Context, loss: LockLoss) {
        if let Some(node) = self.node().filter(|_| !self.is_detached()) {
            // The entity may have been deleted, together with its locks.
            let _ = context.service.namespace.release_link_locks(node, self.id, loss);
        }
        context.channel.remove_link_deliveries(self.id.handle);
        self.role = LinkRole::Detached;
    }

    /// Fails unless the connection's claims and the entity allow this link to be attached.
    pub fn validate(&self, context: &Context) -> Result<()> {
        let (claims, namespace) = (&context.peer.claims, &context.service.namespace);
        match (&self.target, &self.role) {
            (LinkTarget::Cbs, _) => Ok(()),
            (LinkTarget::Management(node), _) => {
                claims.require(&self.path, Rights::ANY)?;
                namespace.entity(&node.key).map(drop)
            }
            (LinkTarget::Entity(node), LinkRole::Inbound(_)) => {
                claims.require(&self.path, Rights::SEND)?;
                namespace.check_sendable(node)
            }
            (LinkTarget::Entity(node), role) => {
                claims.require(&self.path, Rights::LISTEN)?;
                namespace.check_receivable(node)?;
                match role {
                    LinkRole::Outbound { session } if !session.is_empty() => {
                        namespace.check_session(node, session, self.id.connection)
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    /// Detaches the link if it has timed out, its token has expired, or its entity was deleted.
    pub fn sweep(&mut self, context: &mut Context) {
        if matches!(self.role, LinkRole::AwaitingSession { .. }) {
            self.apply_accept_fault(context);
        }
        let Some(node) = self.node().filter(|_| !self.is_detached()).cloned() else { return };
        let (now, idle_timeout) = (clock::now(), context.service.link_idle_timeout);
        let result = if context.service.namespace.entity(&node.key).is_err() {
            Err(DETACH_FORCED.error("The link is force detached. Its entity has been deleted."))
        } else if matches!(self.role, LinkRole::AwaitingSession { deadline } if deadline <= now) {
            Err(TIMEOUT.error("No session became available within the allotted time."))
        } else if self.last_active + idle_timeout <= now {
            Err(DETACH_FORCED.error(format!(
                "The link is force detached. Details: IdleTimerExpired: Idle timeout: {idle_timeout} ms."
            )))
        } else {
            self.validate(context)
        };
        match (result, &self.role) {
            (Err(error), _) => self.detach_with_error(context, error),
            (Ok(()), LinkRole::Inbound(_)) => self.grant_credit(context),
            // A receive that waits keeps its entity from being deleted as idle.
            (Ok(()), LinkRole::Outbound { .. } | LinkRole::AwaitingSession { .. })
                if self.credit > 0 =>
            {
                context.service.namespace.touch(&node.key);
            }
            (Ok(()), _) => {}
        }
    }
}
