//! `examples/shop`, through HTTP.

use std::{process::Command, time::Duration};

use futures_util::future::join_all;
use serde_json::{Value, json};
use surebus_integration_tests::wait_for_value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{artifacts::find_artifact, process::Process};
use crate::stores::Schema;

pub struct Shop {
    process: Process,
    address: String,
}

impl Shop {
    pub async fn start(settings: &[(&str, &str)]) -> Self {
        let mut command =
            Command::new(tokio::task::spawn_blocking(|| find_artifact("shop")).await.unwrap());
        command.env_remove("BUS_URL").env_remove("DATABASE_URL").env("LISTEN", "127.0.0.1:0");
        let process = Process::start(command.envs(settings.iter().copied()));
        process.wait_for_line("ready").await;
        process.wait_for_stderr("listening on ").await;
        let output = process.output();
        let address = output.lines().find_map(|line| line.strip_prefix("listening on ")).unwrap();
        Self { address: address.into(), process }
    }

    /// Returns the response's status code and body.
    pub async fn send_request(&self, request: &str, body: &str) -> (u16, String) {
        let head = "HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length";
        let request = format!("{request} {head}: {}\r\n\r\n{body}", body.len());
        let (mut stream, mut response) =
            (TcpStream::connect(&self.address).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub async fn place_order(&self, order: &str, amount_cents: i64) -> u16 {
        let order = json!({ "order_id": order, "amount_cents": amount_cents });
        self.send_request("POST /orders", &order.to_string()).await.0
    }

    pub async fn wait_until_applied_once(&self, order: &str) {
        let fetch_order = async || {
            serde_json::from_str::<Value>(
                &self.send_request(&format!("GET /orders/{order}"), "").await.1,
            )
            .unwrap()
        };
        wait_for_value(order, json!({ "applied": 1 }), fetch_order).await;
    }
}

/// Kills the shop twice with orders in flight, and checks that each is applied exactly once.
async fn check_kill_recovery(database: &str, bus: &str) {
    let settings = [("DATABASE_URL", database), ("BUS_URL", bus)];
    let orders: Vec<_> = (0..60).map(|n| format!("order-{n}")).collect();
    for batch in orders.chunks(30) {
        let shop = Shop::start(&settings).await;
        assert_eq!(
            join_all(batch.iter().map(|order| shop.place_order(order, 100))).await,
            [201; 30]
        );
        shop.process.kill().await;
    }
    let shop = Shop::start(&settings).await;
    for delay_seconds in 0..2 {
        tokio::time::sleep(Duration::from_secs(delay_seconds)).await;
        join_all(orders.iter().map(|order| shop.wait_until_applied_once(order))).await;
    }
    shop.process.terminate();
    shop.process.wait_for_success().await;
}

/// Checks recovery from kills on PostgreSQL and the broker at the URL `bus`.
pub async fn check_shop_survives_kills(bus: &str) {
    check_kill_recovery(&Schema::new().await.url, bus).await;
}

#[tokio::test]
async fn the_shop_needs_no_setup_and_handles_invalid_and_repeated_orders() {
    let shop = Shop::start(&[]).await;
    for (order, amount, status) in
        [("a", 5, 201), ("a", 5, 200), ("a", 6, 409), ("", 5, 422), ("b", -1, 422)]
    {
        assert_eq!(shop.place_order(order, amount).await, status);
    }
    assert_eq!(shop.send_request("POST /orders", "{").await.0, 400);
    assert_eq!(shop.send_request("GET /orders/b", "").await.0, 404);
    shop.wait_until_applied_once("a").await;
    for probe in ["GET /health/live", "GET /health/ready"] {
        assert_eq!(shop.send_request(probe, "").await.0, 200);
    }
    let handled = r#"surebus_handled_total{endpoint="shop",handler="apply"} 1"#;
    wait_for_value(handled, true, async || {
        shop.send_request("GET /metrics", "").await.1.contains(handled)
    })
    .await;
}

#[tokio::test]
async fn on_sqlite_and_memory_a_kill_loses_no_order() {
    let directory = tempfile::TempDir::new().unwrap();
    check_kill_recovery(&format!("sqlite://{}/shop.db", directory.path().display()), "memory://")
        .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and RabbitMQ"]
async fn on_postgres_and_rabbitmq_a_kill_loses_no_order() {
    check_shop_survives_kills(&crate::rabbitmq::brokers::create_vhost().await).await;
}
