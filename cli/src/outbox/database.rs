//! The `--database-url` option, and access to the outboxes in that database.

use surebus::{
    Error, Outbox,
    sql::{Dialect, SqlStore},
    store::{OutboxStore, Store},
};

use crate::error::{CliResult, Exit};

#[derive(clap::Args)]
pub(crate) struct Database {
    /// The application's database URL. Prefer the variable: other users can see arguments
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true, global = true)]
    database_url: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum DatabaseKind {
    #[cfg(feature = "postgres")]
    Postgres,
    #[cfg(feature = "sqlite")]
    Sqlite,
}

impl Database {
    pub(super) fn is_configured(&self) -> bool {
        self.database_url.as_deref().is_some_and(|url| !url.trim().is_empty())
    }

    pub(super) fn parse_url(&self) -> CliResult<(DatabaseKind, &str)> {
        let url = self.database_url.as_deref().map(str::trim).filter(|url| !url.is_empty());
        let url = url.ok_or_else(|| {
            Exit::Usage.with_message(
                "the database URL is missing; set DATABASE_URL, or pass --database-url",
            )
        })?;
        match url.split_once(':').map(|(scheme, _)| scheme) {
            #[cfg(feature = "postgres")]
            Some("postgres" | "postgresql") => Ok((DatabaseKind::Postgres, url)),
            #[cfg(feature = "sqlite")]
            Some("sqlite") => Ok((DatabaseKind::Sqlite, url)),
            _ => Err(Exit::Usage.with_message(
                "the database URL must start with postgres: or sqlite:, and the CLI must be built with \
                 the feature of that name",
            )),
        }
    }

    /// Returns the outbox named `bus`, or else every outbox that has rows or a registered broker.
    pub(super) async fn open_outboxes(&self, bus: Option<&str>) -> CliResult<Vec<Outbox>> {
        match self.parse_url()? {
            #[cfg(feature = "postgres")]
            (DatabaseKind::Postgres, url) => {
                list_outboxes(surebus::PostgresStore::connect(url).await.map_err(Error::from)?, bus)
                    .await
            }
            // `SqliteStore::connect` would create a new file if the path is misspelled.
            #[cfg(feature = "sqlite")]
            (DatabaseKind::Sqlite, url) => match surebus::sqlx::SqlitePool::connect(url).await {
                Ok(pool) => list_outboxes(SqlStore::new(pool), bus).await,
                Err(error) => Err(Exit::Refused.with_message(format_args!(
                    "cannot open the SQLite file: {error}; check its path"
                ))),
            },
        }
    }
}

async fn list_outboxes<DB: Dialect>(
    store: SqlStore<DB>,
    bus: Option<&str>,
) -> CliResult<Vec<Outbox>> {
    store.verify_schema().await.map_err(Error::from)?;
    let mut names = store.list_buses().await.map_err(Error::from)?;
    names.sort();
    if let Some(bus) = bus {
        if !names.iter().any(|name| name == bus) {
            let cause = format!("the database has no outbox {bus:?}; its outboxes are {names:?}");
            return Err(Exit::NotFound.with_message(cause));
        }
        names = vec![bus.to_owned()];
    }
    Ok(names.into_iter().map(|name| Outbox::new(name, store.clone())).collect())
}
