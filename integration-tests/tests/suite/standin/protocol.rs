//! Tests of the stand-in in plain AMQP, for operations that Microsoft's Python SDK cannot send.

use std::io::Write;
use std::time::Duration;

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::link::receiver::CreditMode;
use fe2o3_amqp::session::{self, SessionHandle};
use fe2o3_amqp::types::definitions::{Error, ErrorCondition, Fields, SessionError};
use fe2o3_amqp::types::messaging::{ApplicationProperties, Message, Modified, Properties};
use fe2o3_amqp::types::primitives::{Array, SimpleValue, Value};
use fe2o3_amqp::{Connection, Delivery, Receiver, Sender, Session};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::servers::asb::DedicatedServer;

const TIMEOUT: Duration = Duration::from_secs(60);

/// A server with the queue `q`, and a connection to it.
struct Client {
    session: SessionHandle<()>,
    connection: ConnectionHandle<()>,
    /// A second handle of the connection's socket, for frames that the client cannot be made to send.
    raw_socket: std::net::TcpStream,
    server: DedicatedServer,
}

impl Client {
    async fn start() -> Self {
        let server = DedicatedServer::start();
        server.create_queue("q");
        let raw_socket = std::net::TcpStream::connect(("127.0.0.1", server.ports().amqp)).unwrap();
        raw_socket.set_nonblocking(true).unwrap();
        raw_socket.set_nodelay(true).unwrap();
        let socket = TcpStream::from_std(raw_socket.try_clone().unwrap()).unwrap();
        let mut connection = Connection::builder()
            .container_id("test")
            .sasl_profile(("RootManageSharedAccessKey", "SAS_KEY_VALUE"))
            .open_with_stream(socket)
            .await
            .unwrap();
        let session = Session::begin(&mut connection).await.unwrap();
        Self { session, connection, raw_socket, server }
    }

    async fn send(&mut self, count: u32) {
        let mut sender =
            Sender::attach(&mut self.session, generate_link_name(), "q").await.unwrap();
        let mut outcomes = Vec::new();
        for number in 0..count {
            outcomes.push(timeout(TIMEOUT, sender.send_batchable(number)).await.unwrap().unwrap());
        }
        for outcome in outcomes {
            assert!(timeout(TIMEOUT, outcome).await.unwrap().unwrap().is_accepted());
        }
        sender.close().await.unwrap();
    }

    async fn attach_receiver(&mut self, address: &str, credit: CreditMode) -> Receiver {
        let builder = Receiver::builder().name(generate_link_name()).source(address).target("back");
        builder.credit_mode(credit).auto_accept(false).attach(&mut self.session).await.unwrap()
    }

    /// Sends a `$management` request, and returns its status code. The server has processed all
    /// earlier frames by then.
    async fn send_request(&mut self, operation: &str, arguments: &[(&str, Value)]) -> SimpleValue {
        let node = "q/$management";
        let mut replies = self.attach_receiver(node, CreditMode::Auto(1)).await;
        let mut sender =
            Sender::attach(&mut self.session, generate_link_name(), node).await.unwrap();
        let arguments = arguments.iter().map(|(name, value)| ((*name).into(), value.clone()));
        let operation = ApplicationProperties::builder().insert("operation", operation);
        let request = Message::builder()
            .properties(Properties::builder().message_id(1).reply_to("back").build())
            .application_properties(operation.build())
            .value(Value::Map(arguments.collect()));
        assert!(sender.send(request.build()).await.unwrap().is_accepted());
        let status = get_property(&receive_next(&mut replies).await, "statusCode").unwrap();
        replies.close().await.unwrap();
        sender.close().await.unwrap();
        status
    }

    async fn wait_for_round_trip(&mut self) {
        self.send_request("nothing", &[]).await;
    }
}

fn generate_link_name() -> String {
    fastrand::u64(..).to_string()
}

async fn receive_next(receiver: &mut Receiver) -> Delivery<Value> {
    timeout(TIMEOUT, receiver.recv()).await.unwrap().unwrap()
}

fn get_property(delivery: &Delivery<Value>, name: &str) -> Option<SimpleValue> {
    delivery.message().application_properties.as_ref()?.get(name).cloned()
}

fn get_delivery_count(delivery: &Delivery<Value>) -> u32 {
    delivery.message().header.as_ref().unwrap().delivery_count
}

fn get_lock_tokens(delivery: &Delivery<Value>) -> (&'static str, Value) {
    let annotations = delivery.message().delivery_annotations.as_ref().unwrap();
    ("lock-tokens", Value::Array(annotations.values().cloned().collect()))
}

fn build_fields(name: &str, value: &str) -> Fields {
    [(name.into(), value.into())].into_iter().collect()
}

#[tokio::test]
async fn order_is_kept_beyond_the_session_window_and_link_credit() {
    let (mut client, count) = (Client::start().await, 6000);
    client.send(count).await;
    let mut receiver = client.attach_receiver("q", CreditMode::Auto(500)).await;
    for number in 0..count {
        let delivery = receive_next(&mut receiver).await;
        assert_eq!(delivery.body(), &Value::Uint(number));
        receiver.accept(&delivery).await.unwrap();
    }
    receiver.close().await.unwrap();
    assert_eq!(client.server.counts("q").unwrap().active, 0);
}

