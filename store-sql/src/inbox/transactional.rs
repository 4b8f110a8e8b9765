//! The transactions of transactional handlers.

use std::{error::Error, time::Duration};

use surebus_core::store::{
    BeginOutcome, InboxKey, InboxResponse, LeaseOutcome, StoreError, TransactionalStore,
    async_trait,
};

use super::{
    records::{acquire_keys, done_entries},
    responses::insert_responses,
};
use crate::{
    dialect::Dialect,
    error::{convert_handler_error, find_sqlx_error},
    store::SqlStore,
    transaction::Transaction,
};

/// The largest timeout that PostgreSQL accepts.
const MAX_IDLE_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

/// The pool connections that handlers' transactions leave for the store's other calls.
const RESERVED_CONNECTIONS: usize = 2;

#[async_trait]
impl<DB: Dialect> TransactionalStore for SqlStore<DB> {
    type Transaction = Transaction<DB>;

    fn max_transactions(&self) -> usize {
        let max_connections = self.pool().options().get_max_connections() as usize;
        if DB::IS_EMBEDDED { 1 } else { max_connections.saturating_sub(RESERVED_CONNECTIONS) }
    }

    async fn begin_transaction(
        &self,
        keys: &[InboxKey],
        retention: Duration,
        idle_timeout: Duration,
    ) -> Result<BeginOutcome<Transaction<DB>>, StoreError> {
        let (mut transaction, idle_timeout) = (
            Transaction::begin_for_handler(&self.state).await?,
            idle_timeout.min(MAX_IDLE_TIMEOUT),
        );
        let outcomes =
            acquire_keys(transaction.session(), &done_entries(keys), retention, Some(idle_timeout))
                .await?;
        if DB::IS_EMBEDDED {
            transaction.run_script("SAVEPOINT surebus".into()).await?;
        }
        Ok(match LeaseOutcome::combine(outcomes) {
            LeaseOutcome::Acquired => BeginOutcome::Open(transaction),
            LeaseOutcome::Busy(duration) => BeginOutcome::Busy(duration),
            LeaseOutcome::Done => BeginOutcome::Done,
        })
    }

    async fn write_responses(
        &self,
        transaction: &mut Transaction<DB>,
        responses: &[InboxResponse],
    ) -> Result<(), StoreError> {
        insert_responses(transaction.session(), responses).await
    }

    /// After some errors, SQLite rolls back and continues in autocommit mode. That rollback also
    /// removes the savepoint, so releasing it fails.
    async fn ensure_transaction_active(
        &self,
        transaction: &mut Transaction<DB>,
    ) -> Result<(), StoreError> {
        if !DB::IS_EMBEDDED {
            return Ok(());
        }
        transaction.run_script("RELEASE surebus".into()).await.map_err(|error| {
            match error.is_outage() {
                true => error,
                false => {
                    StoreError::refused("a statement of the handler rolled its transaction back")
                }
            }
        })
    }

    async fn commit_transaction(&self, transaction: Transaction<DB>) -> Result<(), StoreError> {
        transaction.commit_for_handler().await
    }

    async fn rollback_transaction(&self, transaction: Transaction<DB>) -> Result<(), StoreError> {
        transaction.rollback_for_handler().await
    }

    fn classify_handler_error(&self, error: &(dyn Error + 'static)) -> Option<StoreError> {
        let (class, text) = find_sqlx_error::<DB>(error)?;
        if class.affects_pool() {
            self.state.pool.evict_all();
        }
        convert_handler_error(class, text)
    }

    async fn wait_for_connection_loss(&self) -> StoreError {
        self.state.wait_for_connection_loss().await
    }
}
