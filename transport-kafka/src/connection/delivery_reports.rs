//! Resolves each send's confirmation from librdkafka's delivery report.

use rdkafka::{Message, message::DeliveryResult, producer::ProducerContext};
use surebus_core::transport::{ErrorKind, SendOutcome, TransportError};

use super::{
    callbacks::ClientCallbacks, partitioner::BusPartitioner, pending_send::PendingSend,
    producer_state::ProducerState,
};
use crate::error::{build_write_error, extract_error_code};

impl ProducerContext<BusPartitioner> for ClientCallbacks<ProducerState> {
    type DeliveryOpaque = Box<PendingSend>;

    fn get_custom_partitioner(&self) -> Option<&BusPartitioner> {
        Some(&self.listener.partitioner)
    }

    fn delivery(&self, report: &DeliveryResult<'_>, pending: Box<PendingSend>) {
        let producer_state = &self.listener;
        let (error, record) = match report {
            Ok(record) => return pending.confirmer.resolve(to_send_outcome(record)),
            Err(failure) => failure,
        };
        let (topic, code) = (record.topic(), extract_error_code(error));
        producer_state.known_topics.write().remove(topic);
        let error = build_write_error(topic, code, ErrorKind::Unknown);
        if error.is_too_large() {
            return producer_state.batch_limits.defer_refusal(
                topic,
                record.partition(),
                *pending,
                error,
            );
        }
        pending.confirmer.resolve(Err(error));
    }
}

/// When a batch fails and the next succeeds, librdkafka reports both as stored, the first with no
/// offset. But a partition with no state for this producer accepts any sequence number. If its
/// leader was elected between the two batches, it has only the second. So a record with no offset
/// may be lost.
fn to_send_outcome(record: &impl Message) -> Result<SendOutcome, TransportError> {
    if record.offset() < 0 {
        let topic = record.topic();
        return Err(TransportError::unknown(format!(
            "topic `{topic}` returned no offset for the record, and confirmed only a later one"
        )));
    }
    Ok(SendOutcome::Stored)
}

#[cfg(test)]
mod tests {
    use rdkafka::{Timestamp, message::OwnedMessage};

    use super::*;

    #[test]
    fn a_record_is_confirmed_only_if_it_has_an_offset() {
        let build_record = |offset| {
            OwnedMessage::new(None, None, "t".into(), Timestamp::NotAvailable, 0, offset, None)
        };
        assert_eq!(to_send_outcome(&build_record(0)).unwrap(), SendOutcome::Stored);
        assert_eq!(to_send_outcome(&build_record(-1001)).unwrap_err().kind(), ErrorKind::Unknown);
    }
}
