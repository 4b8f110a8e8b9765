//! Which schema of PostgreSQL's search path holds the tables.

use surebus::store::{OutboxStore, Store};
use surebus_integration_tests::assert_contains_all;
use surebus_store_sql::PostgresStore;

use super::databases::{Role, Schema, create_postgres_store, execute_sql, query_number};
use crate::servers;

const COUNT_TABLES: &str = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()";

async fn connect_with_path(server_url: &str, search_path: &str) -> PostgresStore {
    let mut url = url::Url::parse(server_url).unwrap();
    url.query_pairs_mut().append_pair("options[search_path]", search_path);
    PostgresStore::connect(url.as_str()).await.unwrap()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_first_schema_is_used_although_a_later_one_has_the_tables() {
    let ((_, production), staging) = (create_postgres_store().await, Schema::new().await);
    let search_path = format!("{},{}", staging.name, production.name);
    let store = connect_with_path(&servers::postgres::get_shared_url().await, &search_path).await;
    assert_contains_all(
        store.verify_schema().await.unwrap_err(),
        &[&staging.name, &production.name, "migrate"],
    );
    // A bus that started offline has skipped the check.
    store.acquire_relay_lease("shop", 1, Default::default()).await.unwrap_err();

    store.migrate().await.unwrap();
    store.verify_schema().await.unwrap();
    store.acquire_relay_lease("shop", 1, Default::default()).await.unwrap();
    let count_leases = "SELECT count(*) FROM surebus_relay";
    assert_eq!(query_number(&staging.url, count_leases).await, 1);
    assert_eq!(query_number(&production.url, count_leases).await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_first_schema_that_does_not_exist_is_refused() {
    let (_, production) = create_postgres_store().await;
    let search_path = format!("no_such_schema,{}", production.name);
    let store = connect_with_path(&servers::postgres::get_shared_url().await, &search_path).await;
    assert_contains_all(store.migrate().await.unwrap_err(), &["no_such_schema", "search_path"]);
    assert_contains_all(
        store.verify_schema().await.unwrap_err(),
        &["no_such_schema", "search_path"],
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn migrate_does_not_hide_version_1_tables_in_a_later_schema() {
    for uses_printed_script in [false, true] {
        let (first, later) = (Schema::new().await, Schema::new().await);
        let version_1 = include_str!("../../../../store-sql/migrations/postgres/1.sql");
        let versions = "CREATE TABLE surebus_migrations (version BIGINT PRIMARY KEY); \
                    INSERT INTO surebus_migrations VALUES (1)";
        execute_sql(&later.url, &format!("{versions}; {version_1}")).await;
        let search_path = format!("{},{}", first.name, later.name);
        let store =
            connect_with_path(&servers::postgres::get_shared_url().await, &search_path).await;
        assert_contains_all(
            store.migrate().await.unwrap_err(),
            &[&first.name, &later.name, "search_path"],
        );
        assert_eq!(query_number(&first.url, COUNT_TABLES).await, 0);
        assert_eq!(
            query_number(&later.url, "SELECT max(version) FROM surebus_migrations").await,
            1
        );
        if uses_printed_script {
            execute_sql(&later.url, &PostgresStore::schema()).await;
        } else {
            PostgresStore::connect(&later.url).await.unwrap().migrate().await.unwrap();
        }
        assert_contains_all(store.migrate().await.unwrap_err(), &[&first.name, &later.name]);

        // Create separate tables as the error message suggests.
        PostgresStore::connect(&first.url).await.unwrap().migrate().await.unwrap();
        store.migrate().await.unwrap();
        store.verify_schema().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn migrate_does_not_hide_tables_behind_the_users_own_schema() {
    let ((_, shared), role) = (create_postgres_store().await, Role::create().await);
    let (schema, user) = (&shared.name, &role.name);
    let grant = format!(
        "GRANT USAGE ON SCHEMA {schema} TO {user}; \
         GRANT ALL ON ALL TABLES IN SCHEMA {schema} TO {user}"
    );
    execute_sql(&role.admin_url, &grant).await;
    let store = connect_with_path(&role.url, &format!("\"$user\",{schema}")).await;
    assert_contains_all(store.migrate().await.unwrap_err(), &[user, schema, "search_path"]);
    assert_eq!(query_number(&role.url, COUNT_TABLES).await, 0);

    execute_sql(&role.admin_url, &format!("DROP SCHEMA {user}")).await;
    store.migrate().await.unwrap();
    store.verify_schema().await.unwrap();
}
