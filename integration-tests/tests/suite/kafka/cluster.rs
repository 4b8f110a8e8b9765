//! Three brokers, of which one lags and then is down, under the topic policy of a managed service.
//!
//! The checks share one test, because the cluster is expensive to start.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use surebus::{
    prelude::*,
    transport::{
        BrokerIdentity, EndpointSpec, Envelope, ErrorKind, Name, Outgoing, Provisioning, QueueKind,
        Route, Topology, Transport,
    },
};
use surebus_integration_tests::{assert_contains_all, wait_for_value};

use super::{
    fixture::{KafkaFixture, REQUEST_TIMEOUT, connect_transport, start_bus},
    raw::RawClient,
};
use crate::servers::kafka::Cluster;

/// Its first partition is on broker 1 alone, and its second on broker 3 alone.
const UNREPLICATED_TOPIC: &str = "Unreplicated";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_cluster_with_a_broker_down_and_a_topic_policy_is_provisioned_and_diagnosed() {
    let cluster = Cluster::start().await;
    // Three JVMs share the machine with other tests.
    let new_fixture =
        |query| KafkaFixture::with_url(&cluster.url(), &format!("connection_timeout=25s&{query}"));
    let fixture = new_fixture("partitions=1&replication_factor=2");
    let raw = &fixture.raw;
    wait_for_brokers(raw, &[1, 2, 3]).await;
    let topic = NewTopic::new(UNREPLICATED_TOPIC, 2, TopicReplication::Variable(&[&[1], &[3]]));
    raw.admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    raw.wait_for_all_brokers(UNREPLICATED_TOPIC, |_| true).await;

    let mut spec = fixture.spec();
    spec.attached = [UNREPLICATED_TOPIC.into()].into();
    let transport = connect_transport(&fixture.url).await;
    transport
        .admin()
        .provision(&Topology::from_endpoints(vec![spec.clone()]), Provisioning::Create)
        .await
        .unwrap();
    let cluster_id = raw.admin.inner().fetch_cluster_id(REQUEST_TIMEOUT).unwrap();
    assert_eq!(
        transport.admin().identify_broker().await.unwrap(),
        Some(BrokerIdentity::Id(cluster_id))
    );
    let warnings = transport.admin().describe_endpoint(&spec.name).await.unwrap().warnings;
    assert_contains_all(warnings.concat(), &[&fixture.topic("_error"), "replication factor 2"]);

    cluster.delay_third_broker(Duration::from_millis(400));
    assert_changes_reach_third_broker(&transport, raw).await;
    assert_new_topic_is_never_missing(&fixture).await;
    assert_publish_ignores_earlier_absence(&fixture).await;
    cluster.delay_third_broker(Duration::ZERO);

    cluster.kill_third_broker().await;
    wait_for_brokers(raw, &[1, 2]).await;
    assert_leaderless_partition_is_reported(&transport, &spec).await;
    assert_new_topics_have_three_replicas(new_fixture("partitions=2")).await;
    assert_only_required_settings_fail_provisioning(new_fixture("partitions=1")).await;
}

/// Waits until exactly `expected_ids` are up, and one of them coordinates the groups.
async fn wait_for_brokers(raw: &RawClient, expected_ids: &[i32]) {
    wait_for_value(
        "the live brokers",
        Some(BTreeSet::from_iter(expected_ids.iter().copied())),
        async || {
            let metadata = raw.admin.inner().fetch_metadata(None, REQUEST_TIMEOUT).ok()?;
            Some(metadata.brokers().iter().map(|broker| broker.id()).collect())
        },
    )
    .await;
    raw.wait_for_coordinator().await;
}

async fn assert_changes_reach_third_broker(transport: &impl Transport, raw: &RawClient) {
    // Several, because broker 3 is the leader of some.
    for name in ["event-1", "event-2", "event-3"] {
        let topology = Topology::from_topics([Name::new(name).unwrap()]);
        transport.admin().provision(&topology, Provisioning::Create).await.unwrap();
        assert!(raw.fetch_broker_overrides(name, Some(3)).await.is_some(), "{name}");
        transport.admin().remove_topology(&topology).await.unwrap();
        assert_eq!(raw.fetch_broker_overrides(name, Some(3)).await, None, "{name}");
    }
}

/// Returns once brokers 1 and 2 know the new topic.
async fn create_topic_ahead_of_third_broker(raw: &RawClient, name: &str) {
    let topic = NewTopic::new(name, 1, TopicReplication::Variable(&[&[1]]));
    let options = AdminOptions::new().broker_id(Some(1));
    raw.admin.create_topics([&topic], &options).await.unwrap().remove(0).unwrap();
    for broker_id in [1, 2] {
        let is_created = async || raw.fetch_broker_overrides(name, Some(broker_id)).await.is_some();
        wait_for_value("the topic on a broker that does not lag", true, is_created).await;
    }
}

