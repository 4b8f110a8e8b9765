//! Decodes the encoded messages that a peek returns.

use fe2o3_amqp::types::messaging::{MessageAnnotations, message::__private::Deserializable};
use serde_amqp::{lazy::LazyValue, read::SliceReader};
use surebus_core::transport::Envelope;

use super::{
    message::{AmqpMessage, BrokerProperties, from_amqp_message, read_broker_properties},
    values::try_decode,
};

pub(crate) struct PeekedMessage {
    pub(crate) envelope: Envelope,
    pub(crate) broker_properties: BrokerProperties,
    /// If `false`, the envelope has only a body, which is the whole encoded message.
    pub(crate) is_decodable: bool,
}

pub(crate) fn decode_peeked_message(bytes: Vec<u8>) -> PeekedMessage {
    if let Some(Deserializable(message)) = try_decode::<Deserializable<AmqpMessage>>(&bytes) {
        let (envelope, broker_properties) = from_amqp_message(message);
        return PeekedMessage { envelope, broker_properties, is_decodable: true };
    }
    let mut reader = SliceReader::new(&bytes);
    let annotations = std::iter::from_fn(|| LazyValue::from_reader(&mut reader).ok())
        .find_map(|section| try_decode::<MessageAnnotations>(section.as_slice()));
    let broker_properties = read_broker_properties(&annotations.unwrap_or_default());
    PeekedMessage {
        envelope: Envelope { body: bytes.into(), ..Envelope::default() },
        broker_properties,
        is_decodable: false,
    }
}
