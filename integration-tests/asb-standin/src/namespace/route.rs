//! Enqueuing: sending, scheduling, fan-out, forwarding and dead-lettering.

use std::sync::Arc;

use fe2o3_amqp_types::messaging::MessageId;
use fe2o3_amqp_types::primitives::Value;

use super::stored_message::MessageState;
use super::{Entity, EntityKind, Namespace, Node, Status, StoredMessage, SubQueue};
use crate::clock::{self, MAX_MILLIS};
use crate::error::{MESSAGE_NOT_FOUND, NO_SUBSCRIPTION, NOT_ALLOWED, QUOTA, Result};
use crate::message::Message;

pub const DEAD_LETTER_REASON: &str = "DeadLetterReason";
pub const DEAD_LETTER_DESCRIPTION: &str = "DeadLetterErrorDescription";
const MAX_HOPS: u8 = 4;
const MAX_BATCH_MESSAGES: usize = 4500;

impl Namespace {
    pub fn check_sendable(&self, node: &Node) -> Result<()> {
        let entity = self.entity(&node.key)?;
        NOT_ALLOWED.ensure(
            node.sub_queue == SubQueue::Main && entity.kind != EntityKind::Subscription,
            "Messages can be sent only to a queue or a topic.",
        )?;
        entity.check_status(Status::SendDisabled)
    }

    /// Enqueues all of `messages` or none. Returns their sequence numbers.
    pub fn send(&mut self, node: &Node, messages: Vec<Message>) -> Result<Vec<i64>> {
        self.check_sendable(node)?;
        QUOTA.ensure(messages.len() <= MAX_BATCH_MESSAGES, "A batch has at most 4500 messages.")?;
        let entity = self.entity(&node.key)?;
        let mut states = Vec::new();
        for message in &messages {
            message.check_limits()?;
            entity.check_accepts(message)?;
            NO_SUBSCRIPTION.ensure(
                !entity.settings.filters_before_publishing
                    || !self.find_matching_subscriptions(&node.key, message).is_empty(),
                "There is no matching subscription found for the message.",
            )?;
            let scheduled_time = message.scheduled_for()?.filter(|&time| time > clock::now());
            states.push(scheduled_time.map_or(MessageState::Active, MessageState::Scheduled));
        }
        self.touch(&node.key);
        let accept = |(mut message, state): (Message, MessageState)| {
            let generate_id = || MessageId::String(format!("{:032x}", fastrand::u128(..)));
            message.properties.message_id.get_or_insert_with(generate_id);
            self.enqueue_unless_duplicate(&node.key, Arc::new(message), state, 0)
        };
        messages.into_iter().zip(states).map(accept).collect()
    }

    pub fn cancel(&mut self, node: &Node, sequences: &[i64]) -> Result<()> {
        let queue = self.queue_mut(node)?;
        let scheduled = |&sequence| {
            queue
                .get(sequence)
                .is_some_and(|stored| matches!(stored.state, MessageState::Scheduled(_)))
        };
        let all = sequences.iter().all(scheduled);
        MESSAGE_NOT_FOUND.ensure(all, "No scheduled message has that sequence number.")?;
        for &sequence in sequences {
            queue.remove(sequence);
        }
        Ok(())
    }

    /// A duplicate is dropped, and the send still succeeds.
    fn enqueue_unless_duplicate(
        &mut self,
        key: &str,
        message: Arc<Message>,
        state: MessageState,
        hops: u8,
    ) -> Result<i64> {
        let entity = self.entity_mut(key)?;
        if entity.settings.detects_duplicates
            && !entity.record_message_id(message.id().unwrap_or_default())
        {
            return Ok(entity.next_sequence());
        }
        self.route_message(key, message, state, hops)
    }

    pub(super) fn route_message(
        &mut self,
        key: &str,
        message: Arc<Message>,
        state: MessageState,
        hops: u8,
    ) -> Result<i64> {
        let entity = self.entity_mut(key)?;
        let (node, kind, stored) =
            (Node::main(&entity.key), entity.kind, entity.build_stored_message(message));
        let sequence = stored.sequence;
        if state != MessageState::Active {
            self.queue_mut(&node)?.insert(StoredMessage { state, ..stored });
        } else if kind == EntityKind::Topic {
            self.fan_out(key, &stored.message, hops)?;
        } else if entity.settings.requires_session && stored.session.is_empty() {
            let description =
                "Session enabled entity doesn't allow a message whose session id is null.";
            self.dead_letter_with_reason(&node, stored, "Session id is null.", description)?;
        } else if let Some(target) = entity.settings.forward_to.clone() {
            self.forward(&node, stored, &target, hops)?;
        } else {
            self.queue_mut(&node)?.insert(stored);
        }
        Ok(sequence)
    }

