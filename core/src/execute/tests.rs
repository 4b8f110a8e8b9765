//! The steps, on a set of several messages.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    EndpointStores, Executor, HandlerResult, Input, Source, member::Member, run::execute_handler,
};
use crate::{
    Context, Endpoint, Handler, Inbox, Json, MemoryStore, Message, Tx,
    broker::Broker,
    claim_check::ClaimCheckStage,
    endpoint::EndpointConfig,
    flow::{FlowControl, WorkQueue},
    inbox::{InboxClient, TransactionLimits},
    message::encode_message,
    observe::{HealthRegistry, Telemetry},
    runtime::Supervisor,
    send::{MessagePreparer, Producer},
    transport::*,
};

#[derive(serde::Serialize, serde::Deserialize)]
struct Order;

impl Message for Order {
    const NAME: &'static str = "order";
    type Codec = Json;
}

/// The handlers here send nothing, so no step may call the transport.
struct UnusedTransport;

#[async_trait]
impl Transport for UnusedTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new("unused", Limits::new(1 << 20, 1 << 16))
    }

    fn status(&self) -> watch::Receiver<Status> {
        unreachable!()
    }

    async fn connect(&self) -> Result<(), TransportError> {
        unreachable!()
    }

    fn admin(&self) -> &dyn TransportAdmin {
        unreachable!()
    }

    async fn send(&self, _: &Outgoing) -> Result<Confirmation, TransportError> {
        unreachable!()
    }

    async fn cancel_scheduled(&self, _: &Route, _: u64) -> Result<(), TransportError> {
        unreachable!()
    }

    async fn open_receiver(&self, _: &EndpointSpec) -> Result<Box<dyn Receiver>, TransportError> {
        unreachable!()
    }

    async fn open_attached_receiver(&self, _: &str) -> Result<Box<dyn Receiver>, TransportError> {
        unreachable!()
    }

    async fn open_reply_receiver(
        &self,
        _: Provisioning,
    ) -> Result<Box<dyn ReplyReceiver>, TransportError> {
        unreachable!()
    }

    fn is_reply_address(&self, _: &str) -> bool {
        unreachable!()
    }

    async fn close(&self) {}
}

/// An executor with an inbox, for `handler` alone.
fn build_executor(handler: Handler) -> Executor {
    let (supervisor, mut capabilities) = (Supervisor::default(), UnusedTransport.capabilities());
    let telemetry = Arc::new(Telemetry::new(None));
    let definition = Endpoint::new("orders").handler(handler).with_state(&Arc::new(()));
    let config = Arc::new(EndpointConfig::new(definition, &capabilities).unwrap());
    let producer = Arc::new(Producer {
        claim_check: ClaimCheckStage::new(None, &mut capabilities.limits, &telemetry, &supervisor)
            .unwrap(),
        preparer: MessagePreparer::new(capabilities.clone(), Arc::clone(&telemetry)),
        broker: Arc::new(Broker::new(
            Arc::new(UnusedTransport),
            capabilities,
            Provisioning::Create,
        )),
        scheduler: None,
        telemetry,
        send_timeout: Duration::from_secs(1),
    });
    let reporter = HealthRegistry::new(std::iter::empty()).create_reporter(config.name());
    let flow = Arc::new(FlowControl::new(WorkQueue::new(false, 1), None, Arc::clone(&reporter)));
    let stores = EndpointStores {
        inbox: Some(InboxClient::new(Inbox::new(MemoryStore::new()), &supervisor).unwrap()),
        outbox: None,
        transaction_limits: &mut TransactionLimits::default(),
    };
    let shutdown = supervisor.shutdown().clone();
    Executor::new(config, stores, producer, reporter, flow, Arc::default(), shutdown).unwrap()
}

/// Executes one set with these message ids, and names the result of each message.
async fn execute_set(executor: &Executor, ids: &[&str]) -> Vec<&'static str> {
    let build_envelope =
        |id: &&str| Envelope { id: Some((*id).into()), ..encode_message(&Order).unwrap() };
    let envelopes: Vec<_> = ids.iter().map(build_envelope).map(Arc::new).collect();
    let build_input =
        |envelope| Input { envelope, redelivery_count: 0, delivery: None, payload: None };
    let mut members: Vec<_> = envelopes.iter().map(build_input).map(Member::new).collect();
    execute_handler(executor, 0, Source::for_dispatch(), true, &mut members).await;
    let name_result = |result| match result {
        HandlerResult::Done => "done",
        HandlerResult::Duplicate => "duplicate",
        HandlerResult::Failed(_) => "failed",
        HandlerResult::Busy(_) | HandlerResult::Interrupted { .. } => "unfinished",
    };
    members.into_iter().map(Member::into_result).map(name_result).collect()
}

#[tokio::test]
async fn each_message_of_a_set_is_deduplicated_separately_with_a_lease_or_a_transaction() {
    for is_transactional in [false, true] {
        let handled_ids = Arc::new(Mutex::new(Vec::new()));
        let record_id = {
            let handled_ids = Arc::clone(&handled_ids);
            move |ctx: Context| {
                handled_ids.lock().push(ctx.message_id().to_owned());
                std::future::ready(Ok(()))
            }
        };
        let executor = build_executor(if is_transactional {
            Handler::transactional("book", move |_: Order, ctx: Context, _: Tx<MemoryStore>| {
                record_id(ctx)
            })
        } else {
            Handler::new("book", move |_: Order, ctx: Context| record_id(ctx))
        });

        assert_eq!(execute_set(&executor, &["a"]).await, ["done"]);
        assert_eq!(execute_set(&executor, &["a", "b"]).await, ["duplicate", "done"]);
        assert_eq!(
            execute_set(&executor, &["b", "c", "a"]).await,
            ["duplicate", "done", "duplicate"]
        );
        assert_eq!(execute_set(&executor, &["a", "c"]).await, ["duplicate", "duplicate"]);
        // A handler of one message fails for a larger set, and nothing is recorded as done.
        assert_eq!(
            execute_set(&executor, &["d", "a", "e"]).await,
            ["failed", "duplicate", "failed"]
        );
        assert_eq!(execute_set(&executor, &["d"]).await, ["done"]);
        assert_eq!(*handled_ids.lock(), ["a", "b", "c", "d"]);
    }
}
