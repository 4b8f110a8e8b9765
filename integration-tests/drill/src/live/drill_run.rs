//! The state of a running drill: its servers, its workers and the events read so far.

use std::{
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use super::{
    options::{Options, SENDER_COUNT},
    process::Process,
    worker::{EVENT_LOG_FILE, Role, WorkerConfig},
};
use crate::{
    Checker, Error, Report,
    event_log::{EventLogReader, FileEventLog},
    servers::{Broker, NativeServer, Standby, ZONE_COUNT},
    workload::SendLimit,
};

pub(super) struct DrillRun {
    /// Declared first, so that the workers are dropped before their servers.
    pub(super) workers: Vec<Process>,
    pub(super) broker: Broker,
    pub(super) database: NativeServer,
    /// Exists only during the round of a failover.
    pub(super) standby: Option<Standby>,
    pub(super) checker: Checker,
    pub(super) event_log: FileEventLog,
    /// The measurements that do not come from the event log.
    pub(super) counters: Report,
    pub(super) send_limit: SendLimit,
    event_reader: EventLogReader,
}

impl DrillRun {
    pub(super) fn new(options: &Options, directory: &Path) -> Result<Self, Error> {
        let database = NativeServer::postgres(directory)?;
        database.start()?;
        let broker = match &options.url {
            Some(url) => Broker::External(url.clone()),
            None => {
                Broker::start(options.transport, if options.cluster { 3 } else { 1 }, directory)?
            }
        };
        let (plan, event_log) =
            (options.plan(), FileEventLog::open(&directory.join(EVENT_LOG_FILE))?);
        let stall_limit_s = (Duration::from_secs(30) + options.failover_timeout).as_secs_f64();
        Ok(Self {
            workers: Vec::new(),
            broker,
            database,
            standby: None,
            checker: Checker::new(plan),
            event_log,
            counters: Report { stall_limit_s, ..Report::default() },
            send_limit: SendLimit::default(),
            event_reader: EventLogReader::open(&directory.join(EVENT_LOG_FILE))?,
        })
    }

    /// Starts a worker of each role in each zone, and waits until all are ready.
    pub(super) fn spawn_workers(
        &mut self,
        options: &Options,
        directory: &Path,
    ) -> Result<(), Error> {
        for role in [Role::Consumer, Role::Producer, Role::Relay] {
            for zone in 0..ZONE_COUNT {
                self.workers.push(Process::start(WorkerConfig {
                    role,
                    zone,
                    plan: options.plan(),
                    directory: directory.to_owned(),
                    broker_url: self.broker.url(zone),
                    database_url: self.database_url(zone),
                    injected_bug: options.injected_bug,
                    throttled: options.soak.is_some(),
                    first_number: 0,
                    accepted: Vec::new(),
                })?);
            }
        }
        let ready = self.wait_until(Duration::from_secs(180), Self::is_ready)?;
        ready
            .then_some(())
            .ok_or_else(|| "the workers did not become ready within 180s; see their logs".into())
    }

    pub(super) fn database_url(&self, zone: usize) -> String {
        let port = self.database.proxies[zone].port();
        format!(
            "postgres://postgres:postgres@127.0.0.1:{port}/postgres?application_name=zone-{zone}"
        )
    }

    pub(super) fn find_worker(&self, role: Role, zone: usize) -> usize {
        let matches = |worker: &Process| (worker.config.role, worker.config.zone) == (role, zone);
        self.workers.iter().position(matches).expect("each zone has a worker of each role")
    }

    /// Replaces the exited worker at `index`. A producer sends only the messages that were not
    /// accepted, because resending an accepted message would hide its loss.
    pub(super) fn replace_worker(&mut self, index: usize) -> Result<(), Error> {
        self.read_new_events()?;
        let (end_number, accepted) =
            (self.send_limit.end_number, |number: &u64| self.checker.is_accepted(*number));
        let first_number = (0..end_number).find(|number| !accepted(number)).unwrap_or(end_number);
        let accepted = (first_number..end_number).filter(accepted).collect();
        self.workers[index] = Process::start(WorkerConfig {
            first_number,
            accepted,
            ..self.workers[index].config.clone()
        })?;
        self.workers[index].send_line(&self.send_limit);
        Ok(())
    }

    /// Lets the producers send every message below `end_number`, spread over `send_period`.
    pub(super) fn raise_send_limit(&mut self, end_number: u64, send_period: Duration) {
        if end_number == self.send_limit.end_number {
            return;
        }
        let messages_per_sender =
            (end_number - self.send_limit.end_number).div_ceil(SENDER_COUNT).max(1);
        self.send_limit =
            SendLimit { end_number, interval: send_period / messages_per_sender as u32 };
        let publishers =
            self.workers.iter_mut().filter(|worker| worker.config.role != Role::Consumer);
        publishers.for_each(|publisher| publisher.send_line(&self.send_limit));
    }

    pub(super) fn read_new_events(&mut self) -> Result<(), Error> {
        while let Some(entry) = self.event_reader.read_next()? {
            self.checker.record(entry);
        }
        Ok(())
    }

    /// Returns whether `condition` became true within `timeout`. Replaces crashed workers
    /// meanwhile.
    pub(super) fn wait_until(
        &mut self,
        timeout: Duration,
        condition: impl Fn(&Self) -> bool,
    ) -> Result<bool, Error> {
        let started_at = Instant::now();
        loop {
            self.read_new_events()?;
            if condition(self) || started_at.elapsed() >= timeout {
                return Ok(condition(self));
            }
            if let Some(index) = self.workers.iter_mut().position(Process::has_exited) {
                let WorkerConfig { role, zone, .. } = self.workers[index].config;
                self.counters.crashes += 1;
                if self.counters.crashes > 10 {
                    return Err(
                        format!("the {role:?} of zone {zone} is the 11th worker to crash").into()
                    );
                }
                println!("the {role:?} of zone {zone} exited unexpectedly");
                self.replace_worker(index)?;
            }
            sleep(Duration::from_millis(20));
        }
    }

    /// Waits until every message below the send limit is settled and every worker is ready. Returns
    /// `false` if no message is settled for twice the stall limit.
    pub(super) fn wait_until_settled(&mut self) -> Result<bool, Error> {
        let settled = |run: &Self| run.checker.settled_count() == run.send_limit.end_number;
        loop {
            let before = self.checker.settled_count();
            if self.wait_until(self.stall_limit() * 2, |run| settled(run) && run.is_ready())? {
                return Ok(true);
            }
            if self.checker.settled_count() == before {
                println!(
                    "unsettled: {:?}",
                    self.checker.describe_unsettled(self.send_limit.end_number)
                );
                return Ok(false);
            }
        }
    }

    pub(super) fn stall_limit(&self) -> Duration {
        Duration::from_secs_f64(self.counters.stall_limit_s)
    }

    pub(super) fn record_stall(&mut self, millis: u64) {
        self.counters.longest_stall_s = self.counters.longest_stall_s.max(millis as f64 / 1000.0);
    }

    fn is_ready(&self) -> bool {
        self.workers.iter().all(|process| self.checker.is_ready(process.id()))
    }
}
