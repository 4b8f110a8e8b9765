//! Temporary databases, schemas and roles.

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use surebus::MessageId;
use surebus_store_sql::{PostgresStore, SqliteStore};
use tempfile::TempDir;

use crate::servers;

pub fn sqlite_url(directory: &TempDir) -> String {
    format!("sqlite://{}/store.db", directory.path().display())
}

pub async fn create_sqlite_store() -> (SqliteStore, TempDir) {
    let directory = TempDir::new().unwrap();
    let store = SqliteStore::connect(&sqlite_url(&directory)).await.unwrap();
    store.migrate().await.unwrap();
    (store, directory)
}

pub async fn create_postgres_store() -> (PostgresStore, Schema) {
    let schema = Schema::new().await;
    let store = PostgresStore::connect(&schema.url).await.unwrap();
    store.migrate().await.unwrap();
    (store, schema)
}

/// An empty schema on the shared server, which is removed on drop.
pub struct Schema {
    pub name: String,
    /// The URL of the server, with this schema as its search path.
    pub url: String,
}

impl Schema {
    pub async fn new() -> Self {
        let name = format!("t{}", MessageId::fresh().as_str().replace('-', ""));
        let mut url = url::Url::parse(&servers::postgres::get_shared_url().await).unwrap();
        url.query_pairs_mut().append_pair("options[search_path]", &name);
        url.query_pairs_mut().append_pair("application_name", &name);
        try_execute_sql(url.as_str(), format!("CREATE SCHEMA {name}")).await.unwrap();
        Self { name, url: url.into() }
    }
}

impl Drop for Schema {
    fn drop(&mut self) {
        let Self { name, url } = &*self;
        // This drop blocks the test's runtime, whose connections may still hold locks, so terminate
        // them first.
        let remove = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE application_name = '{name}' AND pid <> pg_backend_pid(); \
             DROP SCHEMA {name} CASCADE"
        );
        let runtime =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| {
            drop(scope.spawn(|| runtime().block_on(try_execute_sql(url, remove))))
        });
    }
}

async fn try_execute_sql(url: &str, sql: String) -> sqlx::Result<()> {
    let mut connection = PgConnection::connect(url).await?;
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await.map(drop)
}

/// A login role without special privileges, which owns a schema of its name. Both are removed on
/// drop.
pub struct Role {
    pub name: String,
    /// The URL of the shared server for this role, with the default search path.
    pub url: String,
    pub admin_url: String,
}

impl Role {
    pub async fn create() -> Self {
        let name = format!("r{}", MessageId::fresh().as_str().replace('-', ""));
        let admin_url = servers::postgres::get_shared_url().await;
        let create = format!(
            "CREATE ROLE {name} LOGIN PASSWORD 'password'; CREATE SCHEMA AUTHORIZATION {name}"
        );
        execute_sql(&admin_url, &create).await;
        let mut url = url::Url::parse(&admin_url).unwrap();
        url.set_username(&name).unwrap();
        url.set_password(Some("password")).unwrap();
        Self { name, url: url.into(), admin_url }
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        let Self { name, admin_url, .. } = &*self;
        let remove = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'; \
             DROP OWNED BY {name} CASCADE; DROP ROLE {name}"
        );
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || runtime.block_on(try_execute_sql(admin_url, remove)));
        });
    }
}

pub async fn execute_sql(url: &str, sql: &str) {
    try_execute_sql(url, sql.to_owned()).await.unwrap();
}

/// Runs a query for one number, on a new connection.
pub async fn query_number(url: &str, sql: &str) -> i64 {
    let mut connection = PgConnection::connect(url).await.unwrap();
    sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut connection).await.unwrap()
}
