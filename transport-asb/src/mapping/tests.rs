use fe2o3_amqp::types::{
    messaging::{
        AmqpSequence, AmqpValue, ApplicationProperties, Batch, Body, Data, Header, Message,
        MessageId, Properties,
        message::__private::{Deserializable, Serializable},
    },
    primitives::{SimpleValue, Timestamp},
};
use proptest::{option, prelude::*, test_runner::RngSeed};
use serde_amqp::{Value, described::Described, descriptor::Descriptor, lazy::to_lazy_value};
use surebus_core::transport::{
    Envelope, Name, Outgoing, QueueKind, Route, header_names::AMQP_BODY,
};

use super::{
    message::{AmqpMessage, from_amqp_message, to_amqp_message},
    values::format_message_id,
};

fn encode_and_decode(message: &AmqpMessage) -> AmqpMessage {
    let bytes = serde_amqp::to_vec(&Serializable(message)).unwrap();
    serde_amqp::from_slice::<Deserializable<AmqpMessage>>(&bytes).unwrap().0
}

fn write_envelope(envelope: Envelope, is_copy: bool) -> AmqpMessage {
    let route = Route::Endpoint(Name::new("billing").unwrap(), QueueKind::Input);
    let mut message = Outgoing::new(route, envelope);
    message.is_copy = is_copy;
    encode_and_decode(&to_amqp_message(&message))
}

fn copy_message(message: &AmqpMessage) -> AmqpMessage {
    write_envelope(from_amqp_message(encode_and_decode(message)).0, true)
}

fn build_empty_message() -> AmqpMessage {
    write_envelope(Envelope::default(), false)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_id_and_key_arrive_verbatim_within_the_services_limits(
        id in "[ab]|a{126,130}é{0,2}",
        key in option::of("[ab]|a{126,130}é{0,2}"),
        is_copy: bool,
    ) {
        let envelope = Envelope { id: Some(id.as_str().into()), key, ..Envelope::default() };
        let message = write_envelope(envelope.clone(), is_copy);
        let properties = message.properties.clone().unwrap();
        let broker_id = format_message_id(&properties.message_id.unwrap());

        prop_assert!(broker_id.len() <= 128 && properties.group_id.unwrap().len() <= 128);
        prop_assert_eq!(broker_id == id, !is_copy && id.len() <= 128);
        prop_assert_eq!(from_amqp_message(message).0, envelope);
    }

    #[test]
    fn a_false_body_type_header_changes_no_byte(
        body in proptest::collection::vec(prop_oneof![Just(0xc0_u8), Just(0x45), 0..4_u8, 0x40..0xb2_u8], 0..6),
        body_type in "string|binary|value|sequence|other",
    ) {
        let headers = [(AMQP_BODY.to_owned(), body_type.into())].into();
        let envelope = Envelope { body: body.clone().into(), headers, ..Envelope::default() };
        prop_assert_eq!(from_amqp_message(write_envelope(envelope, true)).0.body, body);
    }
}

#[test]
fn a_sequence_body_with_an_invalid_list_size_is_copied_as_data() {
    let (headers, body) =
        ([(AMQP_BODY.to_owned(), "sequence".into())].into(), &b"\xc0\x04\x01\xc0\0\0"[..]);
    let envelope = Envelope { body: body.into(), headers, ..Envelope::default() };
    assert_eq!(from_amqp_message(write_envelope(envelope, true)).0.body, body);
}

#[test]
fn a_copy_has_the_same_body_and_body_type() {
    let lazy = |value: Value| to_lazy_value(&value).unwrap();
    let map = Value::Map([("a".into(), Value::List(vec![1.into()]))].into_iter().collect());
    let lists = [vec![lazy(1.into()), lazy(map.clone())], vec![lazy("two".into())]];
    let values = [
        "short".into(),
        "long".repeat(99).into(),
        Value::Binary(vec![0xff].into()),
        map,
        Value::Null,
    ];
    let bodies = values.map(|value| Body::Value(AmqpValue(lazy(value))));
    for body in
        bodies.into_iter().chain([Body::Sequence(lists.into_iter().map(AmqpSequence).collect())])
    {
        let message = Message { body, ..build_empty_message() };
        assert_eq!(copy_message(&message).body, message.body);
    }
}

#[test]
fn json_is_read_from_a_string_or_from_several_data_sections() {
    let parts = ["{\"a\"", ":1}"].map(|part| Data(part.as_bytes().to_vec().into()));
    let string = Body::Value(AmqpValue(to_lazy_value(&"{\"a\":1}").unwrap()));
    for body in [string, Body::Data(Batch::new(parts.to_vec()))] {
        assert_eq!(
            from_amqp_message(encode_and_decode(&Message { body, ..build_empty_message() })).0.body,
            "{\"a\":1}"
        );
    }
}

#[test]
fn ids_of_any_type_read_as_text_and_a_correlation_id_keeps_its_type() {
    let ids = [
        (MessageId::Ulong(7), "7"),
        (MessageId::Uuid([0x1a; 16].into()), "1a1a1a1a-1a1a-1a1a-1a1a-1a1a1a1a1a1a"),
        (MessageId::Binary(vec![0xff, 1].into()), "ff01"),
    ];
    for (id, text) in ids {
        let (message_id, correlation_id) = (Some(id.clone()), Some(id.clone()));
        let properties = Some(Properties { message_id, correlation_id, ..Properties::default() });
        let copy = copy_message(&Message { properties, ..build_empty_message() });
        assert_eq!(copy.properties.as_ref().unwrap().correlation_id, Some(id));
        let envelope = from_amqp_message(copy).0;
        assert_eq!(
            (envelope.id.unwrap().as_str(), envelope.correlation_id.unwrap().as_str()),
            (text, text)
        );
    }
}

#[test]
fn a_copy_keeps_typed_properties_and_does_not_expire() {
    let descriptor = Descriptor::Name("com.microsoft:timespan".into());
    let values = [
        SimpleValue::Null,
        SimpleValue::Ubyte(1),
        SimpleValue::Long(1),
        SimpleValue::Char('é'),
        SimpleValue::Symbol("symbol".into()),
        SimpleValue::Uuid([1; 16].into()),
        SimpleValue::Binary(vec![0xff].into()),
        SimpleValue::Timestamp(Timestamp::from_milliseconds(5)),
        SimpleValue::Decimal64([1; 8].into()),
        SimpleValue::Described(Box::new(Described { descriptor, value: Value::Long(9) })),
    ];
    let entries = values.into_iter().enumerate().map(|(index, value)| (index.to_string(), value));
    let original = ApplicationProperties(entries.collect());
    let header = Some(Header { ttl: Some(1000), ..Header::default() });
    let copy = copy_message(&Message {
        header,
        application_properties: Some(original.clone()),
        ..build_empty_message()
    });

    let copied = copy.application_properties.unwrap();
    for (name, value) in original.iter() {
        assert_eq!(copied.get(name), Some(value));
    }
    assert_eq!(copied.get("surebus-original-ttl"), Some(&"1000".into()));
    assert_eq!(copy.header.unwrap().ttl, None);
}
