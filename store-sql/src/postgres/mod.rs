//! The PostgreSQL dialect.

mod listener;
mod orphan;
mod pooler;
mod sqlstate;

use std::time::Duration;

use sqlx::{
    ConnectOptions, Connection, Executor, PgConnection, Pool, Postgres, Row,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::Notify;
use url::Url;

use crate::{
    dialect::{Dialect, Engine, SqlSyntax},
    driver::impl_driver,
    error_class::ErrorClass,
    pool::IS_STORE_RELEASE,
    store::SqlStore,
    timeout::{RESPONSE_TIMEOUT, with_timeout},
    transaction_tag::{BackendState, TransactionTag},
};

/// The timeout for detecting a pooler, which takes up to 40 round trips.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

const URL_SETTINGS: &str = "sslmode ssl-mode sslrootcert ssl-root-cert ssl-ca sslcert ssl-cert sslkey \
    ssl-key statement-cache-capacity host hostaddr port dbname user password application_name options";

impl_driver!(Postgres, std::convert::identity);

/// Begins an internal transaction. The outbox can grow faster than its statistics are updated, so
/// these settings force the planner to use the index. The timeout releases the locks of a frozen
/// process.
const BEGIN_INTERNAL: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; \
     SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off; \
     SET LOCAL plan_cache_mode = force_generic_plan; \
     SET LOCAL idle_in_transaction_session_timeout = '10s'";

impl Dialect for Postgres {}

impl SqlSyntax for Postgres {
    const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/postgres/1.sql"),
        include_str!("../../migrations/postgres/2.sql"),
        include_str!("../../migrations/postgres/3.sql"),
    ];
    const LOCK_SCHEMA: &str = "SELECT pg_advisory_xact_lock(hashtextextended('surebus', 0));\n";
    const FIND_MIGRATIONS_TABLE: &str =
        "SELECT 1 WHERE to_regclass('surebus_migrations') IS NOT NULL";
    const BEGIN: &str = "BEGIN";
    const BEGIN_WRITE: &str = BEGIN_INTERNAL;
    const BEGIN_READ: &str = BEGIN_INTERNAL;
    // After a failed statement, a plain `COMMIT` rolls back and reports success, whereas `SELECT`
    // fails. `AND CHAIN` opens a new transaction, since sqlx expects one to be open.
    const CHECKED_COMMIT: Option<&str> = Some("SELECT; COMMIT AND CHAIN");
    const NOW: &str = "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)";
    const JSON_ELEMENTS: &str = "jsonb_array_elements(CAST($1 AS jsonb))";
    // Without the advisory lock, the insert would wait for the other transaction with no timeout.
    const TRY_LOCK_KEY: &str = "pg_try_advisory_xact_lock(jsonb_hash_extended(value, 0)) AND \
         set_config('idle_in_transaction_session_timeout', CAST($3 AS TEXT), true) IS NOT NULL";
    const ROW_LOCATOR: &str = "ctid";
    const SKIP_LOCKED: &str = "FOR UPDATE SKIP LOCKED";
    const NOTIFY_CLAUSE: &str = "RETURNING pg_notify('surebus_outbox', bus)";

    fn select_integers(placeholder: &str) -> String {
        format!("SELECT unnest({placeholder})")
    }

    fn in_subquery(column: &str, query: &str) -> String {
        format!("{column} = ANY(ARRAY({query}))")
    }

    fn build_tagged_begin(tag: TransactionTag) -> String {
        orphan::build_begin_statement(tag)
    }
}

impl Engine for Postgres {
    const IS_EMBEDDED: bool = false;

    fn classify_code(code: &str, message: &str) -> ErrorClass {
        sqlstate::classify(code, message)
    }

    fn suggest_fix(code: &str, message: &str) -> Option<&'static str> {
        sqlstate::suggest_fix(code, message)
    }

    async fn terminate_transaction(
        options: &PgConnectOptions,
        tag: TransactionTag,
    ) -> sqlx::Result<BackendState> {
        orphan::terminate_transaction(options, tag).await
    }

    async fn connect_pool(url: &str) -> sqlx::Result<Pool<Self>> {
        let url = Url::parse(url).map_err(|error| sqlx::Error::Configuration(error.into()))?;
        // sqlx would log an unknown setting with its value, which may be a secret.
        let is_known = |name: &str| {
            URL_SETTINGS.split(' ').any(|setting| setting == name) || name.starts_with("options[")
        };
        if let Some((name, _)) = url.query_pairs().find(|(name, _)| !is_known(name)) {
            let cause = format!("the URL has the unknown setting {name:?}; use: {URL_SETTINGS}");
            return Err(sqlx::Error::InvalidArgument(cause));
        }
        // PgBouncer refuses this parameter, and the server's default is exact since version 12.
        let mut options = PgConnectOptions::from_url(&url)?.extra_float_digits(None);
        // Connect directly first: a pool would retry for its whole timeout, and then not report the
        // cause.
        let mut connection = with_timeout(RESPONSE_TIMEOUT, options.connect()).await?;
        let can_prepare = async {
            Ok(!pooler::is_transaction_pooled(&mut connection, &options).await?
                || pooler::tracks_prepared_statements(&mut connection).await?)
        };
        if !with_timeout(PROBE_TIMEOUT, can_prepare).await? {
            options = options.statement_cache_capacity(0);
        }
        connection.close().await?;
        Ok(SqlStore::<Self>::pool_options().connect_lazy_with(options))
    }

    async fn listen_for_commits(pool: &Pool<Self>, bus: &str, wake: &Notify) -> sqlx::Result<()> {
        listener::listen_for_commits(pool, bus, wake).await
    }
}

impl SqlStore<Postgres> {
    /// The options of the pool that [`connect`](Self::connect) creates, as a base for your own
    /// pool.
    ///
    /// Their `after_release` hook closes a connection that is unresponsive or read-only when your
    /// own queries release it. sqlx would keep such a connection. The store's statements need no
    /// hook.
    pub fn pool_options() -> PgPoolOptions {
        let options = PgPoolOptions::new().max_connections(16).acquire_timeout(RESPONSE_TIMEOUT);
        options.after_release(|connection, _| Box::pin(is_reusable(connection)))
    }
}

async fn is_reusable(connection: &mut PgConnection) -> sqlx::Result<bool> {
    if IS_STORE_RELEASE.try_with(|()| ()).is_ok() {
        return Ok(true);
    }
    let request = connection.fetch_one("SHOW transaction_read_only");
    Ok(with_timeout(RESPONSE_TIMEOUT, request).await?.try_get::<&str, _>(0)? == "off")
}
