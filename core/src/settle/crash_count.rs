//! How often a message was unsettled when a process crashed, by the broker's count and its own header.

use std::sync::Arc;

use crate::{
    message::header_names,
    transport::{Delivery, Outgoing, QueueKind},
};

/// The unfinished deliveries that make a message a suspect, and the crashes in isolation that then make
/// it a poison message.
pub(crate) const CRASH_THRESHOLD: u32 = 3;

/// The broker's count plus the header's. It is 0 for a message with a receipt, which a copy would lose
/// and whose count ends with the process.
pub(crate) fn count_crashes(delivery: &Delivery) -> u32 {
    if delivery.receipt().is_some() {
        return 0;
    }
    delivery.prior_deliveries().saturating_add(read_crash_count_header(delivery))
}

pub(crate) fn read_crash_count_header(delivery: &Delivery) -> u32 {
    delivery.envelope().counter_header(header_names::CRASH_COUNT).unwrap_or(0)
}

pub(crate) fn is_suspect(delivery: &Delivery) -> bool {
    count_crashes(delivery) >= CRASH_THRESHOLD
}

/// Whether releasing `delivery` to `queue` could make the crash guard blame a healthy message.
pub(crate) fn needs_count_reset(delivery: &Delivery, queue: QueueKind) -> bool {
    queue == QueueKind::Quarantine || count_crashes(delivery) >= CRASH_THRESHOLD - 1
}

/// Keeps the count on a copy that only waits. A message that crashed its process finds its own inbox
/// lease busy, and must not return from that delay with a count of zero.
pub(super) fn copy_crash_count(delivery: &Delivery, copy: &mut Outgoing) {
    if let count @ 1.. = count_crashes(delivery) {
        Arc::make_mut(&mut copy.envelope).set_header(header_names::CRASH_COUNT, count.to_string());
    }
}
