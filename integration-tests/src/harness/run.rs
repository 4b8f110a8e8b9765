//! Runs one case, and cleans up after it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::future::LocalBoxFuture;
use surebus::{Capability, transport::Transport};
use tokio::{runtime::Builder, time::timeout};
use tracing::dispatcher::set_default;

use super::{
    FaultyTransport, TestContext, context::TransportFactory, logs::Logs, scope::Scope, with_timeout,
};

/// The slowest case starts 100 consumers in sequence.
const CASE_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// A case, for [`run`].
pub struct Case(pub(crate) fn(&TestContext) -> LocalBoxFuture<'_, ()>);

/// Runs `case`. `broker` resolves to a function that creates a new transport on each call.
pub fn run<T: Transport>(
    case: Case,
    declared_unsupported: &'static [Capability],
    broker: impl Future<Output = impl Fn() -> T + Send + Sync + 'static>,
) {
    // An in-process broker may run on this runtime. The case has its own, which is dropped before the
    // cleanup, so that a bus that is still running cannot provision the removed topology again.
    let broker_runtime = new_runtime_builder().build().unwrap();
    let new_transport = broker_runtime.block_on(broker);
    let scope = Arc::new(Scope::new());
    let transport_factory: TransportFactory = {
        let scope = Arc::clone(&scope);
        Arc::new(move || FaultyTransport::new(Arc::new(new_transport()), Arc::clone(&scope)))
    };

    let logs = Logs::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        run_case(&case, &transport_factory, &scope, &logs, declared_unsupported)
    }));
    let removed = broker_runtime.block_on(with_timeout("the removal of the topology", async {
        let transport = transport_factory();
        transport.connect().await?;
        let removed = transport.admin().remove_topology(&scope.provisioned()).await;
        transport.close().await;
        removed
    }));
    if let Err(panic) = outcome {
        eprintln!("The case logged:\n{}", logs.text());
        resume_unwind(panic);
    }
    removed.expect("failed to remove the case's topology");
}

fn run_case(
    case: &Case,
    transport_factory: &TransportFactory,
    scope: &Arc<Scope>,
    logs: &Logs,
    declared_unsupported: &'static [Capability],
) {
    let dispatch = logs.dispatch.clone();
    let _logging = set_default(&dispatch);
    let install_dispatch = move || std::mem::forget(set_default(&dispatch));
    new_runtime_builder().on_thread_start(install_dispatch).build().unwrap().block_on(async {
        let test = TestContext::new(
            Arc::clone(transport_factory),
            Arc::clone(scope),
            logs.clone(),
            declared_unsupported,
        )
        .await;
        timeout(CASE_TIMEOUT, case.0(&test)).await.expect("the case exceeded `CASE_TIMEOUT`");
        test.close().await;
    });
}

fn new_runtime_builder() -> Builder {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).enable_all();
    builder
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use surebus::{
        Bus, Endpoint,
        transport::{Provisioning, Topology},
    };
    use surebus_transport_memory::Memory;

    use super::*;
    use crate::harness::{Calls, Job, Latch, MAIN, job};

    #[test]
    fn a_case_that_fails_with_its_bus_running_leaves_nothing_on_the_broker() {
        static PROVISIONED: OnceLock<Topology> = OnceLock::new();
        let case = Case(|test| {
            Box::pin(async {
                let handler = Calls::<Job>::new().succeeding_handler("work");
                let _bus = test.start_endpoint(Endpoint::new(MAIN).handler(handler)).await;
                PROVISIONED.set(test.scope.topology(&test.topology())).unwrap();
                panic!("the case fails");
            })
        });
        let broker = Memory::new();
        let shared = broker.clone();
        catch_unwind(AssertUnwindSafe(|| run(case, &[], async { move || shared.clone() })))
            .unwrap_err();

        let (runtime, provisioned) =
            (new_runtime_builder().build().unwrap(), PROVISIONED.get().unwrap());
        let verify = |part| runtime.block_on(broker.admin().provision(&part, Provisioning::Verify));
        verify(Topology::from_topics(provisioned.topics.clone())).unwrap_err();
        let endpoint = &provisioned.endpoints[0].name;
        runtime.block_on(broker.admin().count_delayed(endpoint)).unwrap_err();
    }

    #[test]
    #[should_panic(expected = "the case expects 0 drain timeouts")]
    fn a_shutdown_error_that_the_case_ignores_fails_it() {
        let case = Case(|test| {
            Box::pin(async {
                let calls = Calls::<Job>::new();
                let handler = calls.blocking_handler("work", &Latch::default());
                let builder = Bus::builder().endpoint(Endpoint::new(MAIN).handler(handler));
                let bus = test.start_bus(builder.drain_timeout(Duration::ZERO)).await.unwrap();
                bus.send(MAIN, &job(0)).await.unwrap();
                calls.wait_for_count(1).await;
            })
        });
        let broker = Memory::new();
        run(case, &[], async { move || broker.clone() });
    }
}
