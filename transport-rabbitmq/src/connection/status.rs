use std::{pin::pin, time::Duration};

use futures_util::{Stream, StreamExt};
use lapin::{ConnectionStatus, Event};
use surebus_core::transport::Status;
use tokio::{sync::watch, time::timeout};

use crate::error::describe_error;

const STATUS_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Updates `status` from the connection's events, until the connection closes.
pub(crate) async fn run_status_loop(
    events: impl Stream<Item = Event>,
    connection_status: ConnectionStatus,
    status: watch::Sender<Status>,
) {
    let mut events = pin!(events);
    let mut cause = String::from("closed without an error");
    while connection_status.connected() {
        // lapin emits no event for some kinds of disconnect, so the status is also polled.
        match timeout(STATUS_POLL_INTERVAL, events.next()).await {
            Ok(Some(Event::ConnectionBlocked(reason))) => {
                status.send_replace(Status::Blocked(format!(
                    "RabbitMQ has blocked publishers: {reason}"
                )));
            }
            Ok(Some(Event::ConnectionUnblocked)) => drop(status.send_replace(Status::Up)),
            Ok(Some(Event::Error(error))) if !connection_status.connected() => {
                cause = describe_error(&error)
            }
            Ok(Some(_)) | Err(_) => {}
            Ok(None) => break,
        }
    }
    status.send_replace(Status::Down(format!("lost the connection to RabbitMQ: {cause}")));
}
