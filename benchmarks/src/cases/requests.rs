//! Sequential requests, whose replies echo the request.

use anyhow::{Context as _, Result, bail, ensure};
use futures_util::StreamExt;
use harness::{Broker, Load, Sample, measure_round_trips};
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use rdkafka::{Message as _, consumer::Consumer};
use surebus::prelude::*;
use tokio::sync::Mutex;

use super::Case;
use crate::{
    bench_endpoint::BenchEndpoint,
    targets::{
        kafka,
        rabbitmq::{open_channel, open_confirm_channel, publish, subscribe},
        surebus::Order,
    },
};

pub fn cases() -> Vec<Case> {
    let load = Load::new(1500, 1024);
    let surebus_sample = move |broker| {
        BenchEndpoint::run(broker, move |bench| async move { measure_surebus(&bench, load).await })
    };
    let lapin = move || {
        BenchEndpoint::run(Broker::RabbitMq, move |bench| async move {
            measure_lapin(&bench, load).await
        })
    };
    let rdkafka = move || {
        BenchEndpoint::run(Broker::Kafka, move |bench| async move {
            measure_rdkafka(&bench, load).await
        })
    };
    vec![
        Case::new("rabbitmq-request", move || surebus_sample(Broker::RabbitMq))
            .compare_with("lapin", lapin),
        Case::new("kafka-request", move || surebus_sample(Broker::Kafka))
            .compare_with("rdkafka", rdkafka),
    ]
}

async fn measure_surebus(bench: &BenchEndpoint, load: Load) -> Result<Sample> {
    let echo = Handler::responder("echo", |order: Order, _: Context| async { Ok(order) });
    let endpoint = Endpoint::new(&bench.endpoint).handler(echo);
    let responder = Bus::builder().endpoint(endpoint).connect(&bench.url).await?;
    let round_trip = |number| async move {
        let reply = bench.producer.request(&bench.endpoint, &Order(load.order(number))).await?;
        ensure!(reply.0.number == number, "request {number} received another request's reply");
        Ok(())
    };
    let sample = measure_round_trips(load.messages, round_trip).await;
    responder.shutdown().await?;
    sample
}

/// A durable, confirmed request, which is acknowledged after its reply is sent to an exclusive
/// queue.
async fn measure_lapin(bench: &BenchEndpoint, load: Load) -> Result<Sample> {
    let (requester, responder) = (open_confirm_channel().await?, open_channel().await?);
    let reply_queue = requester
        .queue_declare("".into(), QueueDeclareOptions::exclusive(), Default::default())
        .await?;
    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let reply_consumer = Mutex::new(
        requester
            .basic_consume(reply_queue.name().clone(), "".into(), no_ack, Default::default())
            .await?,
    );

    let mut requests = subscribe(&responder, &bench.endpoint, 32).await?;
    let responding = async {
        while let Some(request) = requests.next().await {
            let request = request?;
            let body = echo(&request.data)?;
            let (to, options) = (reply_queue.name().clone(), Default::default());
            responder.basic_publish("".into(), to, options, &body, Default::default()).await?;
            responder.basic_ack(request.delivery_tag, Default::default()).await?;
        }
        bail!("the consumer ended")
    };
    let (requester, reply_consumer) = (&requester, &reply_consumer);
    let round_trip = |number| async move {
        publish(requester, "", &bench.endpoint, &serde_json::to_vec(&load.order(number))?).await?;
        let reply = reply_consumer.lock().await.next().await.context("the consumer ended")??;
        verify_reply(&reply.data, number)
    };
    tokio::select! {
        sample = measure_round_trips(load.messages, round_trip) => sample,
        result = responding => result,
    }
}

/// Requests and replies through two topics. The replies use the endpoint's quarantine topic, which
/// has one partition.
async fn measure_rdkafka(bench: &BenchEndpoint, load: Load) -> Result<Sample> {
    let (request_topic, reply_topic) = (&bench.endpoint, &format!("{}_suspect", bench.endpoint));
    let (requester, responder) = (&kafka::create_producer()?, kafka::create_producer()?);
    let (requests, reply_consumer) = (
        kafka::subscribe(request_topic, request_topic)?,
        &kafka::subscribe(reply_topic, reply_topic)?,
    );
    let responding = async {
        loop {
            let request = requests.recv().await?;
            let body = echo(request.payload().unwrap_or_default())?;
            kafka::produce(&responder, reply_topic, None, &body).await?;
            requests.store_offset_from_message(&request)?;
        }
    };
    let round_trip = |number| async move {
        kafka::produce(requester, request_topic, None, &serde_json::to_vec(&load.order(number))?)
            .await?;
        verify_reply(reply_consumer.recv().await?.payload().unwrap_or_default(), number)
    };
    tokio::select! {
        sample = measure_round_trips(load.messages, round_trip) => sample,
        result = responding => result,
    }
}

fn echo(request: &[u8]) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&serde_json::from_slice::<Order>(request)?)?)
}

fn verify_reply(reply: &[u8], number: usize) -> Result<()> {
    ensure!(
        serde_json::from_slice::<Order>(reply)?.0.number == number,
        "request {number} received another request's reply"
    );
    Ok(())
}
