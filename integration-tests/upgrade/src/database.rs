//! The operations that the fixture needs from both SQL stores.

use surebus::{
    PostgresStore, SqliteStore,
    sqlx::{self, AssertSqlSafe},
    store::{OutboxStore, TransactionalStore, async_trait},
};

use crate::Error;

#[async_trait]
pub(crate) trait Database: TransactionalStore + OutboxStore {
    async fn begin_application_transaction(&self) -> Result<Self::Transaction, Error>;

    async fn commit_application_transaction(transaction: Self::Transaction) -> Result<(), Error>;

    async fn insert_effect(connection: &mut Self::Connection, label: &str) -> Result<(), Error>;

    async fn query_column(&self, sql: String) -> Result<Vec<String>, Error>;
}

macro_rules! impl_database {
    ($store:ty) => {
        #[async_trait]
        impl Database for $store {
            async fn begin_application_transaction(&self) -> Result<Self::Transaction, Error> {
                Ok(self.begin().await?)
            }

            async fn commit_application_transaction(
                transaction: Self::Transaction,
            ) -> Result<(), Error> {
                Ok(transaction.commit().await?)
            }

            async fn insert_effect(
                connection: &mut Self::Connection,
                label: &str,
            ) -> Result<(), Error> {
                let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(label);
                Ok(insert.execute(connection).await.map(drop)?)
            }

            async fn query_column(&self, sql: String) -> Result<Vec<String>, Error> {
                Ok(sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(self.pool()).await?)
            }
        }
    };
}

impl_database!(PostgresStore);
impl_database!(SqliteStore);
