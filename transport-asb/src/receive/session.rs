//! Consumes one session for one time slice, and renews the lock that covers all its messages.
//!
//! A message that was returned individually could be overtaken, so none is. Closing the link
//! returns all unsettled messages in order, and does not increase their delivery counts.

use std::{
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use fe2o3_amqp::Receiver;
use serde_amqp::Value;
use surebus_core::transport::Delivery;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{
    client::{
        AttachedLink, Command, Entity, LockTable, ReceiveLoop, SESSION_FILTER, Settlement,
        compute_lock_deadlines,
    },
    error::{Cause, ClientError},
    settle::LockSettler,
};

/// How long a session is fetched from, before it is released in favour of other keys and other
/// instances.
const SESSION_TIME_SLICE: Duration = Duration::from_secs(5);

/// A session with no unsettled message is released after one interval with no delivery.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(50);

const RENEWAL_RETRY_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct LockedSession {
    attached: AttachedLink<Receiver>,
    locks: Arc<LockTable>,
}

impl LockedSession {
    /// Locks the next session that has messages and is not locked.
    pub(crate) async fn accept(queue: &Entity) -> Result<Self, ClientError> {
        let attached = queue.connection.open_session_receiver(&queue.path, None).await?;
        let Some(id) = read_session_id(&attached.link).filter(|id| !id.is_empty()).map(Arc::from)
        else {
            attached.close(Receiver::close).await;
            // Microsoft's SDK treats this as transient.
            return Err(ClientError::new(Cause::Conflict, "the attach response has no session id"));
        };
        let locks = LockTable::new(Entity { session: Some(id), ..queue.clone() });
        Ok(Self { attached, locks: Arc::new(locks) })
    }

    /// Sends the session's messages to `deliveries`, with at most `window` unsettled, until its
    /// link closes.
    pub(crate) async fn run(
        self,
        window: usize,
        deliveries: mpsc::UnboundedSender<Result<Delivery, ClientError>>,
        closing: CancellationToken,
    ) {
        let Self { attached, locks } = self;
        let (link_name, deadlines) = (
            attached.link.name().to_owned(),
            compute_lock_deadlines(read_locked_until(&attached.link)),
        );
        locks.extend_session(deadlines.1);
        locks.set_window(window);

        let ((command_sender, commands), (message_sender, mut message_receiver)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (error_sender, error_receiver) = oneshot::channel();
        let receive_loop =
            ReceiveLoop::new(attached, &locks, &command_sender, message_sender, false)
                .run(commands, error_sender);
        let forward_messages = async {
            let settler = Arc::new(LockSettler(Arc::clone(&locks)));
            while let Some(message) = message_receiver.recv().await {
                let _ = deliveries.send(Ok(settler.deliver(message)));
            }
        };
        let time_slice = async {
            tokio::select! {
                () = wait_for_time_slice_end(&locks) => {}
                () = deliveries.closed() => {}
            }
            // The link now stays open only while one of its messages is unsettled.
            let _ = command_sender.send(Command::StopFetching);
            drop(command_sender);
            pending().await
        };
        let supervisor = async {
            let error = tokio::select! {
                () = closing.cancelled() => None,
                () = time_slice => None,
                error = run_session_renewal_loop(&locks, &link_name, deadlines) => Some(error),
                Ok(error) = error_receiver => Some(error),
            };
            if let Some(error) = error {
                let error = error
                    .to_transport_error(format_args!("keep a session of `{}`", locks.entity.path));
                tracing::warn!(error = ?error.to_string(), "session lost; its unsettled messages will be redelivered");
            }
            locks.set_window(0);
            locks.settle_all(Settlement::Abandon);
            pending().await
        };
        tokio::select! {
            biased;
            () = supervisor => {}
            _ = async { tokio::join!(receive_loop, forward_messages) } => {}
        }
    }
}

/// Returns when [`SESSION_TIME_SLICE`] has elapsed, or the session is idle.
async fn wait_for_time_slice_end(locks: &LockTable) {
    let (started_at, mut previous_count) = (Instant::now(), None);
    while started_at.elapsed() < SESSION_TIME_SLICE {
        sleep(IDLE_POLL_INTERVAL).await;
        let settled_count =
            Some(locks.total_count()).filter(|count| *count > 0 && locks.len() == 0);
        if settled_count.is_some() && settled_count == previous_count {
            break;
        }
        previous_count = settled_count;
    }
}

/// Renews the session lock until it is lost, and returns the cause. `deadlines` are the times of
/// its next renewal and of its expiry.
async fn run_session_renewal_loop(
    locks: &LockTable,
    link_name: &str,
    mut deadlines: (Instant, Instant),
) -> ClientError {
    let expired =
        || ClientError::new(Cause::LockLost, "the session lock expired before it was renewed");
    loop {
        sleep_until(deadlines.0).await;
        match timeout_at(deadlines.1, locks.entity.renew_session_lock(link_name)).await {
            Ok(Ok(locked_until)) => deadlines = compute_lock_deadlines(locked_until),
            Ok(Err(error)) if error.cause == Cause::LockLost => return error,
            Ok(Err(_)) => deadlines.0 = Instant::now() + RENEWAL_RETRY_DELAY,
            Err(_) => return expired(),
        }
        if !locks.extend_session(deadlines.1) {
            return expired();
        }
    }
}

fn read_session_id(link: &Receiver) -> Option<&str> {
    let filter = match link.source().as_ref()?.filter.as_ref()?.get(SESSION_FILTER)? {
        Value::Described(described) => &described.value,
        value => value,
    };
    let Value::String(id) = filter else { return None };
    Some(id)
}

/// The service sends this time in .NET ticks, which are units of 100 ns since the year 1.
fn read_locked_until(link: &Receiver) -> Option<SystemTime> {
    const UNIX_EPOCH_TICKS: i64 = 621_355_968_000_000_000;
    let locked_until = link.properties(|properties| {
        properties.as_ref()?.get("com.microsoft:locked-until-utc").cloned()
    });
    let Value::Long(ticks) = locked_until? else { return None };
    let micros = u64::try_from(ticks.checked_sub(UNIX_EPOCH_TICKS)? / 10).ok()?;
    UNIX_EPOCH.checked_add(Duration::from_micros(micros))
}
