//! Removal of an endpoint while messages are sent to it.

use std::pin::pin;

use surebus::{
    Severity,
    transport::{ErrorKind, Topology, Transport},
};

use super::{
    raw::{get_field, update_entity},
    support::*,
};

fn get_status(server: &DedicatedServer) -> String {
    get_field(server, WORK, "Status").unwrap()
}

/// Polls `removal` only until it has disabled sends to the queue.
async fn poll_until_fenced(
    server: &DedicatedServer,
    removal: impl Future<Output: std::fmt::Debug>,
) {
    tokio::select! {
        biased;
        () = wait_until("the fence", || get_status(server) == "SendDisabled") => {}
        result = removal => panic!("the removal returned {result:?} before its fence was seen"),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_send_during_a_removal_is_rejected_and_a_publish_is_kept() {
    let (server, spec) = (DedicatedServer::start(), build_spec());
    let (operator, sender) = (provision_endpoint(&server).await, provision_endpoint(&server).await);
    let settings = "<LockDuration>PT7S</LockDuration><UserMetadata>a &amp; b</UserMetadata>";
    update_entity(&server, "Queue", WORK, settings);

    let mut removal = pin!(operator.admin().remove_if_empty(&spec));
    poll_until_fenced(&server, &mut removal).await;
    assert_eq!(send_to_queue(&sender).await.unwrap_err().kind(), ErrorKind::Unavailable);
    publish_to_topic(&sender).await.unwrap();
    assert!(!removal.await.unwrap());

    send_to_queue(&sender).await.unwrap();
    assert_eq!(server.counts(WORK).unwrap().active, 2);
    assert_eq!(server.counts(SUBSCRIPTION).unwrap(), Default::default());
    let fields =
        ["LockDuration", "UserMetadata"].map(|name| get_field(&server, WORK, name).unwrap());
    assert_eq!(fields, ["PT7S", "a &amp; b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removal_that_finds_a_message_restores_the_status_that_an_operator_set() {
    for status in ["Active", "ReceiveDisabled", "SendDisabled"] {
        let server = DedicatedServer::start();
        let transport = provision_endpoint(&server).await;
        send_to_queue(&transport).await.unwrap();
        update_entity(&server, "Queue", WORK, &format!("<Status>{status}</Status>"));
        assert!(!transport.admin().remove_if_empty(&build_spec()).await.unwrap());
        provision_endpoint(&server).await;
        assert_eq!((&*get_status(&server), server.counts(WORK).unwrap().active), (status, 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fence_of_a_killed_removal_is_diagnosed_and_lifted_by_provisioning_or_a_rerun() {
    let run_case = async |is_rerun: bool| {
        let (server, spec) = (DedicatedServer::start(), build_spec());
        let transport = provision_endpoint(&server).await;
        poll_until_fenced(&server, transport.admin().remove_if_empty(&spec)).await;

        let bus = start_bus(&server.url(), Bus::builder()).await.unwrap();
        let (operator, topology) = (bus.operator(), Topology::from_endpoints(vec![spec]));
        let findings = operator.diagnose(&topology).await.unwrap();
        assert_eq!(findings[0].severity, Severity::Problem);
        assert_contains_all(&findings[0].text, &["work", "removal", "provision"]);
        assert_contains_all(operator.status(WORK).await.unwrap().problems.concat(), &["removal"]);
        if is_rerun {
            operator.remove(WORK).await.unwrap();
            assert_eq!(server.entities(), [TOPIC]);
        } else {
            operator.provision(&topology).await.unwrap();
            bus.send(WORK, &Job(1)).await.unwrap();
            bus.publish(&Job(2)).await.unwrap();
            assert_eq!(server.counts(WORK).unwrap().active, 2);
            operator.check(&topology).await.unwrap();
        }
    };
    tokio::join!(run_case(false), run_case(true));
}

#[tokio::test(flavor = "multi_thread")]
async fn provisioning_does_not_lift_the_fence_of_a_running_removal() {
    let (server, spec) = (DedicatedServer::start(), build_spec());
    let operator = provision_endpoint(&server).await;
    let mut removal = pin!(operator.admin().remove_if_empty(&spec));
    poll_until_fenced(&server, &mut removal).await;

    let provision_and_send = async { send_to_queue(&provision_endpoint(&server).await).await };
    let (removed, sent) = tokio::join!(removal, provision_and_send);
    assert!(removed.unwrap() && sent.is_ok());
    assert_eq!(server.counts(WORK).unwrap().active, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fence_stays_after_a_deletion_whose_outcome_is_unknown() {
    let server = DedicatedServer::start();
    let transport = provision_endpoint(&server).await;
    server.fail_deletions(true);
    let error = transport.admin().remove_if_empty(&build_spec()).await.unwrap_err();
    assert_eq!((error.kind(), &*get_status(&server)), (ErrorKind::Unknown, "SendDisabled"));
    assert_contains_all(error, &["partly deleted"]);
}
