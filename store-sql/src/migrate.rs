//! Creates and verifies the schema. Migrations are additive, so an instance can run on the tables
//! of any later version.

use sqlx::SqlStr;
use surebus_core::store::{Store, StoreError, StoreId, async_trait};

use crate::{
    dialect::Dialect,
    search_path::{LAST_UNCHECKED_VERSION, Location, UPGRADED_MARKER_VERSION, locate_tables},
    session::Session,
    state::Access,
    store::SqlStore,
    transaction::Transaction,
};

const CREATE_MIGRATIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS surebus_migrations (version BIGINT PRIMARY KEY);\n";

impl<DB: Dialect> SqlStore<DB> {
    /// Creates or upgrades the store's tables. Several instances can call this concurrently. If the
    /// tables are up to date, it needs no `CREATE` privilege.
    ///
    /// On PostgreSQL the tables are created in the first schema of `search_path`. It is an error if
    /// they would shadow tables in a later schema that this installation may have been using.
    pub async fn migrate(&self) -> Result<(), StoreError> {
        let mut session = self.state.open_unverified_session(Access::Read).await?;
        if !DB::IS_EMBEDDED
            && let Location::LaterSchema(schema) = locate_tables(&mut session).await?
        {
            schema.verify_can_be_shadowed(&mut session).await?;
        } else if fetch_version(&mut session).await? >= DB::MIGRATIONS.len() {
            return Ok(());
        }
        drop(session);
        let (session, begin) = (
            self.state.open_unverified_session(Access::Write).await?,
            SqlStr::from_static(DB::BEGIN_WRITE),
        );
        let mut transaction = Transaction::begin_on(&self.state, session, begin).await?;
        transaction.run_script(DB::LOCK_SCHEMA.to_owned() + &build_preamble::<DB>()).await?;
        let version = fetch_recorded_version(transaction.session()).await?;
        for migration in migration_scripts::<DB>().skip(version) {
            transaction.run_script(migration).await?;
        }
        transaction.commit_internal().await
    }

    /// The SQL script that [`migrate`](Self::migrate) runs, for use with your own migration tool.
    /// It is idempotent.
    pub fn schema() -> String {
        migration_scripts::<DB>()
            .fold(build_preamble::<DB>(), |script, migration| script + "\n" + &migration)
    }
}

/// The statements that run before the migrations. On PostgreSQL they record
/// [`UPGRADED_MARKER_VERSION`] if the tables are at [`LAST_UNCHECKED_VERSION`].
fn build_preamble<DB: Dialect>() -> String {
    if DB::IS_EMBEDDED {
        return CREATE_MIGRATIONS_TABLE.to_owned();
    }
    format!(
        "{CREATE_MIGRATIONS_TABLE}INSERT INTO surebus_migrations \
         SELECT {UPGRADED_MARKER_VERSION} FROM surebus_migrations \
         HAVING max(version) = {LAST_UNCHECKED_VERSION} ON CONFLICT DO NOTHING;\n"
    )
}

async fn fetch_version<DB: Dialect>(session: &mut Session<DB>) -> Result<usize, StoreError> {
    if session.fetch(DB::FIND_MIGRATIONS_TABLE.into(), &[], |_| Ok(())).await?.is_empty() {
        return Ok(0);
    }
    fetch_recorded_version(session).await
}

fn migration_scripts<DB: Dialect>() -> impl Iterator<Item = String> {
    (1..).zip(DB::MIGRATIONS).map(|(version, sql): (u32, _)| {
        format!(
            "{sql}\nINSERT INTO surebus_migrations VALUES ({version}) ON CONFLICT DO NOTHING;\n"
        )
    })
}

async fn fetch_recorded_version<DB: Dialect>(
    session: &mut Session<DB>,
) -> Result<usize, StoreError> {
    let version =
        session.fetch_i64("SELECT max(version) FROM surebus_migrations".into(), &[]).await?;
    Ok(version.and_then(|version| version.try_into().ok()).unwrap_or(0))
}

#[async_trait]
impl<DB: Dialect> Store for SqlStore<DB> {
    fn id(&self) -> StoreId {
        self.state.id
    }

    async fn verify_schema(&self) -> Result<(), StoreError> {
        let version = fetch_version(&mut self.open_session(Access::Read).await?).await?;
        let required_version = DB::MIGRATIONS.len();
        if version >= required_version {
            return Ok(());
        }
        Err(StoreError::misconfigured(format!(
            "the surebus tables in {} are at version {version}, and {required_version} is required; call the \
             store's `migrate`, or run `surebus migrate`",
            DB::NAME
        )))
    }
}
