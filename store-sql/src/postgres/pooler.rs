//! Detects a connection pooler, such as PgBouncer, in front of the server.

use sqlx::{ConnectOptions, Connection, Executor, PgConnection, Row, postgres::PgConnectOptions};

/// How many times the backend process ids of two clients are compared. Concurrent load can hide a
/// reassignment in a single round.
const PROBE_ROUNDS: usize = 16;

/// Whether successive transactions of `connection`, which was opened with `options`, can run in
/// different server sessions.
pub(super) async fn is_transaction_pooled(
    connection: &mut PgConnection,
    options: &PgConnectOptions,
) -> sqlx::Result<bool> {
    // sqlx sends these in its startup packet. A pooler can only apply them by `SET`.
    let is_direct = "SELECT bool_and(source = 'client') FROM pg_settings \
                     WHERE name IN ('DateStyle', 'TimeZone')";
    if connection.fetch_one(is_direct).await?.try_get(0)? {
        return Ok(false);
    }
    let mut other = options.connect().await?;
    let pids = (fetch_backend_pid(connection).await?, fetch_backend_pid(&mut other).await?);
    let mut is_pooled = pids.0 == pids.1;
    for _ in 0..PROBE_ROUNDS {
        // The changed order also exposes a pooler that alternates between two sessions.
        is_pooled = is_pooled
            || fetch_backend_pid(&mut other).await? != pids.1
            || fetch_backend_pid(connection).await? != pids.0;
    }
    other.close().await?;
    Ok(is_pooled)
}

async fn fetch_backend_pid(connection: &mut PgConnection) -> sqlx::Result<i32> {
    connection.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
}

/// Whether the pooler isolates each client's prepared statements, which it does by renaming them.
pub(super) async fn tracks_prepared_statements(
    connection: &mut PgConnection,
) -> sqlx::Result<bool> {
    connection.execute("BEGIN").await?;
    let find_sqlx_statement =
        "SELECT 1 FROM pg_prepared_statements WHERE starts_with(name, 'sqlx_s_')";
    let is_tracked = match sqlx::query(find_sqlx_statement).fetch_optional(&mut *connection).await {
        Ok(row) => row.is_none(),
        // Another client has left a statement of the same name.
        Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("42P05") => false,
        Err(error) => return Err(error),
    };
    connection.clear_cached_statements().await?;
    connection.execute("ROLLBACK").await?;
    Ok(is_tracked)
}
