//! Sends a reply. It is attempted once, and a failure is counted and logged.

use crate::{
    message::{CodecError, Envelope, Name},
    send::{Draft, InitialStorage, Origin, Producer},
    transport::{REPLY_SUFFIX, Route},
};

/// Sends `reply` from `endpoint` to the reply address of `request`, if it has one.
pub(crate) async fn send_reply(
    producer: &Producer,
    endpoint: &Name,
    request: &Envelope,
    reply: Result<Envelope, CodecError>,
) {
    let Some(address) = request.reply_address() else { return };
    let send = async {
        // The address is untrusted, and must not let a sender make this bus write to any queue.
        if !producer.broker.transport.is_reply_address(address) {
            return Err(format!(
                "{address:?} is not a reply address, which ends in `{REPLY_SUFFIX}`"
            ));
        }
        let envelope = reply.map_err(|error| format!("the reply does not encode: {error}"))?;
        let draft = Draft::new(Route::Reply(address.to_owned()), envelope);
        let message = (producer.preparer.prepare(
            draft,
            Origin::Reply { cause: request },
            InitialStorage::Broker,
        ))
        .map_err(|error| error.to_string())?;
        producer.send(&message).await.map_err(|error| error.to_string())
    };
    if let Err(error) = send.await {
        producer.telemetry.counters.lost_replies.increment();
        tracing::warn!(%endpoint, message_id = ?request.id, ?error, "a reply was lost");
    }
}
