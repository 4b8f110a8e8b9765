//! Errors of the namespace, which are never attributed to a message or reported as a count of 0.

use std::time::SystemTime;

use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use surebus::{
    Severity,
    transport::{ErrorKind, Name, QueueKind, Topology, Transport, async_trait},
};

use super::{raw::update_entity, support::*};

#[derive(Debug)]
struct StaticCredential;

#[async_trait]
impl TokenCredential for StaticCredential {
    async fn get_token(
        &self,
        _: &[&str],
        _: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        Ok(AccessToken::new("static", (SystemTime::now() + Duration::from_secs(600)).into()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_queue_is_backpressure_that_names_its_cause() {
    let server = DedicatedServer::start();
    let transport = provision_endpoint(&server).await;
    server.set_full(WORK, true);
    let error = send_to_queue(&transport).await.unwrap_err();
    assert!(error.is_backpressure(), "{error:?}");
    assert_contains_all(error, &[WORK, "MaxSizeInMegabytes"]);
    let usage = transport.admin().describe_endpoint(&build_spec().name).await.unwrap();
    assert_contains_all(usage.problems.concat(), &["`work` is full"]);
    server.set_full(WORK, false);
    send_to_queue(&transport).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rejected_token_is_an_outage_and_a_missing_right_is_a_denied_access() {
    let server = DedicatedServer::start();
    provision_endpoint(&server).await;
    let ports = server.ports();
    let url = format!(
        "sb://127.0.0.1:{}?use_development_emulator=true&management_endpoint=http://127.0.0.1:{}",
        ports.amqp, ports.http
    );
    let transport = ServiceBus::with_credential(&url, Arc::new(StaticCredential)).unwrap();
    transport.connect().await.unwrap();
    let expires_at = SystemTime::now() + Duration::from_secs(600);

    server.allow_bearer("static", Rights::SEND, SystemTime::UNIX_EPOCH);
    let error = send_to_queue(&transport).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_contains_all(error, &["ExpiredToken"]);
    server.allow_bearer("static", Rights::LISTEN, expires_at);
    assert!(send_to_queue(&transport).await.unwrap_err().is_access_denied());
    server.allow_bearer("static", Rights::SEND, expires_at);
    send_to_queue(&transport).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_count_that_the_service_omits_is_unknown_and_prevents_a_removal() {
    let (server, spec) = (DedicatedServer::start(), build_spec());
    let transport = provision_endpoint(&server).await;
    server.omit_counts(true);
    let errors = [
        transport.admin().describe_endpoint(&spec.name).await.unwrap_err(),
        transport.admin().count_messages(&spec.name, QueueKind::Error).await.unwrap_err(),
        transport.admin().count_delayed(&spec.name).await.unwrap_err(),
        transport.admin().remove_if_empty(&spec).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unknown);
        assert_contains_all(error, &["MessageCount"]);
    }
    send_to_queue(&transport).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transfer_dead_letter_is_counted_diagnosed_and_replayed() {
    let (server, spec) = (DedicatedServer::start(), build_spec());
    let transport = provision_endpoint(&server).await;
    let bus = start_bus(&server.url(), Bus::builder()).await.unwrap();
    bus.send(WORK, &Job(1)).await.unwrap();
    server.move_to_transfer_dead_letters(WORK);

    let listener = connect_transport(&server.connection_string(Rights::LISTEN)).await;
    for transport in [&transport, &listener] {
        assert_eq!(
            transport.admin().count_messages(&spec.name, QueueKind::Error).await.unwrap(),
            1
        );
    }
    assert!(!transport.admin().remove_if_empty(&spec).await.unwrap());
    let findings = bus.operator().diagnose(&Topology::from_endpoints(vec![spec])).await.unwrap();
    let problem = findings.iter().find(|finding| finding.severity == Severity::Problem).unwrap();
    assert_contains_all(&problem.text, &["transfer dead-letter queue", WORK]);

    assert_eq!(bus.errors(WORK).replay(&Filter::all()).await.unwrap(), 1);
    let counts = server.counts(WORK).unwrap();
    assert_eq!((counts.active, counts.transfer_dead_letters), (1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_disabled_queue_or_topic_is_a_problem_of_its_endpoint() {
    let server = DedicatedServer::start();
    let transport = provision_endpoint(&server).await;
    let get_problems = async || {
        transport.admin().describe_endpoint(&Name::new(WORK).unwrap()).await.unwrap().problems
    };
    assert_eq!(get_problems().await, [""; 0]);
    update_entity(&server, "Queue", WORK, "<Status>ReceiveDisabled</Status>");
    update_entity(&server, "Topic", TOPIC, "<Status>Disabled</Status>");
    assert_contains_all(get_problems().await.join("\n"), &["`work`", "ReceiveDisabled", "`job`"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_timeout_under_the_minimum_of_the_service_connects() {
    let server = DedicatedServer::start();
    let bus = start_producer(&format!("{};IdleTimeout=2s", server.url())).await;
    bus.send(WORK, &Job(1)).await.unwrap();
    assert_eq!(server.counts(WORK).unwrap().active, 1);
}
