//! The state of one attempt, which its [`Context`](super::Context) shares.

use std::{
    borrow::Cow,
    sync::{Arc, Weak},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{error::HandlerError, transaction::AttemptTransaction};
use crate::{
    message::{CodecError, Envelope, Message, MessageId, Name},
    send::{
        Draft, FingerprintCounts, IdScope, InitialStorage, MessagePreparer, Origin, SendOptions,
        Target,
    },
    transport::Outgoing,
};

pub(crate) type HandlerFuture = BoxFuture<'static, Result<(), HandlerError>>;

/// What every attempt of one handler has in common.
pub(crate) struct HandlerInfo {
    pub(crate) endpoint: Name,
    pub(crate) name: String,
    pub(crate) oldest_name: String,
    pub(crate) message_type: Cow<'static, str>,
    pub(crate) preparer: MessagePreparer,
    pub(crate) has_outbox: bool,
}

/// One invocation of one handler.
pub(crate) struct Attempt {
    pub(super) handler: Arc<HandlerInfo>,
    pub(super) envelope: Arc<Envelope>,
    pub(super) number: u32,
    pub(super) redelivery_count: u32,
    /// Weak, so that a context which outlives its attempt keeps no transaction open.
    pub(super) transaction: Option<Weak<dyn AttemptTransaction>>,
    /// `None` once the attempt is over.
    effects: Mutex<Option<Effects>>,
}

/// What an attempt sends if it succeeds.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) messages: Vec<Outgoing>,
    pub(crate) reply: Option<Box<Result<Envelope, CodecError>>>,
    /// Created at the first send, since most attempts make none.
    fingerprint_counts: Option<FingerprintCounts>,
}

impl Effects {
    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.reply.is_none()
    }
}

impl Attempt {
    pub(crate) fn new(
        handler: Arc<HandlerInfo>,
        envelope: Arc<Envelope>,
        number: u32,
        redelivery_count: u32,
        transaction: Option<&Arc<dyn AttemptTransaction>>,
    ) -> Arc<Self> {
        let transaction = transaction.map(Arc::downgrade);
        let effects = Mutex::new(Some(Effects::default()));
        Arc::new(Self { handler, envelope, number, redelivery_count, transaction, effects })
    }

    /// Ends the attempt, and returns its effects.
    pub(crate) fn finish(&self) -> Effects {
        self.effects.lock().take().unwrap_or_default()
    }

    pub(super) fn set_reply(&self, reply: Result<Envelope, CodecError>) {
        if let Some(effects) = self.effects.lock().as_mut() {
            effects.reply = Some(Box::new(reply));
        }
    }

    /// Wraps `handler`, so that its sends are discarded if it fails or is cancelled, even if middleware
    /// then makes the attempt succeed.
    pub(super) fn discard_sends_on_failure(
        self: Arc<Self>,
        handler: HandlerFuture,
    ) -> HandlerFuture {
        Box::pin(async move {
            let kept_count =
                self.effects.lock().as_ref().map_or(0, |effects| effects.messages.len());
            let mut guard = DiscardGuard { attempt: Some(&self), kept_count };
            handler.await?;
            guard.attempt = None;
            Ok(())
        })
    }

    /// Prepares `message`, and adds it to the effects.
    pub(super) fn buffer_send<M: Message>(
        &self,
        target: Target<'_>,
        message: &M,
        options: SendOptions,
    ) -> Result<MessageId, HandlerError> {
        let handler = &*self.handler;
        let draft = Draft::encode(target, message, options).map_err(HandlerError::permanent)?;
        let mut effects = self.effects.lock();
        let effects = effects.as_mut().ok_or_else(|| {
            HandlerError::permanent(
                "the attempt is over, so its context cannot send; use the `Bus`",
            )
        })?;
        let storage = match self.transaction {
            None => InitialStorage::Broker,
            Some(_) if handler.has_outbox => InitialStorage::Outbox,
            Some(_) => {
                return Err(HandlerError::permanent(
                    "a transactional handler sends through the outbox, and this bus has none; give \
                     it one with `BusBuilder::outbox`",
                ));
            }
        };
        let id_scope = IdScope {
            endpoint: &handler.endpoint,
            oldest_handler_name: &handler.oldest_name,
            fingerprint_counts: effects.fingerprint_counts.get_or_insert_default(),
        };
        let origin = Origin::Handler { cause: &self.envelope, id_scope };
        let message =
            handler.preparer.prepare(draft, origin, storage).map_err(HandlerError::permanent)?;
        let id = message.id();
        effects.messages.push(message);
        Ok(id)
    }
}

/// On drop, discards all but the first `kept_count` buffered messages.
struct DiscardGuard<'a> {
    attempt: Option<&'a Attempt>,
    kept_count: usize,
}

impl Drop for DiscardGuard<'_> {
    fn drop(&mut self) {
        if let Some(attempt) = self.attempt
            && let Some(effects) = attempt.effects.lock().as_mut()
        {
            effects.messages.truncate(self.kept_count);
        }
    }
}
