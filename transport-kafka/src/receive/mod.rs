//! One endpoint's receiver, which delivers the records of the partitions that its group member
//! owns.

mod delay_mover;
mod group;

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use rdkafka::producer::Producer as _;
use surebus_core::transport::{
    Delivery, EndpointSpec, Prefetch, ReceiveEvent, Receiver, TransportError, async_trait,
};
use tokio::{runtime::Handle, sync::mpsc, time::timeout};

use self::group::member::{Assignment, GroupMember};
use crate::{
    client::offsets::fetch_offset_range,
    connection::{Clients, REQUEST_TIMEOUT},
    names::Role,
    settle::{AssignedPartition, ConsumerState, MemberEvent, Phase, StopReason},
};

/// How often `ReceiveEvent::Suspects` is repeated while the suspects are not taken.
const SUSPECT_REMINDER_INTERVAL: Duration = Duration::from_secs(15);

const MAX_BATCH_SIZE: usize = 512;

pub(crate) struct KafkaReceiver {
    clients: Arc<Clients>,
    consumer_state: Arc<ConsumerState>,
    assignments: mpsc::UnboundedReceiver<Assignment>,
    events: mpsc::UnboundedReceiver<MemberEvent>,
    /// Whether the first assignment, which may be empty, has arrived.
    has_joined: bool,
    /// In round-robin order: the first partition is read next.
    input_partitions: VecDeque<Arc<AssignedPartition>>,
    quarantine_partitions: Vec<Arc<AssignedPartition>>,
    suspects_reported_at: Option<Instant>,
    gaps: Vec<String>,
    prefetch: Prefetch,
}

impl KafkaReceiver {
    /// Does not wait to join the group, which takes as long as the slowest other member.
    pub(crate) async fn open(
        clients: &Arc<Clients>,
        endpoint: &EndpointSpec,
    ) -> Result<Self, TransportError> {
        let (event_sender, events) = mpsc::unbounded_channel();
        let (assignment_sender, assignments) = mpsc::unbounded_channel();
        let receiver = Self {
            clients: Arc::clone(clients),
            consumer_state: Arc::new(ConsumerState::new(
                clients.config.max_ahead,
                endpoint.ordered,
                event_sender,
            )),
            assignments,
            events,
            has_joined: false,
            input_partitions: VecDeque::new(),
            quarantine_partitions: Vec::new(),
            suspects_reported_at: None,
            gaps: Vec::new(),
            prefetch: Prefetch::new(0),
        };
        let (member_clients, consumer_state) =
            (Arc::clone(clients), Arc::clone(&receiver.consumer_state));
        let (endpoint, runtime) = (endpoint.clone(), Handle::current());
        clients
            .run_blocking(move |_| {
                GroupMember::start(
                    member_clients,
                    &endpoint,
                    consumer_state,
                    assignment_sender,
                    runtime,
                )
            })
            .await?;
        Ok(receiver)
    }

    fn process_events(&mut self) -> Result<(), TransportError> {
        while let Ok(assignment) = self.assignments.try_recv() {
            self.add_assignment(assignment);
        }
        match self.events.try_recv() {
            Ok(MemberEvent::Failed(error)) => Err(error),
            Ok(MemberEvent::Left) => Err(TransportError::unavailable("the consumer has stopped")),
            Err(_) => Ok(()),
        }
    }

    fn add_assignment(&mut self, Assignment { partitions, gaps }: Assignment) {
        self.input_partitions.retain(|assigned| assigned.phase() == Phase::Active);
        self.quarantine_partitions.retain(|assigned| assigned.phase() == Phase::Active);
        for assigned in partitions {
            // An ordered endpoint takes no suspects, but oversized copies are sent to that topic.
            if assigned.partition.role == Role::Quarantine && !self.consumer_state.is_ordered {
                self.quarantine_partitions.push(assigned);
            } else {
                self.input_partitions.push_back(assigned);
            }
        }
        self.gaps.extend(gaps);
        self.has_joined = true;
    }

