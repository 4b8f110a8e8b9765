//! The code that is common to all brokers.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use harness::{BenchTarget, Flow, Job, Order, Plan};
use shove::{
    BatchConsumerOptions, Broker, ConsumerOptions, ConsumerSupervisor, HasBatchConsumption,
    Publisher, SupervisorOutcome, Topic,
};
use tokio::task::JoinSet;

use crate::{
    handler::Handler,
    topics::{First, Keyed, Second},
};

/// How long consumers may take to stop.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

/// The operations that differ between shove's backends.
pub trait Server: HasBatchConsumption {
    /// The topic that [`Flow::FanOut`] publishes to.
    type FanOut: Topic<Message = Order>;

    /// Creates the plan's queues or topics, empty, and connects.
    fn open(plan: &Plan) -> impl Future<Output = Result<Self::Client>> + Send;

    fn tuning(plan: &Plan, batch: bool) -> Tuning;

    /// Starts the subscribers of [`Flow::FanOut`].
    fn start_fan_out(consumers: &mut Consumers<Self>) -> impl Future<Output = Result<()>> + Send;

    /// Deletes the queues and topics of every plan.
    fn delete_all() -> impl Future<Output = Result<()>> + Send;
}

pub struct Tuning {
    /// The number of competing consumers for each subscriber.
    pub consumers: usize,
    /// The prefetch of each consumer, which is also the batch size.
    pub prefetch: u16,
}

pub struct Shove<B: Server> {
    client: B::Client,
    publisher: Publisher<B>,
    flow: Flow,
}

impl<B: Server> BenchTarget for Shove<B> {
    async fn open(plan: &Plan) -> Result<Self> {
        let client = B::open(plan).await?;
        let publisher = Broker::<B>::from_client(client.clone()).publisher().await?;
        Ok(Self { client, publisher, flow: plan.flow })
    }

    async fn send(&self, order: Order) -> Result<()> {
        Ok(match self.flow {
            Flow::Plain | Flow::Forward => self.publisher.publish::<First>(&order).await,
            Flow::Keyed => self.publisher.publish::<Keyed>(&order).await,
            Flow::FanOut => self.publisher.publish::<B::FanOut>(&order).await,
        }?)
    }

    async fn serve(&self, job: Arc<Job>) -> Result<()> {
        let batch = std::env::args().nth(2).is_some_and(|argument| argument == "batch");
        let Plan { flow, work_ms, failing, .. } = job.plan;
        ensure!(
            !batch || (flow == Flow::Plain && work_ms == 0 && !failing),
            "a batch has one outcome and one task, so it is only for a plain flow with no work"
        );
        let mut consumers = Consumers::<B> {
            client: self.client.clone(),
            job: Arc::clone(&job),
            tuning: B::tuning(&job.plan, batch),
            running: JoinSet::new(),
        };
        match flow {
            Flow::Plain if batch => consumers.start_batches(),
            Flow::Plain => consumers.start::<First>(0, ConsumerOptions::new())?,
            Flow::Forward => {
                let forward = Handler::new(&job, 0, Some(self.publisher.clone()));
                consumers.start_with::<First>(&forward, ConsumerOptions::new())?;
                consumers.start::<Second>(0, ConsumerOptions::new())?;
            }
            Flow::Keyed => consumers.start_keyed().await?,
            Flow::FanOut => B::start_fan_out(&mut consumers).await?,
        }
        job.mark_ready();
        while let Some(stopped) = consumers.running.join_next().await {
            stopped??;
        }
        Ok(())
    }

    async fn close(self) -> Result<()> {
        B::close(&self.client).await;
        B::delete_all().await
    }
}

/// Consumers that run until the job is done.
pub struct Consumers<B: Server> {
    pub client: B::Client,
    pub job: Arc<Job>,
    pub running: JoinSet<Result<()>>,
    tuning: Tuning,
}

impl<B: Server> Consumers<B> {
    pub fn broker(&self) -> Broker<B> {
        Broker::from_client(self.client.clone())
    }

    pub fn done_signal(&self) -> impl Future<Output = ()> + Send + use<B> {
        let job = Arc::clone(&self.job);
        async move { job.wait_until_done().await }
    }

    pub fn start<T: Topic<Message = Order>>(
        &mut self,
        subscriber: usize,
        options: ConsumerOptions<B>,
    ) -> Result<()> {
        self.start_with::<T>(&Handler::new(&self.job, subscriber, None), options)
    }

    fn start_with<T: Topic<Message = Order>>(
        &mut self,
        handler: &Arc<Handler<B>>,
        options: ConsumerOptions<B>,
    ) -> Result<()> {
        for _ in 0..self.tuning.consumers {
            let mut supervisor = self.broker().consumer_supervisor();
            supervisor.register::<T, _>(Arc::clone(handler), self.apply_tuning(options.clone()))?;
            self.supervise(supervisor);
        }
        Ok(())
    }

    async fn start_keyed(&mut self) -> Result<()> {
        let handler = Handler::<B>::new(&self.job, 0, None);
        for _ in 0..self.tuning.consumers {
            let mut supervisor = self.broker().consumer_supervisor();
            let options = self.apply_tuning(ConsumerOptions::new());
            supervisor.register_fifo::<Keyed, _>(Arc::clone(&handler), options).await?;
            self.supervise(supervisor);
        }
        Ok(())
    }

    fn start_batches(&mut self) {
        let handler = Handler::<B>::new(&self.job, 0, None);
        let stop = self.broker().consumer_supervisor().cancellation_token();
        for _ in 0..self.tuning.consumers {
            let options = BatchConsumerOptions::new()
                .with_max_batch_size(self.tuning.prefetch.into())
                // The last batch is not full, and waits this long.
                .with_max_batch_age(Duration::from_millis(20))
                .without_handler_timeout()
                .with_shutdown(stop.clone());
            let (consumer, handler) = (self.broker().batch_consumer(), Arc::clone(&handler));
            self.running
                .spawn(async move { Ok(consumer.run::<First, _>(handler, (), options).await?) });
        }
        let done = self.done_signal();
        self.running.spawn(async move {
            done.await;
            stop.cancel();
            Ok(())
        });
    }

    fn apply_tuning(&self, options: ConsumerOptions<B>) -> ConsumerOptions<B> {
        options.with_prefetch_count(self.tuning.prefetch).without_handler_timeout()
    }

    fn supervise(&mut self, supervisor: ConsumerSupervisor<B>) {
        let done = self.done_signal();
        self.running.spawn(async {
            ensure_clean_stop(supervisor.run_until_timeout(done, SHUTDOWN_TIMEOUT).await)
        });
    }
}

pub fn ensure_clean_stop(outcome: SupervisorOutcome) -> Result<()> {
    ensure!(outcome.is_clean(), "a consumer did not stop cleanly: {outcome:?}");
    Ok(())
}
