//! Assembles one endpoint, and keeps a receiver open for it through every outage until the bus stops.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    crash_guard::CrashGuard,
    crash_history::CrashHistory,
    forwarder::run_forwarder,
    ordered::fetch_ordered,
    process::Processor,
    receiver::{ActiveReceiver, StopReason, resume_receiver},
    unordered::UnorderedFetcher,
    worker::run_worker,
};
use crate::{
    broker::Broker,
    endpoint::EndpointConfig,
    error::{Error, TransportError},
    execute::{EndpointStores, Executor},
    flow::{AdmissionMode, FlowControl, IsolationLock, WorkQueue},
    observe::{EndpointReporter, EndpointState, HealthRegistry},
    runtime::{BROKER_CALL_TIMEOUT, RetryBackoff, Supervisor, call_broker},
    send::Producer,
    settle::SettlementService,
    transport::Receiver,
};

/// A receiver that has lasted this long was healthy, so the reconnect backoff starts again.
const MIN_HEALTHY_DURATION: Duration = Duration::from_secs(5);

/// A running endpoint.
pub(crate) struct Consumer {
    pub(crate) config: Arc<EndpointConfig>,
    pub(crate) flow: Arc<FlowControl>,
    pub(crate) reporter: Arc<EndpointReporter>,
    processor: Arc<Processor>,
    broker: Arc<Broker>,
    isolation: Arc<IsolationLock>,
    supervisor: Supervisor,
}

impl Consumer {
    pub(crate) fn new(
        config: EndpointConfig,
        stores: EndpointStores<'_>,
        producer: &Arc<Producer>,
        health: &HealthRegistry,
        isolation: &Arc<IsolationLock>,
        supervisor: &Supervisor,
    ) -> Result<Self, Error> {
        let (config, shutdown) = (Arc::new(config), supervisor.shutdown());
        let reporter = health.create_reporter(config.name());
        let work_queue = WorkQueue::new(config.spec.ordered, config.worker_count);
        let flow = Arc::new(FlowControl::new(work_queue, config.kill_switch, reporter.clone()));
        let executor = Executor::new(
            config.clone(),
            stores,
            producer.clone(),
            reporter.clone(),
            flow.clone(),
            isolation.clone(),
            shutdown.clone(),
        )?;
        let settler = Arc::new(SettlementService {
            config: config.clone(),
            producer: producer.clone(),
            reporter: reporter.clone(),
            flow: flow.clone(),
            shutdown: shutdown.clone(),
        });
        let processor = Arc::new(Processor {
            executor,
            settler,
            config: config.clone(),
            flow: flow.clone(),
            reporter: reporter.clone(),
            producer: producer.clone(),
        });
        let (broker, isolation, supervisor) =
            (producer.broker.clone(), isolation.clone(), supervisor.clone());
        Ok(Self { config, flow, reporter, processor, broker, isolation, supervisor })
    }

    pub(crate) fn executor(&self) -> &Executor {
        &self.processor.executor
    }

    pub(crate) async fn open_receiver(&self) -> Result<ActiveReceiver, TransportError> {
        let spec = &self.config.spec;
        let mut receiver = call_broker(self.broker.transport.open_receiver(spec)).await?;
        let is_admitted = spec.ordered || self.flow.admission_mode() == AdmissionMode::Open;
        let prefetch = if is_admitted { self.config.worker_count } else { 0 };
        if prefetch > 0 {
            resume_receiver(&mut *receiver, prefetch).await?;
        }
        self.report_connected();
        Ok(ActiveReceiver { receiver, prefetch })
    }

