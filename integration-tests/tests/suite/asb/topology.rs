//! The creation of entities, and the validation of existing ones.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
};

use serde_json::{Map, Value, json};
use surebus::transport::{EndpointSpec, Name, Provisioning, Topology, Transport};

use super::{
    raw::{RawClient, build_raw_message, create_entity},
    support::*,
};
use crate::examples::run_python_client;

#[tokio::test(flavor = "multi_thread")]
async fn instances_that_start_concurrently_create_the_topology_once_and_miss_no_publish() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let url = server.url();
    let buses = futures_util::future::join_all(
        (0..4).map(|_| start_consumer(&url, build_endpoint(calls.succeeding_handler()))),
    )
    .await;
    buses[0].publish(&Job(1)).await.unwrap();
    calls.wait_for_count(1).await;

    let mut entities = server.entities();
    entities.sort();
    let expected =
        ["job", "job/subscriptions/work", "work", "work_fault", "work_skipped", "work_suspect"];
    assert_eq!(entities, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entity_that_would_lose_messages_or_is_of_another_kind_fails_start_up_by_name() {
    let cases = [
        (
            "Queue",
            "work",
            "<DefaultMessageTimeToLive>P14D</DefaultMessageTimeToLive>",
            "DeadLetteringOnMessageExpiration",
        ),
        ("Queue", "work_skipped", "<AutoDeleteOnIdle>PT1H</AutoDeleteOnIdle>", "AutoDeleteOnIdle"),
        ("Queue", "work", "<RequiresSession>true</RequiresSession>", "sessions"),
        ("Topic", "job", "<AutoDeleteOnIdle>PT1H</AutoDeleteOnIdle>", "AutoDeleteOnIdle"),
        ("Topic", "Work", "", "is a topic"),
        ("Queue", "JOB", "", "is a queue"),
        ("Subscription", "job/subscriptions/work", "", "does not forward"),
    ];
    for (kind, path, fields, cause) in cases {
        let server = DedicatedServer::start();
        if kind == "Subscription" {
            create_entity(&server, "Topic", "job", "");
        }
        create_entity(&server, kind, path, fields);
        let builder =
            Bus::builder().endpoint(build_endpoint(CallRecorder::default().succeeding_handler()));
        let error = start_bus(&server.url(), builder).await.unwrap_err();
        assert!(!error.is_outage(), "{error}");
        assert_contains_all(
            error.to_string().to_lowercase(),
            &[&path.to_lowercase(), &cause.to_lowercase()],
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_send_to_an_endpoint_is_refused_if_a_topic_has_its_name() {
    let server = DedicatedServer::start();
    create_entity(&server, "Topic", WORK, "");
    let bus = start_bus(&server.url(), Bus::builder()).await.unwrap();
    let error = bus.send(WORK, &Job(1)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
    assert_contains_all(error, &["is a topic"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn endpoints_whose_long_names_share_a_prefix_each_receive_a_publish() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let endpoint = |last| {
        Endpoint::new(format!("{}{last}", "a".repeat(159))).handler(calls.succeeding_handler())
    };
    let bus =
        start_bus(&server.url(), Bus::builder().endpoint(endpoint(1)).endpoint(endpoint(2))).await;
    bus.as_ref().unwrap().publish(&Job(1)).await.unwrap();
    calls.wait_for_count(2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_attached_topic_is_consumed_under_its_own_spelling_or_refused_at_start_up() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let attached =
        |topic| Bus::builder().endpoint(build_endpoint(calls.succeeding_handler()).attach(topic));
    for (topic, cause) in
        [("JOB", "ignores case"), ("a b?", "cannot name"), ("Erp/Jobs_V2", "does not exist")]
    {
        assert_contains_all(
            start_bus(&server.url(), attached(topic)).await.unwrap_err(),
            &[topic, cause],
        );
    }
    create_entity(&server, "Topic", "Erp/Jobs_V2", "");
    let _bus = start_bus(&server.url(), attached("Erp/Jobs_V2")).await.unwrap();
    RawClient::connect(&server).await.send("Erp/Jobs_V2", [build_raw_message("job", "1")]).await;
    calls.wait_for_count(1).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Python"]
async fn management_requests_equal_those_of_microsofts_sdk() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (recorder, recorded)) = (listener.local_addr().unwrap(), mpsc::channel());
    thread::spawn(move || {
        listener.incoming().flatten().try_for_each(|socket| recorder.send(handle_request(socket)))
    });
    let transport = ServiceBus::from_url(&format!(
        "sb://k:v@{address}?use_development_emulator=true&management_endpoint=http://{address}\
         &lock_duration=90&duplicate_detection=26h&max_size_in_megabytes=2048&max_message_size=4194304"
    ));
    let spec =
        EndpointSpec::new(Name::new(WORK).unwrap(), [Name::new("job").unwrap()].into(), true);
    transport
        .unwrap()
        .admin()
        .provision(&Topology::from_endpoints(vec![spec]), Provisioning::Create)
        .await
        .unwrap();

    // Each of the six entities takes a `GET` and a `PUT`.
    let puts: Vec<_> = recorded.iter().take(12).flatten().collect();
    let compared =
        run_python_client("asb_requests.py", &[&address.to_string(), &json!(puts).to_string()])
            .await;
    assert_eq!(compared.len(), 6);
}

/// Responds with 201 to a `PUT` and with 404 to anything else. Returns the request if it is a
/// `PUT`.
fn handle_request(socket: TcpStream) -> Option<Value> {
    let mut reader = BufReader::new(&socket);
    let mut head = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let request_line = head.next().unwrap();
    let header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_owned(), value.into()));
    let headers: Map<_, _> = head.filter_map(header).collect();
    let length =
        headers.get("content-length").map_or(0, |value| value.as_str().unwrap().parse().unwrap());
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body).unwrap();

    let target = request_line.strip_prefix("PUT ").and_then(|rest| rest.split(' ').next());
    let status = if target.is_some() { "201 Created" } else { "404 Not Found" };
    write!(&socket, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").unwrap();
    target.map(|target| json!([target, headers, body]))
}
