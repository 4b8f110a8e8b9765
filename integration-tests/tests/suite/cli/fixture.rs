//! One test's endpoint, application and working directory.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    process::Command,
    sync::Arc,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use surebus::{
    EndpointStatus,
    prelude::*,
    transport::{EndpointSpec, Envelope, Name, Outgoing, QueueKind, Route, Topology, Transport},
};
use surebus_integration_tests::wait_for_value;
use tempfile::TempDir;

use super::output::{CommandOutput, build_command, run_process};

/// The `charge` handler fails with a non-empty `failure` as its error, unless `is_fixed` is set.
#[derive(Serialize, Deserialize, Message)]
#[message(name = "cli.charge")]
pub struct Charge {
    pub n: u32,
    #[serde(default)]
    pub failure: String,
}

pub struct CliFixture {
    pub url: String,
    /// The endpoint name, which replaces `@` in a command line. It may subscribe to `@.events`.
    pub name: String,
    pub directory: TempDir,
    pub bus: Bus,
    transport: Arc<dyn Transport>,
    /// The handler name and `n` of each successful charge.
    pub handled: Arc<Mutex<Vec<(&'static str, u32)>>>,
}

impl CliFixture {
    /// Runs `case`, and then removes its broker entities even if it panicked.
    pub async fn run_case(url: String, case: impl AsyncFnOnce(&Self)) {
        let transport = surebus::transport_for(&url).unwrap();
        let bus = Bus::builder().start_dyn(Arc::clone(&transport)).await.unwrap();
        let (name, directory) = (format!("cli-{:08x}", fastrand::u32(..)), TempDir::new().unwrap());
        let fixture = Self { url, name, directory, bus, transport, handled: Arc::default() };
        let result = AssertUnwindSafe(case(&fixture)).catch_unwind().await;
        let mut topology = fixture.topology();
        topology.endpoints[0].topics.insert(Name::new(Charge::TOPIC).unwrap());
        let removed = fixture.transport.admin().remove_topology(&topology).await;
        result.unwrap_or_else(|panic| resume_unwind(panic));
        removed.unwrap();
    }

    pub fn topology(&self) -> Topology {
        let [name, topic] =
            ["", ".events"].map(|suffix| Name::new(&format!("{}{suffix}", self.name)).unwrap());
        Topology::from_endpoints(vec![EndpointSpec::new(name, [topic].into(), true)])
    }

    pub async fn provision(&self) {
        self.bus.operator().provision(&self.topology()).await.unwrap();
    }

    pub fn build_command(&self, line: &str) -> Command {
        let mut command = build_command(&line.replace('@', &self.name));
        command.env("BUS_URL", &self.url).current_dir(&self.directory);
        command
    }

    pub fn run(&self, line: &str) -> CommandOutput {
        self.run_with_input(line, "")
    }

    pub fn run_with_input(&self, line: &str, input: impl AsRef<[u8]>) -> CommandOutput {
        run_process(&mut self.build_command(line), input.as_ref())
    }

    pub fn write_file(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.directory.path().join(file), content).unwrap();
    }

    /// Starts the application. `audit` always succeeds, and `charge` always does if `is_fixed`.
    pub async fn start_application(&self, is_fixed: bool) -> Bus {
        let handler = |name: &'static str, succeeds: bool| {
            let handled = Arc::clone(&self.handled);
            Handler::new(name, move |charge: Charge, _: Context| {
                let handled = Arc::clone(&handled);
                async move {
                    if !succeeds && !charge.failure.is_empty() {
                        return Err(HandlerError::from(charge.failure));
                    }
                    handled.lock().push((name, charge.n));
                    Ok(())
                }
            })
        };
        let endpoint = Endpoint::new(&self.name)
            .handler(handler("charge", is_fixed))
            .handler(handler("audit", true));
        Bus::builder().endpoint(endpoint).connect(&self.url).await.unwrap()
    }

    /// Returns the sorted `n` of each charge that `handler` completed.
    pub fn handled_by(&self, handler: &str) -> Vec<u32> {
        let handled = self.handled.lock();
        let mut numbers: Vec<_> =
            handled.iter().filter(|(name, _)| *name == handler).map(|(_, n)| *n).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Parks one failed charge per error text in `failures`, with the ids `m0`, `m1` and so on.
    pub async fn park_failed(&self, failures: impl IntoIterator<Item = String>) {
        let charges: Vec<_> =
            (0..).zip(failures).map(|(n, failure)| Charge { n, failure }).collect();
        let options = |charge: &Charge| {
            SendOptions::new().id(format!("m{}", charge.n)).header("token", "t0ken")
        };
        let application = self.start_application(false).await;
        self.bus
            .send_batch_with(&self.name, charges.iter().map(|charge| (charge, options(charge))))
            .await
            .unwrap();
        let count = async || self.bus.errors(&self.name).count().await.unwrap();
        wait_for_value("the counts", charges.len() as u64, count).await;
        application.shutdown().await.unwrap();
        self.handled.lock().clear();
    }

    /// Sends `messages` directly to the `_skipped` queue, in order.
    pub async fn park_skipped(&self, messages: impl IntoIterator<Item = Envelope>) {
        self.provision().await;
        let route = Route::Endpoint(Name::new(&self.name).unwrap(), QueueKind::Skipped);
        let mut confirmations = Vec::new();
        for message in messages {
            let message = Outgoing::new(route.clone(), message);
            confirmations.push(self.transport.send(&message).await.unwrap());
        }
        let count = futures_util::future::try_join_all(confirmations).await.unwrap().len() as u64;
        wait_for_value("the counts", count, async || {
            self.bus.skipped(&self.name).count().await.unwrap()
        })
        .await;
    }

    pub async fn fetch_status(&self) -> EndpointStatus {
        self.bus.operator().status(&self.name).await.unwrap()
    }

    /// Waits for exactly this many waiting, failed and skipped messages.
    pub async fn wait_for_counts(&self, counts: [u64; 3]) {
        let (bus, name) = (&self.bus, &self.name);
        let (errors, skipped) = (bus.errors(name), bus.skipped(name));
        let read = async || tokio::try_join!(bus.waiting(name), errors.count(), skipped.count());
        wait_for_value("the counts", counts, async || read().await.unwrap().into()).await;
    }
}

/// Builds a charge that every handler accepts, with the id `m{n}`.
pub fn build_envelope(n: u32) -> Envelope {
    Envelope {
        id: Some(format!("m{n}").into()),
        message_type: Some(Charge::NAME.into()),
        body: format!(r#"{{"n":{n}}}"#).into(),
        ..Envelope::default()
    }
}

/// Generates a test per broker for each case, which takes a [`CliFixture`].
macro_rules! on_every_broker {
    ($($case:ident),+ $(,)?) => {
        $crate::cli::fixture::on_every_broker!(@on rabbitmq, #[ignore = "needs RabbitMQ"] [$($case)+]);
        $crate::cli::fixture::on_every_broker!(@on kafka, #[ignore = "needs Kafka"] [$($case)+]);
        $crate::cli::fixture::on_every_broker!(@on asb, #[cfg(test)] [$($case)+]);
    };
    (@on $server:ident, #[$attribute:meta] [$($case:ident)+]) => {
        mod $server {$(
            #[tokio::test(flavor = "multi_thread")]
            #[$attribute]
            async fn $case() {
                let url = $crate::servers::$server::get_shared_url().await;
                $crate::cli::fixture::CliFixture::run_case(url, super::$case).await;
            }
        )+}
    };
}
pub(super) use on_every_broker;
