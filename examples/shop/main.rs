//! A web shop that saves each order with its event in one transaction, and applies the event once.
//!
//! ```sh
//! cargo run --example shop
//! curl localhost:8080/orders --json '{"order_id": "a1", "amount_cents": 1200}'
//! curl localhost:8080/orders/a1
//! ```
//!
//! It runs in memory unless `DATABASE_URL` names a SQLite file or a PostgreSQL database, and
//! `BUS_URL` a broker. `LISTEN` is the address to listen on. It also serves `/metrics`,
//! `/health/live` and `/health/ready`.

use std::{env, error::Error, process::ExitCode};

// A real application uses one database. This example compiles its service once for each.
mod on_postgres {
    type Store = surebus_store_sql::PostgresStore;
    include!("service.rs");
}
mod on_sqlite {
    type Store = surebus_store_sql::SqliteStore;
    include!("service.rs");
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let read_env = |name, default: &str| env::var(name).unwrap_or_else(|_| default.into());
    let database = read_env("DATABASE_URL", "sqlite::memory:");
    let (bus, listen) = (read_env("BUS_URL", "memory://"), read_env("LISTEN", "127.0.0.1:8080"));
    let result: Result<(), Box<dyn Error>> = match database.split(':').next() {
        Some("postgres" | "postgresql") => on_postgres::serve(&database, &bus, &listen).await,
        Some("sqlite") => on_sqlite::serve(&database, &bus, &listen).await,
        _ => Err("DATABASE_URL must start with `postgres://` or `sqlite:`".into()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
