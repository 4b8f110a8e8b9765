//! Verifies the event log against the plan. Does no I/O, and does not use the library.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{
    Event, ExpectedWork, Kind, LogEntry, Plan, Report,
    progress::{Progress, Track},
};

/// The state of a run, accumulated from its events.
#[derive(Default)]
pub struct Checker {
    plan: Plan,
    messages: BTreeMap<u64, MessageState>,
    settled_count: u64,
    progress: Progress,
    /// The highest completed message number for each key: `(is sent directly, sender index)`.
    latest_by_key: HashMap<(bool, u64), u64>,
    forbidden_tokens: HashSet<u64>,
    received_tokens: HashSet<u64>,
    /// The running slow handlers, as `(process id, message number)`.
    running_handlers: HashSet<(u32, u64)>,
    ready_processes: HashSet<u32>,
    resource_usage: HashMap<u32, Vec<[u64; 3]>>,
    report: Report,
}

#[derive(Default)]
struct MessageState {
    accepted: bool,
    completed: Vec<ExpectedWork>,
    parked: bool,
    effect_count: u64,
    /// The database lost a commit of this message, so no handler is required to complete it.
    commit_lost: bool,
}

impl MessageState {
    fn is_settled(&self, kind: Kind) -> bool {
        self.accepted && (self.commit_lost || self.is_complete(kind))
    }

    fn is_complete(&self, kind: Kind) -> bool {
        kind.expected_work().iter().all(|work| self.completed.contains(work))
    }
}

impl Checker {
    /// Creates a checker with no recorded events.
    pub fn new(plan: Plan) -> Self {
        Self { plan, ..Self::default() }
    }

    /// Records the next entry of the event log.
    pub fn record(&mut self, LogEntry { time_ms, process_id, event }: LogEntry) {
        match event {
            Event::Accepted(number) => {
                self.update_message(number, time_ms, |message| message.accepted = true)
            }
            Event::Refused(_) => self.report.refused += 1,
            Event::MustNotArrive(send_token) => drop(self.forbidden_tokens.insert(send_token)),
            Event::CommitLost(number) => {
                self.update_message(number, time_ms, |message| message.commit_lost = true)
            }
            Event::HandlerStarted(number) => {
                self.running_handlers.insert((process_id, number));
            }
            Event::Completed(number, work, send_token) => {
                self.running_handlers.remove(&(process_id, number));
                self.received_tokens.insert(send_token);
                self.record_completion(number, work, time_ms);
            }
            Event::Early(_) => self.report.early += 1,
            Event::Corrupt(_) => self.report.corrupt += 1,
            Event::Parked(number) => self.messages.entry(number).or_default().parked = true,
            Event::Effect(number) => self.messages.entry(number).or_default().effect_count += 1,
            Event::Ready(true) => {
                self.ready_processes.insert(process_id);
                self.progress.record_progress(Track::Process(process_id), time_ms);
            }
            Event::Ready(false) => drop(self.ready_processes.remove(&process_id)),
            Event::ResourceUsage(resource_usage) => {
                self.resource_usage.entry(process_id).or_default().push(resource_usage)
            }
        }
    }

    /// Returns the counts that the event log determines, for a run of `planned_count` messages.
    pub fn report(&self, planned_count: u64) -> Report {
        let mut report = self.report.clone();
        for (number, message) in self.messages.iter().filter(|(_, message)| message.accepted) {
            let kind = self.plan.kind(*number);
            let handled = !kind.is_poison()
                && message.is_complete(kind)
                && (kind != Kind::Transactional || message.effect_count > 0);
            report.accepted += 1;
            report.handled += u64::from(handled);
            report.parked += u64::from(message.parked);
            report.lost += u64::from(!handled && !message.parked && !message.commit_lost);
            report.lost_commits += u64::from(message.commit_lost);
            report.wrongly_parked += u64::from(message.parked && !kind.is_poison());
            report.poison_not_parked += u64::from(kind.is_poison() && !message.parked);
            report.duplicate_effects += message.effect_count.saturating_sub(1);
        }
        report.unsent = planned_count - report.accepted;
        report.escaped_sends =
            self.forbidden_tokens.intersection(&self.received_tokens).count() as u64;
        report
    }

    /// Records that a fault ended at `time_ms`, and restarts the measurement of stalls.
    pub fn record_fault_end(&mut self, time_ms: u64) {
        self.progress.reset(time_ms);
    }

    /// The longest completed stall since [`record_fault_end`](Self::record_fault_end).
    pub fn max_stall_ms(&self) -> u64 {
        self.progress.max_stall_ms
    }

    /// The number of accepted messages whose expected work is complete.
    pub(crate) fn settled_count(&self) -> u64 {
        self.settled_count
    }

    pub(crate) fn is_accepted(&self, number: u64) -> bool {
        self.messages.get(&number).is_some_and(|message| message.accepted)
    }

    pub(crate) fn is_busy(&self, process: u32) -> bool {
        self.running_handlers.iter().any(|(process_id, _)| *process_id == process)
    }

    pub(crate) fn is_ready(&self, process: u32) -> bool {
        self.ready_processes.contains(&process)
    }

    pub(crate) fn resource_usage(&self, process: u32) -> &[[u64; 3]] {
        self.resource_usage.get(&process).map_or(&[], Vec::as_slice)
    }

    /// Describes up to 12 unsettled messages among the first `planned_count`, for diagnosis.
    pub(crate) fn describe_unsettled(&self, planned_count: u64) -> Vec<String> {
        let unknown = MessageState::default();
        let describe = |number| {
            let (kind, message) =
                (self.plan.kind(number), self.messages.get(&number).unwrap_or(&unknown));
            let MessageState { accepted, completed, .. } = message;
            (!message.is_settled(kind))
                .then(|| format!("{number} {kind:?} {accepted} {completed:?}"))
        };
        (0..planned_count).filter_map(describe).take(12).collect()
    }

    fn record_completion(&mut self, number: u64, work: ExpectedWork, time_ms: u64) {
        if self.messages.get(&number).is_some_and(|message| message.completed.contains(&work)) {
            self.report.duplicate_deliveries += 1;
            return;
        }
        let kind = self.plan.kind(number);
        let commit_lost = self.messages.get(&number).is_some_and(|message| message.commit_lost);
        if kind.is_ordered() && !commit_lost {
            let latest = self
                .latest_by_key
                .entry((kind == Kind::Keyed, number % self.plan.sender_count))
                .or_default();
            self.report.out_of_order += u64::from(number < *latest);
            *latest = number.max(*latest);
        }
        self.update_message(number, time_ms, |message| message.completed.push(work));
    }

    fn update_message(
        &mut self,
        number: u64,
        time_ms: u64,
        update: impl FnOnce(&mut MessageState),
    ) {
        let (kind, message) = (self.plan.kind(number), self.messages.entry(number).or_default());
        if message.is_settled(kind) {
            return update(message);
        }
        let (sender_index, was_pending, completed_count) =
            (number % self.plan.sender_count, message.accepted, message.completed.len());
        let track = Track::Handlers(sender_index, kind.is_ordered().then_some(kind == Kind::Keyed));
        update(message);
        if message.accepted && !was_pending {
            self.progress.record_progress(Track::Sender(sender_index), time_ms);
            self.progress.add_pending(track, time_ms);
        } else if was_pending && message.completed.len() > completed_count {
            self.progress.record_progress(track, time_ms);
        }
        if message.is_settled(kind) {
            self.settled_count += 1;
            self.progress.complete_pending(track);
        }
    }
}
