use std::error::Error;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::{get, post},
};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use surebus::{Health, prelude::*};

const CREATE_ORDERS_TABLE: &str = "CREATE TABLE IF NOT EXISTS shop_orders (
    order_id TEXT PRIMARY KEY, amount_cents BIGINT NOT NULL, applied BIGINT NOT NULL DEFAULT 0)";

#[derive(Serialize, Deserialize, Message)]
#[message(name = "shop.order-placed")]
struct OrderPlaced {
    order_id: String,
    amount_cents: i64,
}

#[derive(Clone)]
struct Shop {
    store: Store,
    bus: Bus,
}

type JsonResponse = (StatusCode, Json<Value>);

pub async fn serve(database: &str, bus: &str, listen: &str) -> Result<(), Box<dyn Error>> {
    // A bus registers its metrics at start-up, so the recorder must be installed first.
    let buckets = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 600.0];
    let metrics = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;
    tokio::spawn(run_metrics_maintenance_loop(metrics.clone()));

    let store = Store::connect(database).await?;
    store.migrate().await?;
    // If two instances create the table concurrently, one fails, and its retry finds the table.
    let create = || sqlx::query(CREATE_ORDERS_TABLE).execute(store.pool());
    if create().await.is_err() {
        create().await?;
    }
    let bus = Bus::builder()
        .outbox(Outbox::new("shop", store.clone()))
        .inbox(Inbox::new(store.clone()))
        .endpoint(Endpoint::new("shop").handler(Handler::transactional("apply", apply_order)))
        .connect(bus)
        .await?;
    let routes = Router::new()
        .route("/orders", post(place_order))
        .route("/orders/{order_id}", get(get_order))
        .route("/metrics", get(async move || metrics.render()))
        .route("/health/live", get(async |shop| check_health(shop, Health::is_live)))
        .route("/health/ready", get(async |shop| check_health(shop, Health::is_ready)))
        .with_state(Shop { store, bus: bus.clone() });

    let (listener, shutdown) = (tokio::net::TcpListener::bind(listen).await?, shutdown_signal());
    eprintln!("listening on {}", listener.local_addr()?);
    println!("ready");
    axum::serve(listener, routes).with_graceful_shutdown(shutdown).await?;
    Ok(bus.shutdown().await?)
}

/// This update is not idempotent: only the inbox prevents a duplicate from being counted.
async fn apply_order(order: OrderPlaced, _: Context, mut tx: Tx<Store>) -> Result<(), HandlerError> {
    let update = "UPDATE shop_orders SET applied = applied + 1 WHERE order_id = $1";
    sqlx::query(update).bind(&order.order_id).execute(&mut *tx).await?;
    Ok(())
}

async fn place_order(State(shop): State<Shop>, Json(order): Json<OrderPlaced>) -> JsonResponse {
    if !is_order_id(&order.order_id) || order.amount_cents < 0 {
        let rule = "an order has an id of 1 to 200 bytes, and an amount that is not negative";
        return error_response(StatusCode::UNPROCESSABLE_ENTITY, rule);
    }
    match save_order(&shop, &order).await {
        Ok(StatusCode::CONFLICT) => error_response(StatusCode::CONFLICT, "that order has another amount"),
        Ok(status) => (status, Json(json!({ "order_id": order.order_id }))),
        Err(error) => database_error_response(&*error),
    }
}

/// Idempotent, so a client can retry: only the first request saves and publishes.
async fn save_order(shop: &Shop, order: &OrderPlaced) -> Result<StatusCode, Box<dyn Error>> {
    let mut tx = shop.store.begin().await?;
    let insert = "INSERT INTO shop_orders VALUES ($1, $2, 0) ON CONFLICT DO NOTHING";
    let insert = sqlx::query(insert).bind(&order.order_id).bind(order.amount_cents);
    if insert.execute(&mut *tx).await?.rows_affected() == 0 {
        let saved = sqlx::query_scalar("SELECT amount_cents FROM shop_orders WHERE order_id = $1");
        let saved: i64 = saved.bind(&order.order_id).fetch_one(&mut *tx).await?;
        return Ok(if saved == order.amount_cents { StatusCode::OK } else { StatusCode::CONFLICT });
    }
    shop.bus.within(&shop.store, &mut tx).publish(order).await?;
    tx.commit().await?;
    Ok(StatusCode::CREATED)
}

async fn get_order(State(shop): State<Shop>, Path(order_id): Path<String>) -> JsonResponse {
    let not_found = error_response(StatusCode::NOT_FOUND, "there is no such order");
    if !is_order_id(&order_id) {
        return not_found;
    }
    let select = sqlx::query_scalar::<_, i64>("SELECT applied FROM shop_orders WHERE order_id = $1");
    match select.bind(&order_id).fetch_optional(shop.store.pool()).await {
        Ok(Some(applied)) => (StatusCode::OK, Json(json!({ "applied": applied }))),
        Ok(None) => not_found,
        Err(error) => database_error_response(&error),
    }
}

fn check_health(State(shop): State<Shop>, predicate: fn(&Health) -> bool) -> (StatusCode, Json<Health>) {
    let health = shop.bus.health();
    (if predicate(&health) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

/// Drains the histogram buffers, which otherwise grow until `/metrics` is scraped.
async fn run_metrics_maintenance_loop(metrics: PrometheusHandle) {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(5)).await;
        metrics.run_upkeep();
    }
}

fn is_order_id(text: &str) -> bool {
    (1..=200).contains(&text.len()) && !text.contains('\0')
}

fn error_response(status: StatusCode, cause: &str) -> JsonResponse {
    (status, Json(json!({ "error": cause })))
}

fn database_error_response(error: &dyn Error) -> JsonResponse {
    eprintln!("cannot use the database: {error}");
    error_response(StatusCode::SERVICE_UNAVAILABLE, "the database cannot be used just now; try again")
}
