//! A separate client of the namespace, which shares no code with the transport.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, SystemTime},
};

use fe2o3_amqp::{
    Connection, Receiver, Sender, Session,
    connection::ConnectionHandle,
    link::CreditMode,
    session::SessionHandle,
    types::{
        messaging::{Body, Data, Message, Properties},
        primitives::Value,
    },
};
use surebus::MessageId;

use super::support::{DedicatedServer, Rights};

pub type RawMessage = Message<Body<Value>>;

pub struct RawClient {
    session: SessionHandle<()>,
    _connection: ConnectionHandle<()>,
}

impl RawClient {
    pub async fn connect(server: &DedicatedServer) -> Self {
        let socket = tokio::net::TcpStream::connect(("127.0.0.1", server.ports().amqp)).await;
        let builder = Connection::builder().container_id("raw");
        let builder = builder.sasl_profile(("RootManageSharedAccessKey", "SAS_KEY_VALUE"));
        let mut connection = builder.open_with_stream(socket.unwrap()).await.unwrap();
        Self { session: Session::begin(&mut connection).await.unwrap(), _connection: connection }
    }

    pub async fn send(&mut self, path: &str, messages: impl IntoIterator<Item = RawMessage>) {
        let mut sender = Sender::attach(&mut self.session, generate_id(), path).await.unwrap();
        for message in messages {
            let outcome = sender.send(message).await.unwrap();
            assert!(outcome.is_accepted(), "{outcome:?}");
        }
        sender.close().await.unwrap();
    }

    /// Locks the first message of `path`, until the returned receiver is dropped.
    pub async fn lock(&mut self, path: &str) -> (RawMessage, Receiver) {
        let builder = Receiver::builder().name(generate_id()).source(path).auto_accept(false);
        let attached = builder.credit_mode(CreditMode::Manual).attach(&mut self.session).await;
        let mut receiver = attached.unwrap();
        receiver.set_credit(1).await.unwrap();
        let delivery = tokio::time::timeout(Duration::from_secs(90), receiver.recv()).await;
        (delivery.unwrap().unwrap().into_message(), receiver)
    }
}

fn generate_id() -> String {
    MessageId::fresh().to_string()
}

pub fn build_raw_message(subject: &str, body: impl Into<Vec<u8>>) -> RawMessage {
    let properties = Properties::builder().message_id(generate_id()).subject(subject);
    let body = Body::Data(vec![Data(body.into().into())].into());
    Message::builder().properties(properties.build()).body(body).build()
}

/// Creates a `Queue`, a `Topic` or a `Subscription` with these XML fields, as an operator would.
pub fn create_entity(server: &DedicatedServer, kind: &str, path: &str, fields: &str) {
    let response = send_request(server, "PUT", path, "", &build_entry(kind, fields));
    assert!(response.starts_with("HTTP/1.1 201"), "{response}");
}

/// Replaces all settings of the entity at `path` with these XML fields.
pub fn update_entity(server: &DedicatedServer, kind: &str, path: &str, fields: &str) {
    let response = send_request(server, "PUT", path, "If-Match: *\r\n", &build_entry(kind, fields));
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
}

pub fn delete_default_rule(server: &DedicatedServer, subscription: &str) {
    let response =
        send_request(server, "DELETE", &format!("{subscription}/rules/$Default"), "", "");
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
}

/// The text of the first element `field` in the description at `path`.
pub fn get_field(server: &DedicatedServer, path: &str, field: &str) -> Option<String> {
    let response = send_request(server, "GET", path, "", "");
    Some(response.split_once(&format!("<{field}>"))?.1.split_once('<')?.0.to_owned())
}

fn build_entry(kind: &str, fields: &str) -> String {
    format!(
        "<entry xmlns='http://www.w3.org/2005/Atom'><content type='application/xml'>\
         <{kind}Description xmlns='http://schemas.microsoft.com/netservices/2010/10/servicebus/connect'>\
         {fields}</{kind}Description></content></entry>"
    )
}

fn send_request(
    server: &DedicatedServer,
    method: &str,
    path: &str,
    headers: &str,
    body: &str,
) -> String {
    server.allow_bearer("operator", Rights::MANAGE, SystemTime::now() + Duration::from_secs(600));
    let mut socket = TcpStream::connect(("127.0.0.1", server.ports().http)).unwrap();
    let request = format!(
        "{method} /{path}?api-version=2021-05 HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\
         Authorization: Bearer operator\r\nServiceBusSupplementaryAuthorization: Bearer operator\r\n\
         {headers}Content-Type: application/atom+xml\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    response
}
