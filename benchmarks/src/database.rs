//! A schema on PostgreSQL that exists for one sample.

use anyhow::{Context, Result};
use harness::Sample;
use sqlx::AssertSqlSafe;
use surebus::PostgresStore;

const POSTGRES_URL_VAR: &str = "SUREBUS_TEST_POSTGRES";

/// Runs `sample` on a migrated store that also has a table `orders`, and then drops the schema.
pub async fn with_store<F: Future<Output = Result<Sample>>>(
    sample: impl FnOnce(PostgresStore) -> F,
) -> Result<Sample> {
    let url = std::env::var(POSTGRES_URL_VAR)
        .with_context(|| format!("set {POSTGRES_URL_VAR}, or use scripts/bench"))?;
    let (mut url, schema) = (url::Url::parse(&url)?, format!("bench_{}", std::process::id()));
    url.query_pairs_mut().append_pair("options[search_path]", &schema);
    let store = PostgresStore::connect(url.as_str()).await?;
    execute_sql(
        &store,
        format!("CREATE SCHEMA {schema}; CREATE TABLE orders (number BIGINT PRIMARY KEY)"),
    )
    .await?;
    store.migrate().await?;
    let sample = sample(store.clone()).await;
    execute_sql(&store, format!("DROP SCHEMA {schema} CASCADE")).await?;
    sample
}

pub async fn execute_sql(store: &PostgresStore, sql: String) -> Result<()> {
    Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(store.pool()).await.map(drop)?)
}

/// The application's own write.
pub async fn insert_order(connection: &mut sqlx::PgConnection, number: usize) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(number as i64);
    insert.execute(connection).await.map(drop)
}

pub async fn verify_order_count(store: &PostgresStore, expected_count: usize) -> Result<()> {
    let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM orders");
    let saved = count.fetch_one(store.pool()).await?;
    anyhow::ensure!(
        saved == expected_count as i64,
        "table orders has {saved} rows; expected {expected_count}"
    );
    Ok(())
}
