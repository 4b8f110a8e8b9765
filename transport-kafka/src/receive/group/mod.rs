//! An endpoint's consumer group member, which runs on a dedicated thread.
//!
//! The thread polls independently of the handlers, so a slow handler cannot cause a rebalance. It
//! reads no record: records go from each partition's queue to the receiver.
//!
//! The group assigns only the partitions of the endpoint's input topic. The owner of partition `p`
//! of `n` also reads partitions `p`, `p + n`, … of every other topic. If the group subscribed to
//! all of them, the cooperative assignor would balance only the total count, and could assign all
//! of a busy topic to one instance and all of an idle topic to another.

mod commit;
mod maintenance;
pub(crate) mod member;
mod rebalance;

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rdkafka::consumer::Consumer;
use surebus_core::transport::{EndpointSpec, TransportError};
use tokio::{runtime::Handle, sync::mpsc};

use commit::COMMIT_INTERVAL;
use member::{Assignment, GroupMember};

use crate::{
    client::{
        checkpoints::Checkpoints,
        consumer::create_consumer,
        positions::fetch_commits,
        propagation::{confirm_partition_count, require_topic},
        reader::Reader,
    },
    config::Purpose,
    connection::{Clients, retry_blocking},
    names::{Role, Source, list_declared_sources},
    settle::{ConsumerState, MemberEvent},
};

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);

impl GroupMember {
    /// Checks that `endpoint` can be consumed, and starts the member's thread. Blocks.
    pub(crate) fn start(
        clients: Arc<Clients>,
        endpoint: &EndpointSpec,
        consumer_state: Arc<ConsumerState>,
        assignments: mpsc::UnboundedSender<Assignment>,
        runtime: Handle,
    ) -> Result<(), TransportError> {
        let name = &endpoint.name;
        let mut client = create_consumer(&clients, Purpose::Consume(name))?;
        let sources = resolve_sources(&clients, endpoint)?;
        let first_partition =
            sources.iter().take(1).flat_map(|(input, _)| input.partitions(1)).collect::<Vec<_>>();
        retry_blocking(|| fetch_commits(&client, name, first_partition.iter()))?;
        let callback_state = Arc::clone(&consumer_state);
        client.set_nonempty_callback(move || callback_state.wake_member());
        let threads = clients.threads.clone();
        let member = Self {
            clients,
            endpoint: name.clone(),
            consumer_state,
            assignments,
            runtime,
            client: Arc::new(client),
            sources,
            owned: Vec::new(),
            committed_at: Instant::now(),
            failing_since: None,
        };
        threads.spawn("group", move || member.run())
    }

    fn run(mut self) {
        self.consumer_state.register_member(Arc::clone(&self.client));
        if let Err(error) = self.run_poll_loop() {
            self.consumer_state.fail(error);
        }
        self.leave_group();
        self.consumer_state.unregister_member();
        self.consumer_state.send_event(MemberEvent::Left);
        // Dropping the last reference blocks until the client is destroyed, so this thread must do
        // it.
        while Arc::strong_count(&self.client) > 1 {
            thread::sleep(COMMIT_INTERVAL);
        }
    }

    fn run_poll_loop(&mut self) -> Result<(), TransportError> {
        self.client
            .subscribe(&[self.endpoint.as_str()])
            .map_err(|error| self.build_consume_error(&error))?;
        let mut maintained_at = Instant::now();
        while self.consumer_state.stop_reason().is_none() {
            self.poll_events()?;
            self.apply_pending_rebalance()?;
            self.commit_progress()?;
            if maintained_at.elapsed() >= MAINTENANCE_INTERVAL {
                self.run_maintenance()?;
                maintained_at = Instant::now();
            }
            thread::park_timeout(COMMIT_INTERVAL);
        }
        Ok(())
    }
}

/// Returns each topic that `endpoint` reads, with its partition count. As on other brokers, a
/// subscription remains after its handler is removed. An attachment does not.
fn resolve_sources(
    clients: &Clients,
    endpoint: &EndpointSpec,
) -> Result<Vec<(Source, i32)>, TransportError> {
    let name = &endpoint.name;
    let own_sources =
        [Source::input(name), Source::quarantine(name)].into_iter().chain(Source::delays(name));
    let mut sources = Vec::new();
    for source in own_sources.chain(list_declared_sources(endpoint)) {
        let partition_count = require_topic(clients, &source.topic)?;
        sources.push((source, partition_count));
    }
    for source in Checkpoints::read(clients, &Reader::open(clients, name)?, name)?.sources() {
        if source.role == Role::Subscribed
            && sources.iter().all(|(existing, _)| existing.topic != source.topic)
            && let Some(partition_count) = confirm_partition_count(clients, &source.topic)?
        {
            sources.push((source, partition_count));
        }
    }
    Ok(sources)
}
