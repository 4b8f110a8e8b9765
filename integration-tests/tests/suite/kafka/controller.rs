//! The loss of the controller. librdkafka's mock cluster has no controller, so this file simulates
//! one.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
};

use rdkafka::mocking::MockCluster;
use surebus::transport::{Name, Topology, Transport};
use surebus_transport_kafka::Kafka;

const METADATA: u8 = 3;
const API_VERSIONS: u8 = 18;
const DELETE_TOPICS: u8 = 20;

/// Starts a server that calls `serve` with each connection and its own port. Returns that port.
fn spawn_server(serve: impl Fn(TcpStream, u16) + Copy + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || serve(client, port));
        }
    });
    port
}

/// A Metadata response of version 1, with no topics. The last of `ports` is the controller's.
fn build_metadata_response(ports: &[u16]) -> Vec<u8> {
    let count = u32::try_from(ports.len()).unwrap().to_be_bytes();
    let encode_node = |(id, port): (u32, &u16)| {
        [&id.to_be_bytes()[..], b"\0\x09127.0.0.1\0\0", &port.to_be_bytes(), b"\xff\xff"].concat()
    };
    [&count[..], &Vec::from_iter((1..).zip(ports).flat_map(encode_node)), &count, &[0; 4]].concat()
}

/// Simulates a node that names the dead node as the controller in its first Metadata response only.
fn serve_surviving_node(mut client: TcpStream, own_port: u16, dead_port: u16) -> io::Result<()> {
    let mut has_named_dead_controller = false;
    loop {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut request = vec![0; u32::from_be_bytes(length) as usize];
        client.read_exact(&mut request)?;
        let body = match request[1] {
            API_VERSIONS => {
                let encode_api_version = |key| [0, key, 0, 1, 0, 1, 0];
                [
                    &[0, 0, 3][..],
                    &encode_api_version(METADATA),
                    &encode_api_version(DELETE_TOPICS),
                    &[0; 5],
                ]
                .concat()
            }
            METADATA if std::mem::replace(&mut has_named_dead_controller, true) => {
                build_metadata_response(&[own_port])
            }
            METADATA => build_metadata_response(&[own_port, dead_port]),
            // No throttle time, and no topic errors.
            DELETE_TOPICS => vec![0; 8],
            key => panic!("request {key} was not offered"),
        };
        let length = u32::try_from(4 + body.len()).unwrap().to_be_bytes();
        client.write_all(&[&length, &request[4..8], &body].concat())?;
    }
}

#[tokio::test]
async fn a_request_for_a_dead_controller_goes_to_the_next_one() {
    let dead_port = spawn_server(|client, _| drop(client));
    let survivor_port = spawn_server(move |client, own_port| {
        drop(serve_surviving_node(client, own_port, dead_port))
    });
    let brokers = MockCluster::new(1).unwrap();
    let kafka = Kafka::from_url(&format!("kafka://{}", brokers.bootstrap_servers())).unwrap();
    let kafka = kafka.administered_through(&format!("kafka://127.0.0.1:{survivor_port}")).unwrap();
    kafka.connect().await.unwrap();

    let topology = Topology::from_topics([Name::new("gone").unwrap()]);
    kafka.admin().remove_topology(&topology).await.unwrap();
}
