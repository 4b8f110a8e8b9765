//! Converts between envelopes and Service Bus messages.

mod dead_letter;
mod message;
mod peeked;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use self::{
    dead_letter::{
        apply_dead_letter_headers, apply_undecodable_headers, build_parking_properties,
        build_undecodable_fields,
    },
    message::{
        AmqpMessage, BrokerProperties, from_amqp_message, read_timestamp, to_amqp_message,
        to_timestamp,
    },
    peeked::{PeekedMessage, decode_peeked_message},
    values::{format_value, try_decode},
};
