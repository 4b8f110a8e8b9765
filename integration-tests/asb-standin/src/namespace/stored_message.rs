//! A message in a queue, and its encoding for a receiver.

use std::sync::Arc;

use fe2o3_amqp_types::messaging::DeliveryAnnotations;
use fe2o3_amqp_types::primitives::Value;
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;

use super::LinkId;
use crate::clock::Millis;
use crate::message::{Message, encode};

/// A UUID, in network byte order.
pub type LockToken = [u8; 16];

#[derive(Clone)]
pub struct StoredMessage {
    pub message: Arc<Message>,
    pub sequence: i64,
    pub enqueued: Millis,
    pub expires_at: Option<Millis>,
    /// Deliveries that ended without the message being completed.
    pub failed_deliveries: u32,
    /// Empty, unless the queue requires sessions.
    pub session: String,
    pub state: MessageState,
    pub lock: Option<Lock>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MessageState {
    Active,
    Deferred,
    Scheduled(Millis),
}

#[derive(Clone, Copy)]
pub struct Lock {
    pub token: LockToken,
    pub locked_until: Millis,
    /// `None` after the owning link has closed.
    pub owner: Option<LinkId>,
}

impl StoredMessage {
    pub fn is_ready(&self) -> bool {
        self.state == MessageState::Active && self.lock.is_none()
    }

    /// The time of the next lock expiry, activation or message expiry. In a session, only the
    /// session lock expires.
    pub fn next_deadline(&self) -> Option<Millis> {
        match (self.lock, self.state) {
            (Some(lock), _) => self.session.is_empty().then_some(lock.locked_until),
            (None, MessageState::Scheduled(time)) => Some(time),
            (None, MessageState::Active) => self.expires_at,
            (None, MessageState::Deferred) => None,
        }
    }

    /// Encodes the message with `lock`, which is `None` for a peek.
    pub fn encode(&self, lock: Option<Lock>) -> Vec<u8> {
        let message = &self.message;
        let mut out = Vec::with_capacity(message.size + 256);
        let ttl =
            self.expires_at.and_then(|expires_at| u32::try_from(expires_at - self.enqueued).ok());
        // Encoded by hand: `Header` omits a delivery count of zero, which the Python SDK reads as
        // `None`.
        let fields =
            (message.header.durable, message.header.priority.0, ttl, false, self.failed_deliveries);
        encode(&mut out, &Described { descriptor: Descriptor::Code(0x70), value: fields });

        let mut annotations = message.annotations.clone();
        let mut annotate = |name: &str, value| annotations.0.insert(name.into(), value);
        annotate("x-opt-enqueued-time", Value::Timestamp(self.enqueued.into()));
        annotate("x-opt-sequence-number", Value::Long(self.sequence));
        let state = match self.state {
            MessageState::Active => 0,
            MessageState::Deferred => 1,
            MessageState::Scheduled(_) => 2,
        };
        annotate("x-opt-message-state", Value::Int(state));
        if let Some(lock) = lock {
            annotate("x-opt-locked-until", Value::Timestamp(lock.locked_until.into()));
            let token = [("x-opt-lock-token".into(), Value::Uuid(lock.token.into()))];
            encode(&mut out, &DeliveryAnnotations(token.into_iter().collect()));
        }
        encode(&mut out, &annotations);

        let mut properties = message.properties.clone();
        if let Some(expires_at) = self.expires_at {
            properties.creation_time = Some(self.enqueued.into());
            properties.absolute_expiry_time = Some(expires_at.into());
        }
        encode(&mut out, &properties);
        if !message.application.0.is_empty() {
            encode(&mut out, &message.application);
        }
        out.extend_from_slice(&message.body);
        out
    }
}
