//! Runs the store contracts on each store.

use surebus::MemoryStore;
use surebus_integration_tests::store_contracts;

use super::databases::{create_postgres_store, create_sqlite_store};

store_contracts!(on_memory, [inbox, outbox, transactions], (MemoryStore::new(), ()));
store_contracts!(on_sqlite, [inbox, outbox, transactions], create_sqlite_store().await);
store_contracts!(
    #[ignore = "needs PostgreSQL"]
    on_postgres,
    [inbox, outbox, transactions],
    create_postgres_store().await
);