/// Another client creates a topic, and broker 3 does not know it when the checks begin.
async fn assert_new_topic_is_never_missing(fixture: &KafkaFixture) {
    const TOPIC: &str = "External";
    let mut spec = fixture.spec();
    spec.attached = [TOPIC.into()].into();
    let topology = Topology::from_endpoints(vec![spec]);
    // Several, because each sends its requests for metadata to an arbitrary broker.
    let transports = join_all((0..8).map(|_| connect_transport(&fixture.url))).await;
    create_topic_ahead_of_third_broker(&fixture.raw, TOPIC).await;
    for result in
        join_all(transports.iter().map(|transport| transport.admin().verify_topology(&topology)))
            .await
    {
        result.unwrap();
    }
}

/// Publishes find a topic missing, another client creates it, and broker 3 does not know it when the
/// next publishes begin.
async fn assert_publish_ignores_earlier_absence(fixture: &KafkaFixture) {
    const TOPIC: &str = "late-event";
    let route = Route::Topic(Name::new(TOPIC).unwrap());
    let message = Outgoing::new(route, Arc::new(Envelope::default()));
    // Several, because each sends its requests for metadata to an arbitrary broker.
    let transports = join_all((0..8).map(|_| connect_transport(&fixture.url))).await;
    let count_missing = async || {
        let results = join_all(transports.iter().map(|transport| transport.send(&message))).await;
        let errors = results.into_iter().filter_map(Result::err);
        errors.filter(|error| error.kind() == ErrorKind::Missing).count()
    };
    wait_for_value("the publishes that find no topic", transports.len(), &count_missing).await;
    create_topic_ahead_of_third_broker(&fixture.raw, TOPIC).await;
    assert_eq!(count_missing().await, 0);
}

async fn assert_leaderless_partition_is_reported(transport: &impl Transport, spec: &EndpointSpec) {
    let cause = format!("partition 1 of topic `{UNREPLICATED_TOPIC}` has no leader");
    // The two live brokers learn of the loss at different times, and a request can go to either.
    wait_for_value("the error of a count", Some((ErrorKind::Unknown, true)), async || {
        let error = transport.admin().count_messages(&spec.name, QueueKind::Input).await.err()?;
        Some((error.kind(), error.to_string().contains(&cause)))
    })
    .await;
    wait_for_value("the error of a restoration", true, async || {
        let result = transport.admin().restore_subscriptions(spec, Provisioning::Create).await;
        result.is_err_and(|error| error.to_string().contains(&cause))
    })
    .await;
}

async fn assert_new_topics_have_three_replicas(fixture: KafkaFixture) {
    let (client, transport) = (fixture.start_client().await, connect_transport(&fixture.url).await);
    for topic in ["", "_delay_1s", "_error"].map(|suffix| fixture.topic(suffix)) {
        fixture.raw.wait_for_all_brokers(&topic, |_| true).await;
        let metadata =
            fixture.raw.admin.inner().fetch_metadata(Some(&topic), REQUEST_TIMEOUT).unwrap();
        assert_eq!(metadata.topics()[0].partitions()[0].replicas().len(), 3, "{topic}");
        assert_eq!(
            fixture.raw.fetch_overrides(&topic).await["min.insync.replicas"],
            "2",
            "{topic}"
        );
    }
    fixture.send_jobs(&client, 0..1).await;
    let usage = transport.admin().describe_endpoint(&fixture.spec().name).await.unwrap();
    assert_eq!((usage.problems, usage.warnings), (Vec::new(), Vec::new()));

    fixture.raw.alter_settings(&fixture.name, &[("min.insync.replicas", "1")]).await;
    fixture.raw.alter_settings(&fixture.topic("_error"), &[("min.insync.replicas", "3")]).await;
    let usage = transport.admin().describe_endpoint(&fixture.spec().name).await.unwrap();
    assert_contains_all(usage.warnings.concat(), &[&fixture.name, "min.insync.replicas=1"]);
    assert_contains_all(
        usage.problems.concat(),
        &[&fixture.topic("_error"), "min.insync.replicas=3"],
    );
}

async fn assert_only_required_settings_fail_provisioning(mut fixture: KafkaFixture) {
    fixture.name = "managed".into();
    let oversized_url = format!("{}&max_message_size=3000000", fixture.url);
    let error =
        start_bus(Bus::builder().endpoint(fixture.endpoint()), &oversized_url).await.unwrap_err();
    assert!(!error.is_outage());
    assert_contains_all(error, &["max.message.bytes=12262144", "`max_message_size`"]);

    drop(fixture.start_client().await);
    fixture.raw.wait_for_all_brokers(&fixture.topic("_fault"), |_| true).await;
    let settings = fixture.raw.fetch_overrides(&fixture.topic("_fault")).await;
    let expected_names =
        ["cleanup.policy", "max.message.bytes", "retention.bytes", "retention.ms", "segment.ms"];
    assert!(settings.keys().eq(expected_names), "{settings:?}");
    connect_transport(&fixture.url)
        .await
        .admin()
        .verify_topology(&fixture.topology())
        .await
        .unwrap();
}
