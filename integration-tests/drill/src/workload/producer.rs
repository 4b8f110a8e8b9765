//! Sends the plan's messages, and retries each with the same id until it is accepted.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use surebus::{Bus, Message, SendError, SendErrorKind, SendOptions};
use tokio::{sync::watch, time::sleep};

use super::{
    app::App,
    messages::{
        Alert, Booking, INBOXED, Job, LeasedJob, Notice, ORDERED, Payload, Step, Undecodable,
        UnknownType, WORK,
    },
    store::WorkloadStore,
};
use crate::{Error, Event, Kind};

const RETRY_DELAY: Duration = Duration::from_millis(200);

/// Which messages the producers may send, and at what rate.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SendLimit {
    /// The first message number that must not be sent yet.
    pub(crate) end_number: u64,
    /// The mean delay before each message of one sender.
    pub(crate) interval: Duration,
}

#[derive(Clone)]
pub(crate) struct Producer<B> {
    pub(crate) store: B,
    pub(crate) app: App,
    pub(crate) bus: Bus,
}

impl<B: WorkloadStore> Producer<B> {
    /// Sends the `messages` of one sender in order, as `send_limit` allows.
    pub(crate) async fn run(
        self,
        messages: impl Iterator<Item = u64>,
        mut send_limit: watch::Receiver<SendLimit>,
    ) {
        for number in messages {
            let Ok(SendLimit { interval, .. }) =
                send_limit.wait_for(|limit| number < limit.end_number).await.map(|limit| *limit)
            else {
                return;
            };
            sleep(interval.mul_f64(2.0 * fastrand::f64())).await;
            if self.app.plan.kind(number) == Kind::Transactional {
                self.send_until_accepted(number).await;
            }
            self.send_until_accepted(number).await;
        }
    }

    async fn send_until_accepted(&self, number: u64) {
        let event_log = &self.app.event_log;
        loop {
            let send_token = fastrand::u64(1..);
            let Err(error) = self.send(number, send_token).await else {
                return event_log.record(Event::Accepted(number));
            };
            tracing::warn!(number, %error, "send failed; retrying");
            match error.downcast_ref().map(SendError::kind) {
                Some(SendErrorKind::Refused) => event_log.record(Event::Refused(number)),
                Some(SendErrorKind::Unavailable) => {
                    event_log.record(Event::MustNotArrive(send_token))
                }
                Some(SendErrorKind::Unknown) | None => {}
            }
            sleep(RETRY_DELAY).await;
        }
    }

    async fn send(&self, number: u64, send_token: u64) -> Result<(), Error> {
        let (Self { app, bus, .. }, options) = (self, SendOptions::new().id(number.to_string()));
        let payload =
            Payload { number, send_token, due_at_ms: 0, padding: app.build_padding(number) };
        let sent = match app.plan.kind(number) {
            Kind::Scheduled => {
                let delay = 500 + number % 1500;
                let job = Job(Payload { due_at_ms: app.event_log.now() + delay, ..payload });
                bus.send_with(WORK, &job, options.delay(Duration::from_millis(delay))).await
            }
            Kind::Outboxed => {
                let mut rolled_back = self.store.begin_application_transaction().await?;
                bus.within(&self.store, &mut rolled_back)
                    .send(WORK, &Job(app.new_forbidden_payload(number)))
                    .await?;
                drop(rolled_back);
                return self.send_through_outbox(WORK, &Job(payload), options).await;
            }
            Kind::OutboxedKeyed => {
                let key = format!("outbox-{}", number % app.plan.sender_count);
                return self.send_through_outbox(ORDERED, &Step(payload), options.key(key)).await;
            }
            Kind::Keyed => {
                let key = format!("direct-{}", number % app.plan.sender_count);
                bus.send_with(ORDERED, &Step(payload), options.key(key)).await
            }
            Kind::Published => bus.publish_with(&Notice(payload), options).await,
            Kind::Alert => bus.publish_with(&Alert(payload), options).await,
            Kind::OutboxedAlert => {
                let mut transaction = self.store.begin_application_transaction().await?;
                let mut outbox = bus.within(&self.store, &mut transaction);
                outbox.publish_with(&Alert(payload), options).await?;
                return Ok(self.store.commit_transaction(transaction).await?);
            }
            Kind::Transactional => bus.send_with(INBOXED, &Booking(payload), options).await,
            Kind::Leased => bus.send_with(INBOXED, &LeasedJob(payload), options).await,
            Kind::Undecodable => bus.send_with(WORK, &Undecodable(number), options).await,
            Kind::UnknownType => bus.send_with(WORK, &UnknownType(payload), options).await,
            _ => bus.send_with(WORK, &Job(payload), options).await,
        };
        Ok(sent.map(drop)?)
    }

    async fn send_through_outbox(
        &self,
        endpoint: &str,
        message: &impl Message,
        options: SendOptions,
    ) -> Result<(), Error> {
        let mut transaction = self.store.begin_application_transaction().await?;
        self.bus
            .within(&self.store, &mut transaction)
            .send_with(endpoint, message, options)
            .await?;
        Ok(self.store.commit_transaction(transaction).await?)
    }
}
