//! Simulates a process crash.

use surebus::{Bus, Endpoint};
use tokio::{runtime::Builder, task::spawn_blocking};
use tracing::dispatcher;

use super::{FaultyTransport, Latch, with_timeout};

/// Runs `endpoint` on a runtime of its own, and drops that runtime when `kill_signal` opens. No task
/// is polled again, so nothing is drained, settled or sent.
///
/// If `shutdown_signal` opens first, the bus is shut down gracefully.
pub(super) async fn run_until_killed(
    new_transport: impl FnOnce() -> FaultyTransport + Send + 'static,
    endpoint: Endpoint,
    kill_signal: Latch,
    shutdown_signal: Latch,
) {
    let logs = dispatcher::get_default(Clone::clone);
    let instance = spawn_blocking(move || {
        let _logging = dispatcher::set_default(&logs);
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let bus = runtime.block_on(with_timeout("the kill or shutdown signal", async {
            let bus = Bus::builder().endpoint(endpoint).start(new_transport()).await.unwrap();
            tokio::select! {
                biased;
                () = kill_signal.opened() => {}
                stopped = bus.run_until(shutdown_signal.opened()) => stopped.unwrap(),
            }
            bus
        }));
        // Dropping the bus before the runtime would start a graceful shutdown.
        drop(runtime);
        drop(bus);
    });
    instance.await.unwrap();
}
