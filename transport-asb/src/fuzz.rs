//! Fuzz tests, which give each parser mutations of valid input.

use fe2o3_amqp::types::messaging::message::__private::Serializable;
use surebus_core::transport::{Name, Outgoing, QueueKind, Route};
use test_kit::fuzz;

use crate::{
    client::management::{EntityDescription, EntitySpec},
    config::Config,
    error::parse_error_detail,
    mapping::{decode_peeked_message, to_amqp_message},
};

#[test]
fn fuzz_url() {
    let samples = [
        "Endpoint=sb://shop.example:5673/;SharedAccessKeyName=a;SharedAccessKey=b=;LockDuration=2m",
        "sb://a:b%2b@[::1]:5?use_development_emulator=true&management_endpoint=http://shop.example",
        "Endpoint=sb://shop.example;SharedAccessSignature=SharedAccessSignature sr=a&se=9;EntityPath=q",
    ];
    fuzz(&samples, |bytes| drop(Config::parse(&String::from_utf8_lossy(bytes))));
}

#[test]
fn fuzz_descriptions() {
    let samples = [
        r#"<entry xmlns="http://www.w3.org/2005/Atom"><title>a</title><content><QueueDescription><ForwardTo>sb://h/billing</ForwardTo><AutoDeleteOnIdle>P10DT5S</AutoDeleteOnIdle></QueueDescription></content></entry>"#,
        "<Error><Code>409</Code><Detail>It exists.</Detail></Error>",
    ];
    let endpoint = Name::new("billing").unwrap();
    fuzz(&samples, |bytes| {
        let xml = String::from_utf8_lossy(bytes);
        assert!(parse_error_detail(&xml).len() <= xml.len());
        for description in EntityDescription::parse_all(&xml).into_iter().flatten() {
            let _ = (description.is_finite("AutoDeleteOnIdle"), description.forwards_to(&endpoint));
            let _ = (
                description.get_total_count(),
                EntitySpec::from_existing(&description, description.settings()).to_xml(),
            );
        }
    });
}

#[test]
fn fuzz_messages() {
    let sections = b"\0\x53\x70\xc0\x05\x03\x41\x40\x52\x09\
                 \0\x53\x72\xc1\x1a\x02\xa3\x15x-opt-sequence-number\x55\x07\
                 \0\x53\x73\xc0\x0d\x06\x53\x07\x40\x40\xa1\x01t\x40\xa0\x02\xff\x01\
                 \0\x53\x74\xc1\x0d\x04\xa1\x01a\xa1\x01b\xa1\x01c\xa0\x01\xff";
    let bodies: [&[u8]; 3] =
        [b"\0\x53\x75\xa0\x02{}", b"\0\x53\x77\xa1\x02{}", b"\0\x53\x76\xc0\x04\x02\x41\x54\x01"];
    let samples = bodies.map(|body| [&sections[..], body].concat());
    assert!(samples.iter().all(|sample| decode_peeked_message(sample.clone()).is_decodable));
    let route = Route::Endpoint(Name::new("billing").unwrap(), QueueKind::Skipped);
    fuzz(&samples, |bytes| {
        let envelope = decode_peeked_message(bytes.to_vec()).envelope;
        let mut copy = Outgoing::new(route.clone(), envelope);
        copy.is_copy = true;
        let written = serde_amqp::to_vec(&Serializable(to_amqp_message(&copy))).unwrap();
        assert_eq!(decode_peeked_message(written).envelope.body, copy.envelope.body);
    });
}
