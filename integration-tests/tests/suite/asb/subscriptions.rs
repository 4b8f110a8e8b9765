//! Topics, subscriptions and rules that are deleted while the bus runs.

use std::time::Instant;

use futures_util::future::join_all;
use surebus::transport::{
    EndpointSpec, ErrorKind, Name, Provisioning, SendOutcome, Topology, Transport,
};

use super::{
    raw::{create_entity, delete_default_rule, get_field, update_entity},
    support::*,
};

const DELETIONS: [fn(&DedicatedServer); 3] = [
    |server| assert!(server.delete(TOPIC)),
    |server| assert!(server.delete(SUBSCRIPTION)),
    |server| delete_default_rule(server, SUBSCRIPTION),
];

fn clear_forwarding(server: &DedicatedServer) {
    update_entity(server, "Subscription", SUBSCRIPTION, "<MaxDeliveryCount>7</MaxDeliveryCount>");
}

fn is_subscribed(server: &DedicatedServer) -> bool {
    get_field(server, SUBSCRIPTION, "ForwardTo").is_some()
        && get_field(server, &format!("{SUBSCRIPTION}/rules"), "SqlExpression").is_some()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_topic_subscription_rule_or_forwarding_is_restored() {
    let run_case = async |inject_fault: fn(&DedicatedServer)| {
        let server = DedicatedServer::start();
        let (transport, spec) = (provision_endpoint(&server).await, build_spec());
        transport.admin().restore_subscriptions(&spec, Provisioning::Create).await.unwrap();
        inject_fault(&server);
        wait_for_value("the subscription to be restored", true, async || {
            transport.admin().restore_subscriptions(&spec, Provisioning::Create).await.unwrap();
            is_subscribed(&server)
        })
        .await;
        publish_to_topic(&transport).await.unwrap();
        assert_eq!(server.counts(WORK).unwrap().active, 1);
        get_field(&server, SUBSCRIPTION, "MaxDeliveryCount").unwrap()
    };
    let (_, max_delivery_count) =
        tokio::join!(join_all(DELETIONS.map(&run_case)), run_case(clear_forwarding));
    assert_eq!(max_delivery_count, "7");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deletion_is_reported_as_missing_with_only_the_listen_right() {
    let run_case = async |inject_fault: fn(&DedicatedServer)| {
        let (server, spec) = (DedicatedServer::start(), build_spec());
        provision_endpoint(&server).await;
        let transport = connect_transport(&server.connection_string(Rights::LISTEN)).await;
        let verify =
            async || transport.admin().restore_subscriptions(&spec, Provisioning::Verify).await;
        verify().await.unwrap();
        inject_fault(&server);
        let call_count = server.activity().management_calls;
        wait_for_value("the deletion to be reported", true, async || verify().await.is_err()).await;
        let error = verify().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Missing, "{error}");
        assert_contains_all(error, &["job/Subscriptions/work"]);
        assert_eq!(server.activity().management_calls, call_count);

        provision_endpoint(&server).await;
        wait_for_value("the error to clear", true, async || verify().await.is_ok()).await;
    };
    join_all(DELETIONS.map(&run_case)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_attached_topic_is_reported_and_is_not_created() {
    let (server, mut spec) = (DedicatedServer::start(), build_spec());
    create_entity(&server, "Topic", "Erp", "");
    spec.attached.insert("Erp".into());
    let transport = connect_transport(&server.url()).await;
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
        .await
        .unwrap();
    server.delete("Erp");
    server.delete(SUBSCRIPTION);

    let error =
        transport.admin().restore_subscriptions(&spec, Provisioning::Create).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Missing);
    assert_contains_all(error, &["Erp"]);
    assert!(server.counts("Erp").is_none() && is_subscribed(&server));
}

#[tokio::test(flavor = "multi_thread")]
async fn checks_make_at_most_two_management_calls_per_second_for_any_subscription_count() {
    let server = DedicatedServer::start();
    let topics = (0..30).map(|index| Name::new(&format!("topic{index}")).unwrap()).collect();
    let spec = EndpointSpec::new(Name::new(WORK).unwrap(), topics, true);
    let transport = connect_transport(&server.url()).await;
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
        .await
        .unwrap();

    let (started_at, initial_count) = (Instant::now(), server.activity().management_calls);
    let get_call_count = || server.activity().management_calls - initial_count;
    wait_for_value("several checks", true, async || {
        transport.admin().restore_subscriptions(&spec, Provisioning::Create).await.unwrap();
        get_call_count() >= 5
    })
    .await;
    assert!(get_call_count() <= 2 * (started_at.elapsed().as_secs() + 1), "{}", get_call_count());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_to_a_topic_with_no_subscription_is_confirmed_as_no_subscriber() {
    let server = DedicatedServer::start();
    let transport = provision_endpoint(&server).await;
    let publish = async || publish_to_topic(&transport).await.unwrap();
    assert_eq!(publish().await, SendOutcome::Stored);
    server.delete(SUBSCRIPTION);
    wait_for_value("the confirmation", SendOutcome::NoSubscriber, &publish).await;
    provision_endpoint(&server).await;
    wait_for_value("the confirmation", SendOutcome::Stored, &publish).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_filters_before_publishing_reports_no_subscriber_without_manage() {
    let server = DedicatedServer::start();
    let setting = "<FilteringMessagesBeforePublishing>true</FilteringMessagesBeforePublishing>";
    create_entity(&server, "Topic", TOPIC, setting);
    provision_endpoint(&server).await;
    let transport = connect_transport(&server.connection_string(Rights::SEND)).await;
    assert_eq!(publish_to_topic(&transport).await.unwrap(), SendOutcome::Stored);
    server.delete(SUBSCRIPTION);
    assert_eq!(publish_to_topic(&transport).await.unwrap(), SendOutcome::NoSubscriber);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_to_a_deleted_topic_fails_as_missing_even_if_the_topic_was_recreated() {
    for is_recreated in [false, true] {
        let server = DedicatedServer::start();
        let transport = provision_endpoint(&server).await;
        publish_to_topic(&transport).await.unwrap();
        server.delete(TOPIC);
        if is_recreated {
            create_entity(&server, "Topic", TOPIC, "");
        }
        // A publish that races with the detach of its link is an outage.
        wait_for_value("a publish to fail as missing", ErrorKind::Missing, async || {
            publish_to_topic(&transport).await.unwrap_err().kind()
        })
        .await;
        provision_endpoint(&server).await;
        publish_to_topic(&transport).await.unwrap();
        assert_eq!(server.counts(WORK).unwrap().active, 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publisher_holds_its_publish_until_the_last_subscription_is_restored() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    provision_endpoint(&server).await;
    let builder = Bus::builder().endpoint(build_endpoint(calls.succeeding_handler())).verify_only();
    let subscriber = start_bus(&server.url(), builder).await.unwrap();
    let get_problem = || subscriber.health().endpoints[0].problem.clone();
    let builder = Bus::builder().peer(Peer::new(WORK).subscribes::<Job>());
    let publisher = start_bus(&server.url(), builder).await.unwrap();

    server.delete(SUBSCRIPTION);
    wait_until("the subscriber to report the deletion", || get_problem().is_some()).await;
    assert_contains_all(get_problem().unwrap(), &["job/Subscriptions/work", "does not exist"]);

    // The publisher restores the subscription of its peer.
    wait_for_value("the publish", true, async || publisher.publish(&Job(1)).await.is_ok()).await;
    calls.wait_for_count(1).await;
    assert_eq!(publisher.counters().unrouted, 0);
    wait_until("the problem to clear", || get_problem().is_none()).await;
}
