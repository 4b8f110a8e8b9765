//! The task that owns one sending link: it transfers messages, and resolves their confirmations.

use std::{collections::VecDeque, pin::pin, sync::Arc};

use fe2o3_amqp::{Sender, link::SendError, types::messaging::Outcome};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use surebus_core::transport::{SendOutcome, TransportError};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::{
    client::{
        AttachedLink, LINK_IDLE_TIMEOUT, SendJob, THROTTLE_RETRY_DELAY, THROTTLE_RETRY_TIMEOUT,
        with_timeout,
    },
    error::{Cause, ClientError, convert_rejection, to_client_error},
};

/// The unresolved sends of one link.
struct SendLoop {
    operation: String,
    /// In the order of `outcomes`.
    in_flight: VecDeque<SendJob>,
    outcomes: FuturesOrdered<BoxFuture<'static, TransferResult>>,
    /// These are resent in order, after every outcome has arrived and [`THROTTLE_RETRY_DELAY`] has
    /// elapsed.
    throttled: VecDeque<(SendJob, ClientError)>,
}

/// The outer error means that the link has ended.
type TransferResult = Result<Result<(), ClientError>, ClientError>;

pub(super) async fn run_send_task(
    mut sender: AttachedLink<Sender>,
    mut jobs: mpsc::UnboundedReceiver<SendJob>,
    path: Arc<str>,
) {
    let (in_flight, outcomes, throttled) = Default::default();
    let mut send_loop =
        SendLoop { operation: format!("send to `{path}`"), in_flight, outcomes, throttled };
    let mut unsent = VecDeque::new();
    let link_error = send_loop.run(&mut sender.link, &mut jobs, &mut unsent).await;

    jobs.close();
    while let Some(Some(result)) = send_loop.outcomes.next().now_or_never() {
        let _ = send_loop.resolve(result);
    }
    for job in send_loop.in_flight {
        job.confirmer.resolve(Err(to_in_flight_error(&link_error, &send_loop.operation)));
    }
    let queued = std::iter::from_fn(|| jobs.try_recv().ok());
    for job in send_loop.throttled.into_iter().map(|(job, _)| job).chain(unsent).chain(queued) {
        let error = ClientError::other(link_error.to_transport_error("keep the sending link open"));
        job.confirmer.resolve(Err(error.to_transport_error(&send_loop.operation)));
    }
    sender.close(Sender::close).await;
}

pub(super) fn resolve_rejection(
    error: &ClientError,
    operation: &str,
) -> Result<SendOutcome, TransportError> {
    match error.cause {
        Cause::NoMatchingSubscription => Ok(SendOutcome::NoSubscriber),
        _ => Err(error.to_sent_error(operation)),
    }
}

/// The service may have stored a message that was in flight when its link ended, unless the entity
/// does not exist.
fn to_in_flight_error(link_error: &ClientError, operation: &str) -> TransportError {
    let error = link_error.to_transport_error(operation);
    if link_error.cause == Cause::EntityNotFound {
        error
    } else {
        TransportError::unknown(error.to_string())
    }
}

impl SendLoop {
    /// Sends until the link ends, and returns the error that ended it.
    async fn run(
        &mut self,
        link: &mut Sender,
        jobs: &mut mpsc::UnboundedReceiver<SendJob>,
        unsent: &mut VecDeque<SendJob>,
    ) -> ClientError {
        loop {
            let (is_unthrottled, is_idle) = (self.throttled.is_empty(), self.in_flight.is_empty());
            // A link that was evicted from the cache still waits for its outcomes.
            let is_draining = !is_idle && jobs.is_closed() && jobs.is_empty();
            let accepts_jobs = is_unthrottled && !is_draining;
            let step = if is_unthrottled && let Some(job) = unsent.pop_front() {
                self.transfer(link, job).await
            } else {
                tokio::select! {
                    biased;
                    Some(result) = self.outcomes.next() => self.resolve(result),
                    detached = link.on_detach() => Err(to_client_error(detached)),
                    () = sleep(THROTTLE_RETRY_DELAY), if !is_unthrottled && is_idle => {
                        self.throttled.drain(..).rev().for_each(|(job, _)| unsent.push_front(job));
                        Ok(())
                    }
                    job = timeout(LINK_IDLE_TIMEOUT, jobs.recv()), if accepts_jobs => match job {
                        Ok(Some(job)) => self.transfer(link, job).await,
                        Ok(None) if !is_idle => Ok(()),
                        _ => Err(ClientError::new(Cause::ForcedDetach, "the sending link is unused")),
                    },
                }
            };
            if let Err(link_error) = step {
                return link_error;
            }
        }
    }

