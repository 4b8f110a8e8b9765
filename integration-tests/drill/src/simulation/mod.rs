//! The drill's workload and checker in one thread, on a paused clock, over a faulty memory transport.
//!
//! The seed determines the messages and the faults. tokio's `select!` is random independently of
//! the seed, so reproducing a failure can take several runs.

mod fault_schedule;
mod faulty_connection;

use std::{sync::Arc, time::Duration};

use fault_schedule::FaultSchedule;
use faulty_connection::FaultyConnection;
use parking_lot::Mutex;
use surebus::{Bus, BusBuilder, Memory, MemoryBlobs, MemoryStore};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Checker, Error, Event, InjectedBug, LogEntry, Plan, Report, audit,
    event_log::EventLog,
    injected_bug,
    interceptor::intercept,
    workload::{
        App, ConsumerLimits, Producer, SendLimit, WorkloadStore, build_claim_check, build_endpoints,
    },
};

const MESSAGE_COUNT: u64 = 12;
const SENDER_COUNT: u64 = 2;
const STALL_LIMIT: Duration = Duration::from_secs(36);

/// Runs the schedule of `seed`.
pub fn run(seed: u64, injected_bug: Option<InjectedBug>) -> Result<Report, Error> {
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build()?.block_on(async {
        let plan = Plan { seed, sender_count: SENDER_COUNT };
        let checker = Mutex::new(Checker::new(plan));
        let log = Arc::new(MemoryEventLog {
            started_at: Instant::now(),
            checker,
            settled: Notify::new(),
        });
        let fault_schedule = Arc::new(FaultSchedule::new(fastrand::Rng::new()));
        let app = App { plan, event_log: Arc::clone(&log) as _ };
        Simulation {
            broker: Memory::new(),
            store: MemoryStore::new(),
            blobs: MemoryBlobs::new(),
            app,
            log,
            fault_schedule,
            injected_bug,
        }
        .run()
        .await
    })
}

struct MemoryEventLog {
    started_at: Instant,
    checker: Mutex<Checker>,
    settled: Notify,
}

impl EventLog for MemoryEventLog {
    fn now(&self) -> u64 {
        self.started_at.elapsed().as_millis() as u64
    }

    fn record(&self, event: Event) {
        let mut checker = self.checker.lock();
        checker.record(LogEntry { time_ms: self.now(), process_id: 0, event });
        if checker.settled_count() == MESSAGE_COUNT {
            self.settled.notify_one();
        }
    }
}

struct Simulation {
    broker: Memory,
    store: MemoryStore,
    blobs: MemoryBlobs,
    app: App,
    log: Arc<MemoryEventLog>,
    fault_schedule: Arc<FaultSchedule>,
    injected_bug: Option<InjectedBug>,
}

impl Simulation {
    async fn run(self) -> Result<Report, Error> {
        let admin_bus = Bus::builder().start(self.broker.clone()).await?;
        let mut consumers = [self.start_bus(true).await?, self.start_bus(true).await?];
        // The delivery guarantee covers a publish only after its subscribers exist.
        consumers[0].0.ready().await;
        let producer = Producer {
            store: self.store.clone(),
            app: self.app.clone(),
            bus: self.start_bus(false).await?.0,
        };
        let interval = Duration::from_millis(fastrand::u64(..100));
        let (_limit_sender, send_limit) =
            watch::channel(SendLimit { end_number: MESSAGE_COUNT, interval });
        for sender_index in 0..SENDER_COUNT {
            let messages = (sender_index..MESSAGE_COUNT).step_by(SENDER_COUNT as usize);
            tokio::spawn(producer.clone().run(messages, send_limit.clone()));
        }

        // At most two kills: with more, the crash guard would correctly park a healthy message.
        for _ in 0..fastrand::u8(..3) {
            sleep(Duration::from_millis(fastrand::u64(..1000))).await;
            let consumer = &mut consumers[fastrand::usize(..2)];
            if fastrand::bool() {
                consumer.1.kill();
            }
            // Dropping a bus shuts it down.
            *consumer = self.start_bus(true).await?;
        }

        let faults_ended_at = self.fault_schedule.faults_end_at.max(Instant::now());
        if timeout_at(faults_ended_at + STALL_LIMIT * 2, self.log.settled.notified()).await.is_err()
        {
            println!("unsettled: {:?}", self.log.checker.lock().describe_unsettled(MESSAGE_COUNT));
        }
        let longest_stall_s = faults_ended_at.elapsed().as_secs_f64();
        // Unsettled deliveries are not counted as waiting, so allow time for them to be requeued.
        tokio::time::sleep_until(faults_ended_at.max(Instant::now()) + Duration::from_secs(10))
            .await;
        let left_waiting = audit::wait_until_drained(&admin_bus, STALL_LIMIT).await?;
        for number in audit::list_parked(&admin_bus).await? {
            self.log.record(Event::Parked(number));
        }
        let crashes = consumers.iter().filter(|(bus, _)| !bus.health().is_ready()).count() as u64;
        let (report, stall_limit_s) =
            (self.log.checker.lock().report(MESSAGE_COUNT), STALL_LIMIT.as_secs_f64());
        Ok(Report { left_waiting, crashes, longest_stall_s, stall_limit_s, ..report })
    }

    async fn start_bus(&self, is_consumer: bool) -> Result<(Bus, Arc<FaultyConnection>), Error> {
        let mut builder = Bus::builder()
            .start_offline()
            .state(self.app.clone())
            .outbox(self.store.outbox(is_consumer))
            .claim_check(build_claim_check(self.blobs.clone()));
        if is_consumer {
            let endpoints = build_endpoints(
                &self.store,
                ConsumerLimits { concurrency: 2, jobs_per_second: None },
            );
            builder = endpoints.into_iter().fold(builder, BusBuilder::endpoint);
        }
        let connection = FaultyConnection::new(Arc::clone(&self.fault_schedule));
        let transport = intercept(Arc::new(self.broker.clone()), Arc::clone(&connection) as _);
        Ok((
            builder.start_dyn(injected_bug::inject_bug(transport, self.injected_bug)).await?,
            connection,
        ))
    }
}