    fn find_matching_subscriptions(&self, topic: &str, message: &Message) -> Vec<Arc<str>> {
        let is_match = |subscription: &&Entity| {
            subscription.check_status(Status::SendDisabled).is_ok()
                && subscription.rules.values().any(|rule| rule.filter.matches(message))
        };
        let matching = self.subscriptions(topic).into_iter().filter(is_match);
        matching.map(|subscription| subscription.key.clone()).collect()
    }

    fn fan_out(&mut self, topic: &str, message: &Arc<Message>, hops: u8) -> Result<()> {
        for key in self.find_matching_subscriptions(topic, message) {
            self.route_message(&key, message.clone(), MessageState::Active, hops)?;
        }
        Ok(())
    }

    fn forward(
        &mut self,
        from: &Node,
        stored: StoredMessage,
        target: &str,
        hops: u8,
    ) -> Result<()> {
        if hops >= MAX_HOPS {
            let description =
                "The maximum number of allowed hops when forwarding has been exceeded.";
            return self.dead_letter_with_reason(
                from,
                stored,
                "MaxTransferHopCountExceeded",
                description,
            );
        }
        match self.forward_to_entity(target, &stored.message, hops + 1) {
            Ok(()) => Ok(()),
            Err(error) => {
                self.dead_letter_with_reason(from, stored, error.condition.name, &error.text)
            }
        }
    }

    fn forward_to_entity(&mut self, target: &str, message: &Arc<Message>, hops: u8) -> Result<()> {
        self.entity(target)?.check_accepts(message)?;
        self.touch(target);
        self.enqueue_unless_duplicate(target, message.clone(), MessageState::Active, hops).map(drop)
    }

    /// Forwards the messages that were already queued when forwarding was enabled.
    pub(super) fn forward_waiting(&mut self, node: &Node) -> Result<()> {
        let Some(target) = self.entity(&node.key)?.settings.forward_to.clone() else {
            return Ok(());
        };
        let ready = self.queue(node)?.starting_at(0).filter(|stored| stored.is_ready());
        for sequence in ready.map(|stored| stored.sequence).collect::<Vec<_>>() {
            if let Some(stored) = self.queue_mut(node)?.remove(sequence) {
                self.forward(node, stored, &target, 0)?;
            }
        }
        Ok(())
    }

    pub(super) fn dead_letter_with_reason(
        &mut self,
        from: &Node,
        mut stored: StoredMessage,
        reason: &str,
        description: &str,
    ) -> Result<()> {
        let properties = &mut Arc::make_mut(&mut stored.message).application.0;
        properties.insert(DEAD_LETTER_REASON.to_owned(), reason.into());
        properties.insert(DEAD_LETTER_DESCRIPTION.to_owned(), description.into());
        self.dead_letter(from, stored)
    }

    pub(super) fn dead_letter(&mut self, from: &Node, stored: StoredMessage) -> Result<()> {
        // Forward only once, so that a cycle of dead-letter forwarding terminates.
        if let Some(target) = self.entity(&from.key)?.settings.forward_dead_letters_to.clone()
            && !self.forwarding_dead_letter
        {
            let mut message = Message::clone(&stored.message);
            message.annotate("x-opt-deadletter-source", Value::String(from.key.to_string()));
            self.forwarding_dead_letter = true;
            let forwarded = self.forward_to_entity(&target, &Arc::new(message), 1);
            self.forwarding_dead_letter = false;
            if forwarded.is_ok() {
                return Ok(());
            }
        }
        let (session, state) = (String::new(), MessageState::Active);
        let dead = StoredMessage { expires_at: None, session, state, lock: None, ..stored };
        self.queue_mut(&Node { key: from.key.clone(), sub_queue: SubQueue::DeadLetters })?
            .insert(dead);
        Ok(())
    }
}

impl Entity {
    fn check_accepts(&self, message: &Message) -> Result<()> {
        self.check_status(Status::SendDisabled)?;
        let session = message.properties.group_id.as_deref().unwrap_or_default();
        NOT_ALLOWED.ensure(
            !(self.settings.requires_session && session.is_empty()),
            "The SessionId was not set on a message, and it cannot be sent to the entity.",
        )?;
        let has_capacity =
            (self.bytes() + message.size) as i64 <= self.settings.max_megabytes << 20;
        QUOTA.ensure(
            has_capacity && !self.is_full,
            "The maximum entity size has been reached or exceeded.",
        )
    }

    fn build_stored_message(&mut self, message: Arc<Message>) -> StoredMessage {
        let now = clock::now();
        let time_to_live =
            message.header.ttl.map_or(MAX_MILLIS, i64::from).min(self.settings.time_to_live);
        let session = message.properties.group_id.clone();
        StoredMessage {
            sequence: self.next_sequence(),
            enqueued: now,
            expires_at: (time_to_live < MAX_MILLIS).then_some(now + time_to_live),
            failed_deliveries: 0,
            session: session.filter(|_| self.settings.requires_session).unwrap_or_default(),
            state: MessageState::Active,
            lock: None,
            message,
        }
    }
}