#[tokio::test]
async fn credit_limits_deliveries_and_a_drain_consumes_it() {
    let mut client = Client::start().await;
    client.send(3).await;
    let mut receiver = client.attach_receiver("q", CreditMode::Manual).await;
    receiver.set_credit(2).await.unwrap();
    receive_next(&mut receiver).await;
    receive_next(&mut receiver).await;
    client.wait_for_round_trip().await;
    assert_eq!(client.server.activity().deliveries, 2);

    receiver.set_credit(10).await.unwrap();
    receive_next(&mut receiver).await;
    receiver.drain().await.unwrap();
    client.wait_for_round_trip().await;
    client.send(1).await;
    client.wait_for_round_trip().await;
    assert_eq!(client.server.activity().deliveries, 3);

    receiver.set_credit(1).await.unwrap();
    assert_eq!(receive_next(&mut receiver).await.body(), &Value::Uint(0));
}

#[tokio::test]
async fn a_release_is_not_counted_and_other_settlements_can_set_properties() {
    let mut client = Client::start().await;
    client.send(1).await;
    let mut receiver = client.attach_receiver("q", CreditMode::Auto(10)).await;
    let delivery = receive_next(&mut receiver).await;
    receiver.release(&delivery).await.unwrap();

    let delivery = receive_next(&mut receiver).await;
    assert_eq!(get_delivery_count(&delivery), 0);
    let message_annotations = Some(build_fields("link", "abandoned"));
    let abandon = Modified { delivery_failed: None, undeliverable_here: None, message_annotations };
    receiver.modify(&delivery, abandon).await.unwrap();

    let changes = Value::Map([("node".into(), "abandoned".into())].into_iter().collect());
    let arguments = [
        get_lock_tokens(&receive_next(&mut receiver).await),
        ("disposition-status", "abandoned".into()),
        ("properties-to-modify", changes),
    ];
    assert_eq!(
        client.send_request("com.microsoft:update-disposition", &arguments).await,
        200.into()
    );

    let delivery = receive_next(&mut receiver).await;
    assert_eq!(get_delivery_count(&delivery), 2);
    let condition = ErrorCondition::Custom("com.microsoft:dead-letter".into());
    let error = Error::new(condition, None, Some(build_fields("last", "parked")));
    receiver.reject(&delivery, error).await.unwrap();

    let dead =
        receive_next(&mut client.attach_receiver("q/$DeadLetterQueue", CreditMode::Auto(1)).await)
            .await;
    for (name, value) in [("link", "abandoned"), ("node", "abandoned"), ("last", "parked")] {
        assert_eq!(get_property(&dead, name), Some(value.into()));
    }
}

#[tokio::test]
async fn an_orphaned_lock_hides_its_message_but_cannot_be_renewed() {
    let mut client = Client::start().await;
    client.server.keep_orphaned_locks(true);
    client.send(1).await;
    let mut receiver = client.attach_receiver("q", CreditMode::Auto(1)).await;
    let tokens = [get_lock_tokens(&receive_next(&mut receiver).await)];
    assert_eq!(client.send_request("com.microsoft:renew-lock", &tokens).await, 200.into());
    receiver.close().await.unwrap();
    assert_eq!(client.send_request("com.microsoft:renew-lock", &tokens).await, 410.into());
    assert_eq!(client.server.counts("q").unwrap().locked, 1);
}

#[tokio::test]
async fn an_unknown_operation_or_a_wrong_type_is_refused() {
    let mut client = Client::start().await;
    assert_eq!(client.send_request("com.microsoft:guess", &[]).await, 501.into());
    let numbers = vec![Value::Long(1)];
    let (list, array) = (Value::List(numbers.clone()), Value::Array(Array(numbers)));
    for (numbers, status) in [(list, 400), (array, 404)] {
        let arguments = [("sequence-numbers", numbers)];
        let actual_status =
            client.send_request("com.microsoft:cancel-scheduled-message", &arguments).await;
        assert_eq!(actual_status, status.into());
    }
}

#[tokio::test]
async fn a_frame_for_an_unattached_handle_ends_its_session_but_not_its_connection() {
    // Each is a descriptor and a list. Handle 9 is not attached.
    let transfer: &[u8] = &[0, 0x53, 0x14, 0xc0, 3, 1, 0x52, 9];
    let flow: &[u8] = &[0, 0x53, 0x13, 0xc0, 9, 5, 0x43, 0x52, 100, 0x43, 0x52, 100, 0x52, 9];
    for performative in [transfer, flow] {
        let mut client = Client::start().await;
        let channel_0_header = [0, 0, 0, 8 + performative.len() as u8, 2, 0, 0, 0];
        // The second frame arrives after the server's `end`, and must be discarded.
        let frames = [&channel_0_header, performative].concat().repeat(2);
        client.raw_socket.write_all(&frames).unwrap();
        let result = timeout(TIMEOUT, client.session.on_end()).await.unwrap();
        let Err(session::Error::RemoteEndedWithError(error)) = result else { panic!("{result:?}") };
        assert_eq!(error.condition, SessionError::UnattachedHandle.into());

        client.session = Session::begin(&mut client.connection).await.unwrap();
        client.send(1).await;
        assert_eq!(client.server.counts("q").unwrap().active, 1);
    }
}
