//! Restores the subscriptions that an operator deletes while the bus runs.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};

use super::client::Broker;
use crate::{
    error::{ErrorKind, TransportError},
    observe::EndpointReporter,
    runtime::call_broker,
    transport::{EndpointSpec, Provisioning, Route},
};

/// Two checks fit in the 10 seconds for which a publisher holds a deleted topic.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// Restores the subscriptions of an endpoint that this bus consumes, until this is cancelled.
pub(crate) async fn run_endpoint_restore_loop(
    broker: Arc<Broker>,
    spec: EndpointSpec,
    reporter: Arc<EndpointReporter>,
) {
    let mut deletions = broker.admin().watch_subscription_deletions();
    // A deletion may have occurred since provisioning.
    deletions.iter_mut().for_each(watch::Receiver::mark_changed);
    let (mut problem_guard, mut has_failed) = (reporter.create_problem_guard(), false);
    loop {
        wait_for_check(&mut deletions, has_failed).await;
        // Provisioning is still to come, and restores everything.
        if !broker.is_provisioned() {
            continue;
        }
        let restoration = broker.admin().restore_subscriptions(&spec, broker.provisioning);
        let error = call_broker(restoration).await.err();
        let is_repeated = std::mem::replace(&mut has_failed, error.is_some());
        // A single outage delays a restoration by less than the publishers' hold.
        let Some(error) = error.filter(|error| is_repeated || !error.is_outage()) else {
            problem_guard.clear();
            continue;
        };
        let problem = format!("cannot check or restore its subscriptions: {error}");
        if problem_guard.problem() != Some(&problem) {
            tracing::warn!(endpoint = %spec.name, error = ?problem, "publishes may not reach the endpoint");
        }
        problem_guard.report_with_low_priority(problem);
    }
}

/// A peer may not be running, so its publisher restores it when a publish finds it deleted.
pub(crate) async fn run_peer_restore_loop(broker: Arc<Broker>, peer: EndpointSpec) {
    let mut lost_topics = broker.publish_holds.watch_lost_topics();
    loop {
        if list_held_routes(&broker, &peer).next().is_some() {
            restore_while_holding(&broker, &peer).await;
        }
        if lost_topics.changed().await.is_err() {
            return;
        }
    }
}

fn list_held_routes(broker: &Broker, peer: &EndpointSpec) -> impl Iterator<Item = Route> {
    let routes = peer.topics.iter().cloned().map(Route::Topic);
    routes.filter(|route| broker.publish_holds.is_held_for_restore(route))
}

/// Retries until `peer` is restored, and keeps its held topics held until then.
async fn restore_while_holding(broker: &Broker, peer: &EndpointSpec) {
    let cause = Mutex::new("the broker has not answered yet".to_owned());
    let restore = async {
        while let Err(error) = restore_peer(broker, peer).await {
            *cause.lock() = error.to_string();
            sleep(CHECK_INTERVAL).await;
        }
    };
    // A call to the broker can take longer than a hold lasts.
    let extend_holds = async {
        loop {
            sleep(CHECK_INTERVAL).await;
            let problem = TransportError::unavailable(format!(
                "cannot restore the subscription of peer `{}`: {}",
                peer.name,
                cause.lock()
            ));
            for route in list_held_routes(broker, peer) {
                broker.publish_holds.extend_hold(&route, problem.clone());
                broker.destination_problems.record_failure(&route, &problem);
            }
        }
    };
    tokio::select! {
        () = restore => {}
        () = extend_holds => {}
    }
}

async fn restore_peer(broker: &Broker, peer: &EndpointSpec) -> Result<(), TransportError> {
    broker.restore_endpoint(peer).await?;
    if broker.provisioning == Provisioning::Create {
        return Ok(());
    }
    // This detects more deletions than verification does, but a publisher may lack the rights for it.
    match call_broker(broker.admin().restore_subscriptions(peer, Provisioning::Verify)).await {
        Err(error) if error.kind() == ErrorKind::Missing => Err(error),
        _ => Ok(()),
    }
}

async fn wait_for_check(deletions: &mut Option<watch::Receiver<()>>, is_retry: bool) {
    if !is_retry
        && let Some(deletions) = deletions
        && deletions.changed().await.is_ok()
    {
        return;
    }
    sleep(CHECK_INTERVAL).await;
}
