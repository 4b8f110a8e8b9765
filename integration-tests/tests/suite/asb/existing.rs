//! The queues and subscriptions of other systems.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use fe2o3_amqp::types::messaging::ApplicationProperties;

use super::{
    raw::{RawClient, build_raw_message, create_entity},
    support::*,
};
use crate::{cloud_events::Events, examples::run_python_client};

#[tokio::test(flavor = "multi_thread")]
async fn messages_of_an_attached_queue_and_subscription_are_redelivered_and_parked_for_this_endpoint_only()
 {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    // An endpoint's own queue could not have this setting.
    create_entity(
        &server,
        "Queue",
        "Erp_Jobs",
        "<DefaultMessageTimeToLive>P14D</DefaultMessageTimeToLive>",
    );
    create_entity(&server, "Topic", "Erp_Events", "");
    let [attached, other] = ["Erp_Events/Subscriptions/Ours", "Erp_Events/Subscriptions/Theirs"];
    create_entity(&server, "Subscription", attached, "");
    create_entity(&server, "Subscription", other, "");
    let mut raw = RawClient::connect(&server).await;
    raw.send("Erp_Jobs", [build_raw_message("job", "1")]).await;
    raw.send("Erp_Events", [build_raw_message("job", "2")]).await;

    let handler = calls.failing_handler().redelivery(Redelivery::fixed(1, MIN_DELAY));
    let bus = start_consumer(
        &server.url(),
        build_endpoint(handler).attach_queue("Erp_Jobs").attach_queue(attached),
    )
    .await;
    wait_until_settled(&server, 2).await;
    calls.release();
    assert_eq!(bus.errors(WORK).replay(&Filter::all()).await.unwrap(), 2);
    calls.wait_for_count(6).await;
    wait_until_settled(&server, 0).await;
    bus.shutdown().await.unwrap();

    assert_eq!(calls.sorted_job_numbers(), [1, 1, 1, 2, 2, 2]);
    let get_counts =
        |path| server.counts(path).map(|counts| (counts.active, counts.dead_letters)).unwrap();
    assert_eq!(["Erp_Jobs", attached, other].map(get_counts), [(0, 0), (0, 0), (1, 0)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queue_that_cannot_be_received_from_fails_start_up_by_name() {
    let server = DedicatedServer::start();
    create_entity(&server, "Queue", "Sessions", "<RequiresSession>true</RequiresSession>");
    for queue in ["Absent", "Sessions", "a b?"] {
        let builder = Bus::builder().endpoint(
            build_endpoint(CallRecorder::default().succeeding_handler()).attach_queue(queue),
        );
        let error = start_bus(&server.url(), builder).await.unwrap_err();
        assert!(!error.is_outage(), "{error}");
        assert_contains_all(error, &[queue]);
    }
    assert!(server.counts("Absent").is_none());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Python"]
async fn cloud_events_of_the_python_sdk_are_read_from_an_attached_queue() {
    let (server, events) = (DedicatedServer::start(), Events::default());
    create_entity(&server, "Queue", "Events", "");
    let parse_message = |line: String| {
        let (content_type, headers, body): (String, BTreeMap<String, String>, String) =
            serde_json::from_str(&line).unwrap();
        let mut message = build_raw_message("", BASE64_STANDARD.decode(body).unwrap());
        message.properties.as_mut().unwrap().content_type = Some(content_type.into());
        let headers = headers.into_iter().map(|(name, value)| (name, value.into()));
        message.application_properties = Some(ApplicationProperties(headers.collect()));
        message
    };
    let messages = run_python_client("cloud_events.py", &[]).await.into_iter().map(parse_message);
    RawClient::connect(&server).await.send("Events", messages).await;
    let _bus = start_consumer(&server.url(), events.endpoint(WORK).attach_queue("Events")).await;
    events.wait_for_all().await;
}
