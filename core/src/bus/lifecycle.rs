//! Starts the background tasks of a bus, and stops them in order when it shuts down.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::components::Components;
use crate::{
    broker::{run_endpoint_restore_loop, run_peer_restore_loop},
    consume::ActiveReceiver,
    observe::{HealthRegistry, Phase},
    outbox::run_relay,
    runtime::TaskGroup,
    transport::EndpointSpec,
};

/// The time for settling after the handlers are cancelled.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// The time for closing the reply receiver, and for releasing claim check blobs.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The tasks of a bus, in the order in which they stop. A draining handler still sends and makes
/// requests, so the relay and the services outlive the consumers.
struct BusTasks {
    consumers: TaskGroup,
    relay: TaskGroup,
    finish_relay: CancellationToken,
    /// Tasks that run until they are aborted. A new periodic task belongs here.
    services: TaskGroup,
    stop_replies: CancellationToken,
}

pub(super) fn start_tasks(
    components: &Arc<Components>,
    receivers: Vec<ActiveReceiver>,
    drain_timeout: Duration,
) {
    let Components { producer, outbox, health, supervisor, reply_listener, .. } = &**components;
    let mut tasks = BusTasks {
        consumers: supervisor.create_group(),
        relay: supervisor.create_group(),
        finish_relay: CancellationToken::new(),
        services: start_services(components),
        stop_replies: CancellationToken::new(),
    };
    let (broker, telemetry) = (Arc::clone(&producer.broker), Arc::clone(&producer.telemetry));
    supervisor.spawn_tracked(Arc::clone(reply_listener).run(
        broker,
        telemetry,
        tasks.stop_replies.clone(),
    ));
    if let Some(outbox) = outbox.clone() {
        let (producer, finish) = (Arc::clone(producer), tasks.finish_relay.clone());
        tasks.relay.spawn(run_relay(outbox, producer, health.clone(), supervisor.clone(), finish));
    }
    let mut receivers = receivers.into_iter();
    for consumer in &components.consumers {
        tasks.consumers.spawn(Arc::clone(consumer).run(receivers.next()));
    }

    let (components, stopped_guard) = (Arc::clone(components), StoppedGuard(health.clone()));
    supervisor.spawn(async move {
        // A panic is recorded before the guard lets `Bus::shutdown` return.
        let _stopped_guard = stopped_guard;
        components
            .supervisor
            .catch_panic(stop_on_shutdown(&components, tasks, drain_timeout))
            .await;
    });
}

fn start_services(components: &Components) -> TaskGroup {
    let Components { producer, topology, .. } = components;
    let (broker, mut services) = (&producer.broker, components.supervisor.create_group());
    services.spawn(components.connection.clone().run(topology.clone()));
    services.spawn(producer.claim_check.clone().run_sweep_loop());
    for inbox in components.inboxes.iter().map(Arc::clone) {
        services.spawn(async move { inbox.run_purge_loop().await });
    }

    let has_subscriptions = |spec: &EndpointSpec| {
        !(spec.topics.is_empty() && spec.attached.is_empty() && spec.bindings.is_empty())
    };
    for topic in topology.endpoints.iter().flat_map(|spec| &spec.topics) {
        broker.publish_holds.declare_subscriber(topic);
    }
    for consumer in
        components.consumers.iter().filter(|consumer| has_subscriptions(&consumer.config.spec))
    {
        let (spec, reporter) = (consumer.config.spec.clone(), Arc::clone(&consumer.reporter));
        services.spawn(run_endpoint_restore_loop(Arc::clone(broker), spec, reporter));
    }
    for peer in topology.endpoints.iter().filter(|spec| !spec.consumed && has_subscriptions(spec)) {
        services.spawn(run_peer_restore_loop(Arc::clone(broker), peer.clone()));
    }
    services
}

async fn stop_on_shutdown(components: &Components, mut tasks: BusTasks, drain_timeout: Duration) {
    let (supervisor, stop_replies) = (&components.supervisor, tasks.stop_replies.drop_guard());
    supervisor.shutdown().draining.cancelled().await;
    components.health.set_phase(Phase::Draining);
    if timeout(drain_timeout, tasks.consumers.wait_for_all()).await.is_ok() {
        components.has_drained_in_time.store(true, Ordering::Relaxed);
    } else {
        tracing::warn!("the drain deadline has passed; unfinished messages go back to the broker");
        supervisor.shutdown().aborting.cancel();
        let _ = timeout(SETTLE_TIMEOUT, tasks.consumers.wait_for_all()).await;
    }
    tasks.finish_relay.cancel();
    tasks.relay.wait_for_all().await;
    // Each delivery that is still unsettled is released as its task is dropped.
    drop((tasks.consumers, stop_replies));
    let cleanup =
        async { tokio::join!(tasks.services.abort_all(), supervisor.wait_for_tracked_tasks()) };
    let _ = timeout(CLEANUP_TIMEOUT, cleanup).await;
    components.connection.close().await;
}

/// Reports the bus as stopped when dropped, so that a runtime that is torn down leaves no handle that
/// waits for ever or reports itself live.
struct StoppedGuard(HealthRegistry);

impl Drop for StoppedGuard {
    fn drop(&mut self) {
        self.0.set_phase(Phase::Stopped);
    }
}
