//! Service Bus with a round-trip time of 20 ms, compared with raw fe2o3-amqp using unsettled sends
//! and peek locks. One round trip per message would allow 50 messages per second.
//!
//! The server is the stand-in, so this measures the client and not Azure. The stand-in and the
//! proxy run in the sample's process, so their CPU time and memory count for both candidates.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use asb_standin::{Config, Rights, StandIn};
use fe2o3_amqp::{
    Connection, Receiver, Sender, Session,
    connection::ConnectionHandle,
    link::CreditMode,
    session::SessionHandle,
    types::messaging::{Data, Message, Properties},
};
use harness::{Broker, Job, Load, Measurement, Order, Plan, Sample, Stopwatch};
use surebus::{MessageId, prelude::*};
use test_kit::proxy::Proxy;
use tokio::{net::TcpStream, sync::Mutex};

use super::Case;
use crate::{bench_endpoint::BenchEndpoint, targets::surebus::build_handler};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const IN_FLIGHT: usize = 512;

pub fn cases() -> Vec<Case> {
    let load = Load::new(30_000, 1024);
    let surebus_sample = move || {
        measure_workload(load, async move |bench, _| {
            tokio::try_join!(bench.send_load(load, IN_FLIGHT), consume_with_surebus(&bench, load))
                .map(drop)
        })
    };
    let raw_client_sample = move || {
        measure_workload(load, async move |bench, port| {
            tokio::try_join!(
                send_with_raw_client(port, &bench.endpoint, load),
                consume_with_raw_client(port, &bench.endpoint, load)
            )
            .map(drop)
        })
    };
    vec![
        Case::new("asb-20ms-end-to-end", surebus_sample)
            .compare_with("fe2o3-amqp", raw_client_sample),
    ]
}

/// Measures `workload` until all of `load` is sent, handled and settled. `workload` receives the
/// proxy's port.
async fn measure_workload<F: Future<Output = Result<()>>>(
    load: Load,
    workload: impl FnOnce(Arc<BenchEndpoint>, u16) -> F,
) -> Result<Sample> {
    let server = StandIn::start(Config::default())?;
    let direct = format!("sb://127.0.0.1:{}", server.ports().amqp);
    let proxy = Proxy::start(&direct);
    proxy.set_round_trip_delay(ROUND_TRIP);
    let url = server.connection_string(Rights::MANAGE).replace(&direct, &proxy.url());
    let bench = BenchEndpoint::open(url).await?;

    let stopwatch = Stopwatch::start()?;
    workload(Arc::clone(&bench), proxy.port()).await?;
    let sample = stopwatch.rate(load.messages)?;
    bench.wait_for_queue_depth(0).await.map(|()| sample)
}

fn new_job(load: Load) -> Arc<Job> {
    Job::new(Plan::new(Broker::Memory, Measurement::EndToEnd, load))
}

async fn consume_with_surebus(bench: &BenchEndpoint, load: Load) -> Result<()> {
    let (job, endpoint) = (new_job(load), Endpoint::new(&bench.endpoint).handler(build_handler(0)));
    let bus = Bus::builder().state(Arc::clone(&job)).endpoint(endpoint).connect(&bench.url).await?;
    job.wait_until_done().await;
    Ok(bus.shutdown().await?)
}

async fn open_session(port: u16) -> Result<(ConnectionHandle<()>, SessionHandle<()>)> {
    let socket = TcpStream::connect(("127.0.0.1", port)).await?;
    socket.set_nodelay(true)?;
    let builder = Connection::builder().container_id("bench");
    let authenticated = builder.sasl_profile(("RootManageSharedAccessKey", "SAS_KEY_VALUE"));
    let mut connection = authenticated.open_with_stream(socket).await?;
    let session = Session::begin(&mut connection).await?;
    Ok((connection, session))
}

async fn send_with_raw_client(port: u16, queue: &str, load: Load) -> Result<()> {
    let (_connection, mut session) = open_session(port).await?;
    let sender = Mutex::new(Sender::attach(&mut session, "send", queue).await?);
    load.send(IN_FLIGHT, |order| send(&sender, order)).await
}

async fn send(sender: &Mutex<Sender>, order: Order) -> Result<()> {
    let properties = Properties::builder()
        .message_id(MessageId::fresh().to_string())
        .subject("bench.order")
        .content_type("application/json");
    let message =
        Message::builder().properties(properties.build()).data(serde_json::to_vec(&order)?);
    let outcome = sender.lock().await.send_batchable(message.build()).await?;
    ensure!(outcome.await?.is_accepted(), "a message was not accepted");
    Ok(())
}

/// A credit of 2,048, and no renewal of locks.
async fn consume_with_raw_client(port: u16, queue: &str, load: Load) -> Result<()> {
    let ((_connection, mut session), job) = (open_session(port).await?, new_job(load));
    let builder = Receiver::builder().name("receive").source(queue).auto_accept(false);
    let mut receiver = builder.credit_mode(CreditMode::Auto(2048)).attach(&mut session).await?;
    loop {
        let delivery = receiver.recv::<Data>().await?;
        job.handle(&serde_json::from_slice(&delivery.body().0)?, 0).await?;
        receiver.accept(&delivery).await?;
        if job.is_done() {
            return Ok(receiver.close().await?);
        }
    }
}
