//! Crashes of processes and brokers, refused copies, and the classification of errors.

use std::{process::Command, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rdkafka::{
    mocking::MockCluster,
    producer::DefaultProducerContext,
    types::{RDKafkaApiKey, RDKafkaRespErr},
};
use surebus::{
    Reason,
    prelude::*,
    transport::{Envelope, ErrorKind, Name, Outgoing, Route, Status, Transport, TransportError},
};
use surebus_integration_tests::{wait_for_value, wait_until, with_timeout};
use surebus_transport_kafka::Kafka;
use tokio::time::sleep;

use super::{
    fixture::{Job, KafkaFixture, SHORT_SESSION_TIMEOUT, build_job_record, start_bus},
    raw::Record,
    replies::{assert_echo_reply, build_echo_handler},
};
use crate::{examples::Process, servers::kafka::DedicatedServer};

const POISON_JOB: u32 = 5;

/// If these environment variables are set, the test below runs as its own child process.
const CHILD_URL: &str = "SUREBUS_TEST_CRASH_CHILD_URL";
const CHILD_ENDPOINT: &str = "SUREBUS_TEST_CRASH_CHILD_ENDPOINT";

async fn run_child(url: &str, name: &str) {
    let handler = Handler::new("work", async |job: Job, _: Context| {
        if job.number == POISON_JOB {
            // No destructor runs, and nothing more reaches the broker.
            std::process::exit(86);
        }
        sleep(Duration::from_millis(5)).await;
        println!("\nhandled {}", job.number);
        Ok(())
    });
    let endpoint = Endpoint::new(name).handler(handler).concurrency(8);
    let bus = start_bus(Bus::builder().endpoint(endpoint), url).await.unwrap();
    let is_finished = async || {
        bus.errors(name).count().await.unwrap() > 0 && bus.waiting(name).await.unwrap() == 0
    };
    wait_for_value("an empty queue and a parked message", true, is_finished).await;
    println!("\nfinished");
    bus.run_until(shutdown_signal()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_record_that_crashes_the_process_is_parked_and_later_records_are_not_quarantined() {
    if let (Ok(url), Ok(name)) = (std::env::var(CHILD_URL), std::env::var(CHILD_ENDPOINT)) {
        return run_child(&url, &name).await;
    }
    let fixture = KafkaFixture::new(&format!("partitions=1&{SHORT_SESSION_TIMEOUT}")).await;
    let client = fixture.start_client().await;
    fixture.send_jobs(&client, 0..200).await;
    let mut child_command = Command::new(std::env::current_exe().unwrap());
    child_command.args(["--ignored", "--nocapture", "a_record_that_crashes_the_process"]);
    child_command.env(CHILD_URL, &fixture.url).env(CHILD_ENDPOINT, &fixture.name);

    let mut printed = Vec::new();
    // Three crashes quarantine the record, and three more park it.
    for _ in 0..6 {
        let mut process = Process::start(&mut child_command);
        assert_eq!(process.wait_for_exit().await.code(), Some(86), "{}", process.output());
        printed.extend(process.lines());
    }
    let survivor = Process::start(&mut child_command);
    survivor.wait_for_line("finished").await;
    let is_handled = |number| {
        let line = format!("handled {number}");
        printed.contains(&line) || survivor.lines().contains(&line)
    };
    wait_until("the other jobs", || {
        (0..200).filter(|number| *number != POISON_JOB).all(is_handled)
    })
    .await;

    let parked = client.errors(&fixture.name).browse(&Filter::all()).await.unwrap();
    let parked: Vec<_> = parked
        .iter()
        .map(|message| (message.decode::<Job>().unwrap().number, message.reason()))
        .collect();
    assert_eq!(parked, [(POISON_JOB, Reason::Crashed)]);
    let (_, suspect_count) = fixture.raw.fetch_watermarks(&fixture.topic("_suspect"), 0);
    assert!(suspect_count <= 3 * 8, "{suspect_count} suspects");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn no_commit_passes_a_record_whose_copy_is_refused_and_health_reports_the_cause() {
    let fixture = KafkaFixture::new("partitions=1").await;
    let (bus, errors) = (fixture.start_consumer(fixture.endpoint()).await, fixture.topic("_error"));
    fixture.raw.alter_settings(&errors, &[("max.message.bytes", "100")]).await;
    let undecodable = Record { value: Some(vec![b'?'; 500]), ..build_job_record(0) };
    fixture.raw.write_record(&fixture.name, 0, &undecodable).await;
    fixture.send_jobs(&bus, 1..2).await;

    let get_problem = || bus.health().endpoints[0].problem.clone().unwrap_or_default();
    wait_until("the alarm", || get_problem().contains("max.message.bytes")).await;
    let fetch_commit = || fixture.raw.fetch_commit_without_time(&fixture.name, &fixture.name);
    wait_until("a commit", || fetch_commit() == (0, "surebus:1 0 open 1x1 1d".into())).await;

    fixture.raw.alter_settings(&errors, &[("max.message.bytes", "9000000")]).await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(
        (bus.errors(&fixture.name).count().await.unwrap(), get_problem()),
        (1, String::new())
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_bus_recovers_from_a_broker_restart_and_shuts_down_without_a_broker() {
    let broker = DedicatedServer::start("").await;
    let fixture = KafkaFixture::with_url(&broker.url(), "");
    fixture.block_jobs(0..20);
    let bus = fixture.start_consumer(fixture.endpoint().handler(build_echo_handler())).await;
    assert_echo_reply(&bus, &fixture.name, 1).await;
    fixture.send_jobs(&bus, 0..20).await;
    let delayed = SendOptions::new().delay(Duration::from_secs(5));
    bus.send_with(&fixture.name, &Job { number: 20 }, delayed).await.unwrap();
    fixture.wait_for_start_count(20).await;

    broker.kill().await;
    wait_until("the outage", || !bus.health().is_ready()).await;
    assert!(bus.health().is_live());
    let error = start_bus(Bus::builder(), &fixture.url).await.unwrap_err();
    assert!(error.is_outage() && error.to_string().contains("cannot reach Kafka"), "{error}");
    fixture.block_jobs(0..0);
    broker.restart().await;
    assert!(with_timeout("readiness", bus.ready()).await);
    fixture.send_jobs(&bus, 21..30).await;
    assert_echo_reply(&bus, &fixture.name, 2).await;
    wait_until("every job", || (0..30).all(|number| fixture.started_jobs().contains(&number)))
        .await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(bus.errors(&fixture.name).count().await.unwrap(), 0);

    // Closing a consumer waits for its coordinator, which must not block the shutdown or the
    // runtime.
    fixture.raw.delete_topic(&fixture.name).await;
    broker.kill().await;
    let _ = with_timeout("the shutdown", bus.shutdown()).await;
    assert!(!bus.health().is_live());
}

/// librdkafka's mock cluster with the topic `job`, and a transport that has written to it.
struct MockFixture {
    kafka: Kafka,
    cluster: MockCluster<'static, DefaultProducerContext>,
}

impl MockFixture {
    async fn start() -> Self {
        // The transport initializes OpenSSL without its exit handler, if it is the first to use it.
        Kafka::from_url("kafka://127.0.0.1").unwrap();
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("job", 1, 1).unwrap();
        let kafka = Kafka::from_url(&format!("kafka://{}", cluster.bootstrap_servers())).unwrap();
        let fixture = Self { kafka, cluster };
        wait_for_value("a connection", true, async || fixture.kafka.connect().await.is_ok()).await;
        fixture.publish().await.unwrap();
        fixture
    }

    async fn publish(&self) -> Result<(), TransportError> {
        let send_and_confirm = async { self.kafka.send(&build_message("job", 1)).await?.await };
        with_timeout("a confirmation", send_and_confirm).await.map(drop)
    }

    async fn publish_with_error(&self, code: RDKafkaRespErr) -> TransportError {
        self.cluster.request_errors(RDKafkaApiKey::Produce, &[code]);
        self.publish().await.unwrap_err()
    }

    /// What the bus would show as `Health::problem`.
    fn problem(&self) -> Option<String> {
        match self.kafka.status().borrow().clone() {
            Status::Up => None,
            Status::Blocked(cause) | Status::Down(cause) => Some(cause),
        }
    }
}

fn build_message(topic: &str, body_bytes: usize) -> Outgoing {
    let envelope = Envelope { body: vec![b'x'; body_bytes].into(), ..Envelope::default() };
    Outgoing::new(Route::Topic(Name::new(topic).unwrap()), Arc::new(envelope))
}

#[tokio::test]
async fn a_fault_of_the_host_or_the_cluster_is_an_outage_of_that_send_only() {
    use RDKafkaRespErr::*;
    let cases = [
        (RD_KAFKA_RESP_ERR_INVALID_TIMESTAMP, "clock"),
        (RD_KAFKA_RESP_ERR_POLICY_VIOLATION, "PolicyViolation"),
        (RD_KAFKA_RESP_ERR_CLUSTER_AUTHORIZATION_FAILED, "ACLs"),
        (RD_KAFKA_RESP_ERR_SASL_AUTHENTICATION_FAILED, "password"),
        (RD_KAFKA_RESP_ERR_UNSUPPORTED_COMPRESSION_TYPE, "`compression.type`"),
        (RD_KAFKA_RESP_ERR_UNKNOWN, "Unknown broker error"),
    ];
    join_all(cases.map(async |(code, expected)| {
        let fixture = MockFixture::start().await;
        let error = fixture.publish_with_error(code).await;
        assert!(error.is_outage() && error.to_string().contains(expected), "{code:?}: {error:?}");
        fixture.publish().await.unwrap();
        assert_eq!(fixture.problem(), None);
    }))
    .await;
}

#[tokio::test]
async fn a_fault_of_the_record_or_its_destination_is_a_refusal_and_no_outage() {
    use RDKafkaRespErr::*;
    let cases = [
        (RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE, true),
        (RD_KAFKA_RESP_ERR_RECORD_LIST_TOO_LARGE, true),
        (RD_KAFKA_RESP_ERR_INVALID_RECORD, false),
        (RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED, false),
    ];
    join_all(cases.map(async |(code, is_too_large)| {
        let fixture = MockFixture::start().await;
        let error = fixture.publish_with_error(code).await;
        let actual = (error.kind(), error.is_too_large(), fixture.problem());
        assert_eq!(actual, (ErrorKind::Refused, is_too_large, None), "{code:?}");
        let is_access_denied = code == RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
        assert_eq!(error.is_access_denied(), is_access_denied, "{code:?}");
    }))
    .await;
}

#[tokio::test]
async fn a_fatal_error_of_the_idempotent_producer_is_an_outage_that_a_reconnect_ends() {
    let fixture = MockFixture::start().await;
    let code = RDKafkaRespErr::RD_KAFKA_RESP_ERR_OUT_OF_ORDER_SEQUENCE_NUMBER;
    assert!(fixture.publish_with_error(code).await.is_outage());
    wait_until("the outage", || matches!(*fixture.kafka.status().borrow(), Status::Down(_))).await;
    let problem = fixture.problem().unwrap();
    assert!(problem.contains("fatal") && problem.contains("sequence"), "{problem}");
    assert!(fixture.publish().await.unwrap_err().is_outage());

    wait_for_value("a connection", true, async || fixture.kafka.connect().await.is_ok()).await;
    fixture.publish().await.unwrap();
    assert_eq!(fixture.problem(), None);
}

#[tokio::test]
async fn a_topic_that_a_broker_briefly_does_not_know_is_an_outage() {
    let fixture = MockFixture::start().await;
    let code = RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
    fixture.cluster.topic_error("job", code).unwrap();
    fixture.cluster.request_errors(RDKafkaApiKey::Produce, &[code; 1000]);
    let error = fixture.publish().await.unwrap_err();
    assert!(error.is_outage(), "{error:?}");

    fixture.cluster.clear_request_errors(RDKafkaApiKey::Produce);
    let no_error = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;
    fixture.cluster.topic_error("job", no_error).unwrap();
    wait_for_value("a send", true, async || fixture.publish().await.is_ok()).await;
}

/// librdkafka retries these for `message.timeout.ms`, and reports nothing meanwhile.
#[tokio::test]
async fn sends_that_wait_for_in_sync_replicas_show_in_health_and_leave_the_bus_ready() {
    let MockFixture { kafka, cluster } = MockFixture::start().await;
    let builder = Bus::builder().verify_only().send_timeout(Duration::from_secs(1));
    let bus = builder.start(kafka).await.unwrap();
    let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS; 1000];
    cluster.request_errors(RDKafkaApiKey::Produce, &errors);
    bus.publish(&Job { number: 0 }).await.unwrap_err();
    let problems = bus.health().destination_problems.concat();
    assert!(problems.contains("topic `job`") && bus.health().is_ready(), "{problems}");

    cluster.clear_request_errors(RDKafkaApiKey::Produce);
    wait_for_value("a publish", true, async || bus.publish(&Job { number: 1 }).await.is_ok()).await;
    assert_eq!(bus.health().destination_problems, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn a_batch_over_the_size_limit_of_its_topic_refuses_only_the_oversized_record() {
    const OVERSIZED_INDEX: usize = 100;
    let fixture = KafkaFixture::new("linger.ms=50").await;
    fixture.raw.create_topic(&fixture.name, 1, &[("max.message.bytes", "50000")]).await;
    let kafka = Kafka::from_url(&fixture.url).unwrap();
    kafka.connect().await.unwrap();

    let (mut pending, mut refused): (Vec<usize>, _) = ((0..200).collect(), Vec::new());
    wait_for_value("an outcome for every record", true, async || {
        let mut sends = Vec::new();
        for index in std::mem::take(&mut pending) {
            let body_bytes = if index == OVERSIZED_INDEX { 60_000 } else { 1000 };
            sends.push((index, kafka.send(&build_message(&fixture.name, body_bytes)).await));
        }
        for (index, send) in sends {
            match async { send?.await }.await {
                Ok(_) => {}
                Err(error) if error.is_outage() => pending.push(index),
                Err(error) => refused.push((index, error.is_too_large())),
            }
        }
        pending.is_empty()
    })
    .await;
    assert!(refused == [(OVERSIZED_INDEX, true)], "{} records were refused", refused.len());
    assert_eq!(fixture.raw.fetch_watermarks(&fixture.name, 0), (0, 199));
}
