//! The contract tests of [`InboxStore`](surebus::store::InboxStore),
//! [`OutboxStore`](surebus::store::OutboxStore) and
//! [`TransactionalStore`](surebus::store::TransactionalStore).

mod fixtures;
pub mod inbox;
pub mod outbox;
pub mod transactions;

/// Generates a module with one test for each case of the listed contracts: any of `inbox`, `outbox`
/// and `transactions`.
///
/// The last argument is evaluated once for each test, and may `.await`. Its value is a pair of an
/// empty store and a guard, such as a temporary directory, that is dropped after the test.
///
/// ```
/// surebus_integration_tests::store_contracts!(
///     memory,
///     [inbox, outbox, transactions],
///     (surebus::MemoryStore::new(), ())
/// );
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! store_contracts {
    ($(#[$attribute:meta])* $name:ident, [$($contract:ident),+], $store:expr $(,)?) => {
        $crate::store_contracts!(@all [$(#[$attribute])*] $name $store, $($contract)+);
    };
    (@all $attributes:tt $name:ident $store:expr, $($contract:ident)+) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            $(mod $contract {
                #[allow(unused_imports)]
                use super::*;

                $crate::store_contracts!(@$contract $attributes $store);
            })+
        }
    };
    (@inbox $attributes:tt $store:expr) => {
        $crate::store_contracts!(@cases $attributes $store, inbox
            a_key_is_acquired_then_busy_then_done
            a_lease_expires_unless_its_owner_renews_it
            only_the_owner_releases_a_lease_and_done_records_are_kept
            keys_that_differ_in_any_way_are_different
            one_of_many_concurrent_owners_acquires_a_lease
            a_purge_deletes_only_expired_records_up_to_its_limit
            each_response_is_stored_with_its_own_record
            a_response_does_not_outlive_its_record
            a_background_renewal_extends_only_the_owners_leases
        );
    };
    (@outbox $attributes:tt $store:expr) => {
        $crate::store_contracts!(@cases $attributes $store, outbox
            rows_are_returned_unchanged_in_order_and_within_the_limit
            the_rows_of_different_buses_are_isolated
            one_owner_holds_the_relay_lease_until_it_is_released_or_expires
            a_replaced_owner_can_mark_rows_sent_but_not_failed
            a_failed_row_blocks_only_its_key_until_it_is_sent
            many_blocked_rows_are_sent_in_order_despite_further_failures
            a_dead_row_stays_until_it_is_retried_or_discarded
            a_scheduled_row_is_not_early_blocks_nothing_and_can_be_cancelled
            a_purge_deletes_only_old_sent_rows_up_to_its_limit
            an_insert_wakes_a_watcher
            an_id_with_another_fingerprint_matches_no_row
            a_scheduled_row_neither_blocks_nor_is_blocked
            the_backlog_shows_dead_failed_and_waiting_rows
            a_broker_is_swapped_only_from_the_expected_value
        );
    };
    (@transactions $attributes:tt $store:expr) => {
        $crate::store_contracts!(@cases $attributes $store, transactions
            the_inbox_record_and_the_outbox_rows_commit_atomically
            a_response_and_its_record_commit_atomically
            work_with_several_keys_is_done_if_any_is
            a_lease_blocks_a_transaction_until_it_expires
            one_of_many_concurrent_transactions_on_a_key_commits
            a_row_that_commits_late_is_not_skipped
        );
    };
    (@cases $attributes:tt $store:expr, $contract:ident $($case:ident)+) => {
        $($crate::store_contracts!(@one $attributes $store, $contract $case);)+
    };
    (@one [$($attribute:tt)*] $store:expr, $contract:ident $case:ident) => {
        #[test]
        $($attribute)*
        fn $case() {
            $crate::stores::run_case(async {
                let (store, _guard) = $store;
                $crate::stores::$contract::$case(&store).await;
            });
        }
    };
}

/// Runs one case.
pub fn run_case(case: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.unwrap().block_on(case);
}