    async fn transfer(&mut self, link: &mut Sender, job: SendJob) -> Result<(), ClientError> {
        // A transfer may wait for credit and is not cancel-safe, so outcomes are resolved during it.
        let (started, link_result) = {
            let mut sending = pin!(with_timeout(async {
                link.send_batchable_ref(&job.message).await.map_err(to_client_error)
            }));
            let mut link_result = Ok(());
            loop {
                tokio::select! {
                    biased;
                    started = &mut sending => break (started, link_result),
                    Some(result) = self.outcomes.next() => {
                        link_result = link_result.and(self.resolve(result));
                    }
                }
            }
        };
        match started {
            Ok(outcome) => {
                self.in_flight.push_back(job);
                self.outcomes.push_back(with_timeout(outcome.map(to_transfer_result)).boxed());
            }
            Err(error) if matches!(error.cause, Cause::TooLarge | Cause::Invalid) => {
                job.confirmer.resolve(Err(error.to_transport_error(&self.operation)));
            }
            Err(link_error) => {
                job.confirmer.resolve(Err(to_in_flight_error(&link_error, &self.operation)));
                return Err(link_error);
            }
        }
        link_result
    }

    fn resolve(&mut self, result: TransferResult) -> Result<(), ClientError> {
        let Some(job) = self.in_flight.pop_front() else { return Ok(()) };
        match result {
            Ok(Ok(())) => {
                // A throttled earlier message of the same key must fail: a retry would reorder the two.
                while let Some(index) = self
                    .throttled
                    .iter()
                    .position(|entry| get_session_id(&entry.0) == get_session_id(&job))
                    && let Some((earlier, error)) = self.throttled.remove(index)
                {
                    earlier.confirmer.resolve(Err(error.to_transport_error(&self.operation)));
                }
                job.confirmer.resolve(Ok(SendOutcome::Stored));
            }
            Ok(Err(error))
                if error.cause == Cause::Throttled
                    && job.queued_at.elapsed() < THROTTLE_RETRY_TIMEOUT =>
            {
                self.throttled.push_back((job, error));
            }
            // The link was authorized and its entity existed, so both are checked by a new attach.
            Ok(Err(error))
                if matches!(error.cause, Cause::Unauthorized | Cause::EntityNotFound) =>
            {
                let error = error.into_credential_error();
                job.confirmer.resolve(Err(error.to_sent_error(&self.operation)));
                return Err(error);
            }
            Ok(Err(error)) => job.confirmer.resolve(resolve_rejection(&error, &self.operation)),
            Err(link_error) => {
                job.confirmer.resolve(Err(to_in_flight_error(&link_error, &self.operation)));
                return Err(link_error);
            }
        }
        Ok(())
    }
}

fn to_transfer_result(outcome: Result<Outcome, SendError>) -> TransferResult {
    Ok(match outcome.map_err(to_client_error)? {
        Outcome::Accepted(_) => Ok(()),
        Outcome::Rejected(rejected) => Err(convert_rejection(&rejected)),
        _ => Err(ClientError::other("the service neither accepted nor rejected the message")),
    })
}

fn get_session_id(job: &SendJob) -> Option<&String> {
    job.message.message.properties.as_ref()?.group_id.as_ref()
}