    /// Appends the deliveries of the first partition that has any, and returns whether one had.
    fn deliver(&mut self, batch: &mut Vec<Delivery>) -> bool {
        let initial_len = batch.len();
        for _ in 0..self.input_partitions.len() {
            let in_flight_count = self.consumer_state.in_flight_count.load(Ordering::Relaxed);
            let capacity = self.prefetch.messages.saturating_sub(in_flight_count);
            self.input_partitions[0].deliver(
                capacity.min(MAX_BATCH_SIZE),
                self.prefetch.bytes,
                batch,
            );
            self.input_partitions.rotate_left(1);
            if batch.len() > initial_len {
                return true;
            }
        }
        false
    }

    fn should_report_suspects(&mut self) -> bool {
        let is_due = self
            .suspects_reported_at
            .is_none_or(|reported_at| reported_at.elapsed() >= SUSPECT_REMINDER_INTERVAL);
        let has_suspects = is_due
            && self
                .quarantine_partitions
                .iter()
                .any(|assigned| assigned.has_more_before(assigned.end_offset));
        if has_suspects {
            self.suspects_reported_at = Some(Instant::now());
        }
        has_suspects
    }

    /// Requests the end offset from the broker, because the suspect may not have been fetched yet.
    async fn take_suspect_from(
        &mut self,
        assigned: &Arc<AssignedPartition>,
    ) -> Result<Option<Delivery>, TransportError> {
        let partition = assigned.partition.clone();
        let range = self.clients.run_blocking(move |clients| {
            fetch_offset_range(clients.producer()?.client(), &partition.topic, partition.index)
        });
        let (end, mut deliveries) = (range.await?.end, Vec::new());
        while assigned.has_more_before(end) {
            assigned.deliver(1, usize::MAX, &mut deliveries);
            if !deliveries.is_empty() {
                break;
            }
            self.consumer_state.receiver_notify.notified().await;
            self.process_events()?;
        }
        Ok(deliveries.pop())
    }
}

#[async_trait]
impl Receiver for KafkaReceiver {
    async fn resume(&mut self, prefetch: Prefetch) -> Result<(), TransportError> {
        if prefetch.messages < self.prefetch.messages {
            self.input_partitions.iter().for_each(|assigned| assigned.unstage());
        }
        self.prefetch = prefetch;
        self.consumer_state.is_paused.store(prefetch.messages == 0, Ordering::Relaxed);
        Ok(())
    }

    async fn pause(&mut self, _: &mut Vec<Delivery>) -> Result<(), TransportError> {
        self.resume(Prefetch::new(0)).await
    }

    async fn next(&mut self, batch: &mut Vec<Delivery>) -> Result<ReceiveEvent, TransportError> {
        loop {
            self.process_events()?;
            if let Some(gap) = self.gaps.pop() {
                return Ok(ReceiveEvent::MessagesLost(gap));
            }
            if self.prefetch.messages > 0 && self.should_report_suspects() {
                return Ok(ReceiveEvent::Suspects);
            }
            if self.deliver(batch) {
                return Ok(ReceiveEvent::Deliveries);
            }
            self.consumer_state.receiver_notify.notified().await;
        }
    }

    async fn take_suspect(&mut self) -> Result<Option<Delivery>, TransportError> {
        self.process_events()?;
        while !self.has_joined {
            self.consumer_state.receiver_notify.notified().await;
            self.process_events()?;
        }
        for assigned in self.quarantine_partitions.clone() {
            if let Some(suspect) = self.take_suspect_from(&assigned).await? {
                return Ok(Some(suspect));
            }
        }
        self.suspects_reported_at = None;
        Ok(None)
    }

    async fn close(mut self: Box<Self>) {
        self.consumer_state.stop(StopReason::Closed);
        let wait_until_left =
            async { while !matches!(self.events.recv().await, Some(MemberEvent::Left) | None) {} };
        if timeout(REQUEST_TIMEOUT, wait_until_left).await.is_err() {
            tracing::warn!(
                "Kafka did not acknowledge the last commit; some messages may be redelivered"
            );
        }
    }
}

impl Drop for KafkaReceiver {
    fn drop(&mut self) {
        self.consumer_state.stop(StopReason::Dropped);
    }
}
