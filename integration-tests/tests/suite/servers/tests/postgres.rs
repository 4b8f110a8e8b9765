use std::net::TcpStream;

use sqlx::{Connection, PgConnection};

use crate::servers::postgres::{self, DedicatedServer};

async fn query_text(connection: &mut PgConnection, query: &'static str) -> sqlx::Result<String> {
    sqlx::query_scalar(query).fetch_one(connection).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn the_shared_server_makes_commits_durable() {
    let mut connection = PgConnection::connect(&postgres::get_shared_url().await).await.unwrap();
    assert_eq!(query_text(&mut connection, "SHOW fsync").await.unwrap(), "on");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run scripts/test"]
async fn a_dedicated_server_applies_settings_restarts_after_a_kill_and_stops_on_drop() {
    let server = DedicatedServer::start("work_mem = 5MB").await;
    let address = ("127.0.0.1", server.port());
    let mut old_connection = PgConnection::connect(&server.url()).await.unwrap();
    assert_eq!(query_text(&mut old_connection, "SHOW work_mem").await.unwrap(), "5MB");
    assert_eq!(query_text(&mut old_connection, "SHOW max_connections").await.unwrap(), "300");
    sqlx::query("CREATE TABLE durable AS SELECT 'row' AS text")
        .execute(&mut old_connection)
        .await
        .unwrap();

    server.kill().await;
    TcpStream::connect(address).unwrap_err();
    query_text(&mut old_connection, "SHOW work_mem").await.unwrap_err();
    server.restart().await;
    let mut new_connection = PgConnection::connect(&server.url()).await.unwrap();
    assert_eq!(query_text(&mut new_connection, "SELECT text FROM durable").await.unwrap(), "row");

    drop(server);
    TcpStream::connect(address).unwrap_err();
}
