//! The reply queue.

use serde::{Deserialize, Serialize};
use surebus::RequestError;

use super::support::*;

#[derive(Clone, Debug, Serialize, Deserialize, Message)]
#[message(name = "echo", response = Job)]
struct Echo(u32);

async fn start_responder(server: &DedicatedServer) -> Bus {
    let echo = Handler::responder("echo", async |Echo(number), _: Context| Ok(Job(number)));
    start_consumer(&server.url(), build_endpoint(echo)).await
}

async fn send_request(bus: &Bus, number: u32) -> Result<Job, RequestError<Echo>> {
    bus.request_with(WORK, &Echo(number), SendOptions::new(), Duration::from_secs(20)).await
}

fn list_reply_queues(server: &DedicatedServer) -> Vec<String> {
    server.entities().into_iter().filter(|name| name.ends_with("_reply")).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_work_again_after_every_connection_drops_or_the_reply_queue_is_deleted() {
    let server = DedicatedServer::start();
    let (_responder, bus) = (start_responder(&server).await, start_producer(&server.url()).await);
    assert_eq!(send_request(&bus, 1).await.unwrap(), Job(1));
    let queues = list_reply_queues(&server);

    server.drop_connections();
    wait_for_value("a reply", true, async || {
        send_request(&bus, 2).await.is_ok_and(|reply| reply == Job(2))
    })
    .await;
    assert!(server.delete(&queues[0]));
    wait_until("the queue to be recreated", || list_reply_queues(&server) == queues).await;
    wait_for_value("a reply", true, async || {
        send_request(&bus, 3).await.is_ok_and(|reply| reply == Job(3))
    })
    .await;

    bus.shutdown().await.unwrap();
    assert_eq!(list_reply_queues(&server), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_reply_queue_of_a_disconnected_bus_is_deleted_when_idle() {
    let server = DedicatedServer::start();
    let (proxy, url) = server.start_proxy();
    let (_responder, bus) = (start_responder(&server).await, start_producer(&url).await);
    send_request(&bus, 1).await.unwrap();
    assert_eq!(list_reply_queues(&server).len(), 1);

    proxy.set_black_hole(true);
    server.drop_connections();
    server.shorten_auto_delete(Duration::from_millis(200));
    wait_until("the queue to be deleted", || list_reply_queues(&server).is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_verify_only_bus_needs_a_configured_reply_queue_and_does_not_delete_it() {
    let server = DedicatedServer::start();
    let _responder = start_responder(&server).await;
    let start_verify_only = async |settings: &str| {
        let builder = Bus::builder().peer(Peer::new(WORK)).verify_only();
        start_bus(&format!("{}{settings}", server.url()), builder).await.unwrap()
    };
    assert_contains_all(
        send_request(&start_verify_only("").await, 1).await.unwrap_err(),
        &["verifies", "`reply_queue`"],
    );
    let missing = start_verify_only(";ReplyQueue=none_reply").await;
    assert_contains_all(
        send_request(&missing, 1).await.unwrap_err(),
        &["none_reply", "does not exist"],
    );

    server.create_queue("web-1_reply");
    let bus = start_verify_only(";ReplyQueue=web-1_reply").await;
    assert_eq!(send_request(&bus, 2).await.unwrap(), Job(2));
    bus.shutdown().await.unwrap();
    assert_eq!(list_reply_queues(&server), ["web-1_reply"]);
}