    /// Consumes until the bus shuts down, and then drains. Start-up has opened `initial_receiver`, unless
    /// the broker was unavailable.
    pub(crate) async fn run(self: Arc<Self>, initial_receiver: Option<ActiveReceiver>) {
        let Self { config, flow, processor, isolation, supervisor, .. } = &*self;
        // Reports the initial state to the gauges.
        self.reporter.update_health(|_| {});
        let mut workers = supervisor.create_group();
        for _ in 0..config.worker_count + config.confirmation_worker_count {
            workers.spawn(run_worker(Arc::clone(processor), Arc::clone(isolation)));
        }
        for queue in &config.spec.attached_queues {
            workers.spawn(run_forwarder(Arc::clone(&processor.settler), queue.clone()));
        }
        let mut fetcher = UnorderedFetcher {
            settler: Arc::clone(&processor.settler),
            crash_guard: CrashGuard {
                processor: Arc::clone(processor),
                isolation: Arc::clone(isolation),
                shutdown: supervisor.shutdown().clone(),
                history: CrashHistory::default(),
            },
            settlement_tasks: supervisor.create_group(),
        };
        let receiver = self.fetch_until_shutdown(&mut fetcher, initial_receiver).await;

        self.reporter.update_health(|health| {
            (health.state, health.problem) = (EndpointState::Stopped, None)
        });
        flow.work_queue.close();
        workers.wait_for_all().await;
        fetcher.settlement_tasks.wait_for_all().await;
        drop(flow.work_queue.drain_queued());
        if let Some(receiver) = receiver {
            receiver.close().await;
        }
    }

    /// Returns the open receiver, if there is one, through which the running jobs are settled.
    async fn fetch_until_shutdown(
        &self,
        unordered_fetcher: &mut UnorderedFetcher,
        mut initial_receiver: Option<ActiveReceiver>,
    ) -> Option<Box<dyn Receiver>> {
        let Self { config, flow, reporter, .. } = self;
        let (shutdown, mut backoff) = (self.supervisor.shutdown(), RetryBackoff::default());
        loop {
            let started_at = Instant::now();
            let opened = match initial_receiver.take() {
                Some(active) => Ok(active),
                None => shutdown.draining.run_until_cancelled(self.reopen_receiver()).await?,
            };
            let error = match opened {
                Ok(mut active) => {
                    let result = if config.spec.ordered {
                        fetch_ordered(&mut *active.receiver, config, flow, reporter, shutdown).await
                    } else {
                        unordered_fetcher.fetch(&mut active).await
                    };
                    match result {
                        Ok(StopReason::Shutdown) => return Some(active.receiver),
                        Ok(StopReason::Reset) => {
                            self.reset_receiver(active.receiver).await;
                            continue;
                        }
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            drop(flow.work_queue.drain_queued());
            self.report_disconnected(error.to_string());
            if started_at.elapsed() >= MIN_HEALTHY_DURATION {
                backoff = RetryBackoff::default();
            }
            shutdown.draining.run_until_cancelled(backoff.wait()).await?;
        }
    }

    /// A single released delivery would be overtaken. So an ordered endpoint waits for its running
    /// attempts and closes its receiver, and the broker takes all the deliveries back in order.
    async fn reset_receiver(&self, receiver: Box<dyn Receiver>) {
        self.flow.set_resetting(true);
        self.flow.work_queue.wait_until_idle().await;
        drop(self.flow.work_queue.drain_queued());
        let _ = tokio::time::timeout(BROKER_CALL_TIMEOUT, receiver.close()).await;
    }

    async fn reopen_receiver(&self) -> Result<ActiveReceiver, TransportError> {
        // The last receiver may have ended because its queue was deleted.
        self.broker.restore_endpoint(&self.config.spec).await?;
        if self.config.spec.ordered {
            // It has no receiver while it is paused, so that another instance can take over.
            let mut flow_states = self.flow.subscribe();
            while flow_states.borrow_and_update().is_suspended() {
                self.report_connected();
                self.flow.wait_for_change(&mut flow_states).await;
            }
            // Attempts that outlived their receiver may have requested a reset at any time until now.
            self.flow.set_resetting(false);
        }
        self.open_receiver().await
    }

    fn report_connected(&self) {
        self.reporter.update_health(|health| {
            if health.state != EndpointState::Consuming {
                tracing::info!(endpoint = %self.config.name(), "consuming");
            }
            (health.state, health.problem) = (EndpointState::Consuming, None);
        });
    }

    fn report_disconnected(&self, error: String) {
        self.reporter.update_health(|health| {
            if health.problem.as_ref() != Some(&error) {
                tracing::warn!(endpoint = %self.config.name(), ?error, "not consuming");
            }
            (health.state, health.problem) = (EndpointState::Connecting, Some(error));
        });
    }
}
