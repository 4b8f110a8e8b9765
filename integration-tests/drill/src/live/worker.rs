//! A worker process: one producer, relay or consumer.

use std::{collections::HashSet, fs, io::stdin, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use sqlx::postgres::PgPoolOptions;
use surebus::{Blobs, Bus, BusBuilder, PostgresStore, shutdown_signal, transport_for};
use tokio::{runtime::Handle, sync::watch, time::sleep};

use crate::{
    Error, Event, InjectedBug, Plan,
    event_log::{EventLog, FileEventLog},
    injected_bug,
    servers::ZONE_COUNT,
    timeouts::FAILOVER_TIMEOUT,
    workload::{
        App, ConsumerLimits, Producer, SendLimit, TopicProbe, WorkloadStore, build_claim_check,
        build_endpoints,
    },
};

/// The environment variable that makes this executable run as a worker.
pub const WORKER_ENV_VAR: &str = "SUREBUS_DRILL_WORKER";

pub(super) const EVENT_LOG_FILE: &str = "events.jsonl";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Role {
    Producer,
    Relay,
    Consumer,
}

/// The first line of a worker's standard input. Each later line is a [`SendLimit`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct WorkerConfig {
    pub(super) role: Role,
    pub(super) zone: usize,
    pub(super) plan: Plan,
    pub(super) directory: PathBuf,
    pub(super) broker_url: String,
    pub(super) database_url: String,
    pub(super) injected_bug: Option<InjectedBug>,
    /// Whether a consumer is rate-limited, so that a backlog persists.
    pub(super) throttled: bool,
    /// A producer skips the messages below `first_number`, and those in `accepted`.
    pub(super) first_number: u64,
    pub(super) accepted: Vec<u64>,
}

/// Runs the worker that standard input configures, until SIGTERM or the end of that input.
pub fn run_worker() -> Result<(), Error> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let config: WorkerConfig = serde_json::from_str(
        &stdin().lines().next().ok_or("standard input has no worker configuration")??,
    )?;
    let (sender, send_limit) = watch::channel(SendLimit::default());
    std::thread::spawn(move || {
        for line in stdin().lines().map_while(Result::ok) {
            sender.send_replace(
                serde_json::from_str(&line).expect("each line is a SendLimit in JSON"),
            );
        }
        // The parent process has exited.
        std::process::exit(1);
    });
    tokio::runtime::Runtime::new()?.block_on(run_bus(config, send_limit))
}

async fn run_bus(
    config: WorkerConfig,
    send_limit: watch::Receiver<SendLimit>,
) -> Result<(), Error> {
    tracing::info!(process = std::process::id(), "starting");
    let event_log: Arc<dyn EventLog> =
        Arc::new(FileEventLog::open(&config.directory.join(EVENT_LOG_FILE))?);
    let app = App { plan: config.plan, event_log: Arc::clone(&event_log) };
    // The worker may start during a database outage, so the pool connects lazily.
    let pool = PgPoolOptions::new()
        .acquire_timeout(FAILOVER_TIMEOUT)
        .connect_lazy(&config.database_url)?;
    let store = PostgresStore::new(pool);
    let outbox = store.outbox(config.role == Role::Relay);
    let claim_check_config = build_claim_check(Blobs::local(config.directory.join("blobs"))?);
    let mut builder = Bus::builder()
        .start_offline()
        .state(app.clone())
        .outbox(outbox)
        .claim_check(claim_check_config);
    if config.role == Role::Consumer {
        let limits =
            ConsumerLimits { concurrency: 32, jobs_per_second: config.throttled.then_some(15) };
        builder = build_endpoints(&store, limits).into_iter().fold(builder, BusBuilder::endpoint);
    }
    let transport =
        injected_bug::inject_bug(transport_for(&config.broker_url)?, config.injected_bug);
    let bus = builder.start_dyn(transport).await?;
    if config.role == Role::Producer {
        spawn_senders(&Producer { store, app, bus: bus.clone() }, &config, &send_limit);
    }
    if config.role != Role::Consumer {
        tokio::spawn(probe_alert_topic(bus.clone(), send_limit));
    }
    tokio::select! {
        stopped = bus.run_until(shutdown_signal()) => match stopped {
            // A fault can prevent the drain. The unsettled messages are then requeued.
            Ok(()) | Err(surebus::Error::DrainTimeout) => Ok(()),
            Err(error) => Err(error.into()),
        },
        failed = report_health(&bus, &*event_log) => failed,
    }
}

fn spawn_senders(
    producer: &Producer<impl WorkloadStore>,
    config: &WorkerConfig,
    send_limit: &watch::Receiver<SendLimit>,
) {
    let (sender_count, first_number) = (config.plan.sender_count, config.first_number);
    let accepted: Arc<HashSet<_>> = Arc::new(config.accepted.iter().copied().collect());
    for sender_index in (config.zone as u64..sender_count).step_by(ZONE_COUNT) {
        let accepted = Arc::clone(&accepted);
        let is_pending = move |number: &u64| *number >= first_number && !accepted.contains(number);
        let messages = (sender_index..).step_by(sender_count as usize).filter(is_pending);
        tokio::spawn(producer.clone().run(messages, send_limit.clone()));
    }
}

/// A publisher treats a missing subscription as an outage only if it has seen the subscriber before.
async fn probe_alert_topic(bus: Bus, mut send_limit: watch::Receiver<SendLimit>) {
    // The send limit is first raised after the consumers have subscribed.
    let _ = send_limit.wait_for(|limit| limit.end_number > 0).await.map(drop);
    while bus.publish(&TopicProbe {}).await.is_err() {
        sleep(Duration::from_millis(200)).await;
    }
}

async fn report_health(bus: &Bus, event_log: &dyn EventLog) -> Result<(), Error> {
    let mut ready = false;
    loop {
        for _ in 0..20 {
            if bus.health().is_ready() != ready {
                ready = !ready;
                event_log.record(Event::Ready(ready));
            }
            sleep(Duration::from_millis(100)).await;
        }
        let status = fs::read_to_string("/proc/self/status")?;
        let resident =
            status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
        event_log.record(Event::ResourceUsage([
            resident.ok_or("the kernel reports no VmRSS")?.parse()?,
            Handle::current().metrics().num_alive_tasks() as u64,
            fs::read_dir("/proc/self/fd")?.count() as u64,
        ]));
    }
}
