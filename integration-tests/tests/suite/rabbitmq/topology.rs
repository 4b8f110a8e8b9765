//! The queues and exchanges that are declared, and conflicts with existing ones.

use lapin::types::AMQPValue;
use serde_json::{Value, json};
use surebus::{
    prelude::*,
    transport::{Name, Topology},
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};

use super::{
    brokers::{create_vhost, get_dedicated_broker},
    fixture::{Fixture, Note},
    raw::{field_table, long_string, note_properties},
};

async fn list_entities(url: &str, subcommand: &str, columns: &[&str]) -> Vec<Value> {
    let vhost = url.rsplit('/').next().unwrap();
    let command = [&[subcommand, "-p", vhost, "--formatter", "json"], columns].concat();
    serde_json::from_str(&get_dedicated_broker().await.run_ctl(&command).await).unwrap()
}

/// An existing queue rejects a declaration with other arguments, so a change here breaks every
/// deployment.
#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn queue_arguments_are_frozen() {
    let url = create_vhost().await;
    let endpoint = |name| {
        Endpoint::new(name)
            .handler(Handler::new("note", |_: Note, _: Context<()>| async { Ok(()) }))
    };
    let _quorum = Bus::builder().endpoint(endpoint("a")).connect(&url).await.unwrap();
    let classic = format!("{url}?queue_type=classic");
    let _classic = Bus::builder().endpoint(endpoint("b")).connect(&classic).await.unwrap();

    let ordered = endpoint("c").ordered(Ordered::HoldKey);
    let _ordered = Bus::builder().endpoint(ordered).connect(&url).await.unwrap();

    let mut actual = json!({});
    for queue in
        list_entities(&url, "list_queues", &["name", "durable", "auto_delete", "arguments"]).await
    {
        assert_eq!((&queue["durable"], &queue["auto_delete"]), (&json!(true), &json!(false)));
        let arguments = queue["arguments"].as_array().unwrap().iter();
        actual[queue["name"].as_str().unwrap()] = arguments
            .map(|argument| (argument[0].as_str().unwrap(), argument[2].clone()))
            .collect();
    }

    let dead_lettering = |target: String| {
        json!({
            "x-queue-type": "quorum",
            "x-delivery-limit": 20,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": target,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        })
    };
    let unlimited = json!({"x-queue-type": "quorum", "x-delivery-limit": 2_147_483_647});
    let mut expected = json!({
        "a": dead_lettering("a_error".into()),
        "b": {
            "x-queue-type": "classic",
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": "b_error",
        },
    });
    expected["c"] = dead_lettering("c_error".into());
    expected["c"]["x-delivery-limit"] = json!(2_147_483_647);
    expected["c"]["x-single-active-consumer"] = json!(true);
    for name in ["a", "b", "c"] {
        expected[format!("{name}_suspect")] = dead_lettering(format!("{name}_error"));
        expected[format!("{name}_error")] = unlimited.clone();
        expected[format!("{name}_skipped")] = unlimited.clone();
        expected[format!("{name}_fault")] = json!({
            "x-queue-type": "quorum",
            "x-delivery-limit": 2_147_483_647,
            "x-max-length": 10_000,
            "x-max-length-bytes": 67_108_864,
            "x-message-ttl": 604_800_000,
        });
        for seconds in [1, 5, 30, 300, 3600, 86_400] {
            let delay = &mut expected[format!("{name}_delay_{seconds}s")];
            *delay = dead_lettering(name.into());
            delay["x-message-ttl"] = json!(seconds * 1000);
        }
    }
    assert_eq!(actual, expected);

    let exchanges = list_entities(&url, "list_exchanges", &["name", "type", "durable"]).await;
    assert!(exchanges.contains(&json!({"name": "test.note", "type": "fanout", "durable": true})));
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_queue_with_other_arguments_fails_startup_and_is_not_modified() {
    let fixture = Fixture::new().await;
    let error_queue = fixture.queue_name("error");
    let expiring = [
        ("x-queue-type", long_string("quorum")),
        ("x-delivery-limit", AMQPValue::LongInt(i32::MAX)),
        ("x-message-ttl", AMQPValue::LongInt(600_000)),
    ];
    fixture.raw.declare_queue(&error_queue, field_table(expiring)).await;
    fixture.raw.publish(&error_queue, 1, note_properties(1)).await;

    let error = Bus::builder()
        .endpoint(fixture.succeeding_endpoint())
        .connect(&fixture.url)
        .await
        .unwrap_err();
    assert_contains_all(&error, &[&error_queue, "x-message-ttl", "was not modified"]);
    assert!(!error.is_outage());

    // A producer does not verify the arguments.
    fixture.start_producer().await.send(&fixture.name, &Note(2)).await.unwrap();
    assert_eq!(fixture.raw.wait_for_settled_count(&error_queue).await, 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_change_of_queue_type_is_refused_even_when_only_verifying() {
    let fixture = Fixture::new().await;
    fixture.start_bus(fixture.succeeding_endpoint()).await.shutdown().await.unwrap();
    fixture.raw.publish(&fixture.name, 1, note_properties(1)).await;
    for bus in [Bus::builder(), Bus::builder().verify_only()] {
        let classic = format!("{}?queue_type=classic", fixture.url);
        let error =
            bus.endpoint(fixture.succeeding_endpoint()).connect(&classic).await.unwrap_err();
        assert_contains_all(&error, &[&fixture.name, "inequivalent arg 'x-"]);
    }
    assert_eq!(fixture.raw.wait_for_settled_count(&fixture.name).await, 1);
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_slow_removal_does_not_unsubscribe_a_consumer_that_has_recreated_its_queue() {
    let fixture = Fixture::connect(create_vhost().await).await;
    let bus = fixture.start_bus(fixture.succeeding_endpoint()).await;
    let (transport, spec) = fixture.open_transport(&["test.note"]).await;
    let mut topology = Topology::from_endpoints(vec![spec]);
    // These are deleted before `test.note`, which takes longer than the consumer needs to
    // reconnect.
    topology.topics.extend((0..2000).map(|index| Name::new(&format!("a{index}")).unwrap()));
    transport.admin().remove_topology(&topology).await.unwrap();

    let published = async || {
        let _ = bus.publish(&Note(1)).await;
        !fixture.received_notes().is_empty()
    };
    wait_for_value("a publish that is handled", true, published).await;
}
