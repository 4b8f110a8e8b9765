//! The fetch loop of an ordered endpoint. The prefetch never changes and nothing is quarantined, since
//! either would change the order.

use std::pin::pin;

use tokio::time::Instant;

use super::receiver::{StopReason, enqueue_batch};
use crate::{
    endpoint::EndpointConfig,
    error::TransportError,
    flow::{AdmissionMode, FlowControl},
    observe::EndpointReporter,
    runtime::{Shutdown, sleep_until_optional},
    transport::{ReceiveEvent, Receiver},
};

pub(super) async fn fetch_ordered(
    receiver: &mut dyn Receiver,
    config: &EndpointConfig,
    flow: &FlowControl,
    reporter: &EndpointReporter,
    shutdown: &Shutdown,
) -> Result<StopReason, TransportError> {
    let mut draining = pin!(shutdown.draining.cancelled());
    let mut flow_states = flow.subscribe();
    let (mut batch, mut hold_check_at) = (Vec::new(), config.latest_start_time(Instant::now()));
    while flow_states.borrow_and_update().admission_mode() != AdmissionMode::Closed {
        tokio::select! {
            biased;
            () = &mut draining => return Ok(StopReason::Shutdown),
            // A delivery that has waited too long to finish in time must return to the broker.
            () = sleep_until_optional(hold_check_at) => {
                let now = Instant::now();
                hold_check_at = config.latest_start_time(flow.work_queue.oldest_receive_time().unwrap_or(now));
                if hold_check_at.is_some_and(|latest| latest <= now) {
                    break;
                }
            }
            event = receiver.next(&mut batch) => if let ReceiveEvent::MessagesLost(description) = event? {
                reporter.report_message_loss(description);
            },
            () = flow.wait_for_change(&mut flow_states) => {}
        }
        enqueue_batch(&flow.work_queue, &mut batch, Instant::now());
    }
    Ok(StopReason::Reset)
}
