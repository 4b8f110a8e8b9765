//! The `migrate` command.

use serde_json::json;
use surebus::{
    Error,
    sql::{Dialect, SqlStore},
};

use super::database::{Database, DatabaseKind};
use crate::{context::CommandContext, error::CliResult};

#[derive(clap::Args)]
pub(crate) struct Migrate {
    /// Print the SQL, and do not connect
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    database: Database,
}

impl Migrate {
    pub(crate) async fn run(&self, context: &CommandContext) -> CliResult {
        match self.database.parse_url()? {
            #[cfg(feature = "postgres")]
            (DatabaseKind::Postgres, url) => {
                self.migrate::<surebus::sqlx::Postgres>(url, context).await
            }
            #[cfg(feature = "sqlite")]
            (DatabaseKind::Sqlite, url) => {
                self.migrate::<surebus::sqlx::Sqlite>(url, context).await
            }
        }
    }

    async fn migrate<DB: Dialect>(&self, url: &str, context: &CommandContext) -> CliResult {
        if self.print || context.dry_run {
            let sql = SqlStore::<DB>::schema();
            return context.terminal.print_result(&json!({"sql": sql}), sql.trim_end());
        }
        let store = SqlStore::<DB>::connect(url).await.map_err(Error::from)?;
        store.migrate().await.map_err(Error::from)?;
        context.terminal.print_result(&json!({"migrated": true}), "The tables are up to date.")
    }
}
