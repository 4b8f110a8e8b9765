//! The list of the cases. A case that is missing from it is dead code, which does not compile.
//!
//! The capabilities that a case requires follow its name, in brackets.

use crate::{cases, harness::Case};

/// Invokes the macro `$then` of this crate with `$arguments`, followed by every case, by group.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_cases {
    ($then:ident $arguments:tt) => {
        $crate::$then! { $arguments
            cancelling {
                a_stored_schedule_cancels_its_own_message_from_any_bus [CancelSchedule]
                a_cancelled_publish_reaches_no_subscriber [CancelSchedule, ScheduledPublish]
                without_cancel_schedule_a_schedule_is_refused
            }
            claim_deletion {
                delete_after_consume_deletes_only_the_blob_of_a_completed_send
                a_duplicate_of_a_consumed_message_is_completed_and_not_parked
                a_blob_that_two_copies_share_outlives_the_first_to_complete [DelayedDelivery]
                a_delete_that_fails_is_counted_and_fails_no_message
                a_blob_outlives_its_retention_until_each_parked_copy_is_handled_or_purged
                the_blob_of_a_skipped_message_outlives_the_retention
                the_blob_of_a_delayed_send_outlives_the_retention [DelayedDelivery]
                the_blob_of_a_delayed_publish_outlives_the_retention [ScheduledPublish]
                the_blob_of_a_cancelled_send_is_kept_for_one_more_retention [CancelSchedule]
                a_bus_with_a_retention_sweeps_automatically_and_keeps_unrelated_keys
            }
            claim_failures {
                a_missing_oversize_or_altered_blob_parks_with_that_reason_until_restored
                an_invalid_reference_is_parked_and_never_reaches_the_store
                a_bus_without_a_claim_check_parks_a_reference_for_a_later_replay
                a_store_outage_pauses_the_endpoint_and_uses_no_attempt
                no_reference_is_sent_before_its_body_is_stored
                a_reference_is_not_parked_before_its_blob_is_pinned
            }
            claim_paths {
                a_50_megabyte_body_is_delivered_parked_and_replayed_intact
                the_reference_message_and_the_blob_keys_are_frozen
                a_body_is_stored_only_past_the_threshold_or_the_transports_limit
                batches_publishes_and_handlers_carry_large_bodies
                delays_and_redeliveries_carry_large_bodies [DelayedDelivery]
                requests_replies_and_faults_carry_large_bodies [Replies]
                an_outbox_row_holds_the_body_until_the_relay_stores_it
                a_body_is_read_once_for_all_siblings_and_not_at_all_for_a_duplicate
                large_and_small_messages_of_one_key_keep_their_order [OrderingByKey]
                a_translate_hook_receives_the_body_and_not_the_reference
                a_resend_uploads_nothing_again
            }
            crashes {
                a_crash_loses_nothing_and_records_nothing
                a_poison_message_is_parked_and_concurrent_messages_are_not [DeliveryCounting]
                a_healthy_suspect_runs_once_in_isolation [DeliveryCounting]
                a_healthy_suspect_survives_restarts [DeliveryCounting]
                disconnects_of_another_instance_do_not_park_a_suspect [DeliveryCounting]
                a_recently_disconnected_instance_parks_no_suspect [DeliveryCounting]
                an_instance_that_survived_a_suspect_resets_its_crash_count [DeliveryCounting]
                an_endpoint_does_not_spin_while_it_quarantines_a_suspect [DeliveryCounting]
            }
            delays {
                a_delayed_message_is_never_early_and_a_long_delay_blocks_no_other [DelayedDelivery]
                a_handlers_delayed_send_outlives_its_bus [DelayedDelivery]
                a_delayed_publish_is_never_early [ScheduledPublish]
                without_scheduled_publish_a_delayed_publish_is_refused
                a_delay_that_is_too_long_or_for_a_missing_endpoint_is_refused [DelayedDelivery]
                a_due_header_is_applied_only_if_it_is_valid [DelayedDelivery]
            }
            deploying {
                a_message_is_received_under_its_former_name_and_on_its_former_topic
                a_request_under_a_former_name_gets_its_fault_and_not_an_empty_response [Replies]
                a_renamed_handler_runs_pending_work_and_a_retired_one_counts_as_done
                the_inbox_deduplicates_under_either_name_of_a_renamed_handler
                a_rerun_after_a_rename_repeats_the_ids_of_its_sends
                an_unknown_message_is_skipped_after_its_grace_which_a_replay_resets
                    [DelayedDelivery]
                colliding_or_invalid_former_names_are_refused
                a_grace_on_an_ordered_endpoint_requires_allow_overtaking
                    [DelayedDelivery, OrderingByKey]
                two_versions_run_together_under_load_and_nothing_is_lost_parked_or_rerun
                    [DelayedDelivery]
            }
            faults {
                a_fault_is_stored_and_published_with_each_handlers_errors
                a_fault_omits_a_large_or_undecodable_body
                a_fault_omits_a_body_that_would_exceed_the_size_limit
                a_fault_never_causes_another
                a_fault_that_cannot_be_sent_is_counted_and_blocks_nothing
                faults_can_be_purged_and_not_replayed
            }
            flow_control {
                with_a_breaker_an_outage_longer_than_the_retries_parks_nothing
                without_a_breaker_the_same_outage_parks_most_messages
                an_open_breaker_starts_nothing_and_leaves_the_messages_with_the_broker
                a_probe_that_keeps_failing_is_released_five_times_and_then_parked
                the_kill_switch_trips_on_any_failure_and_then_admits_one_probe
                undecodable_and_skipped_messages_trip_nothing
                repeated_pauses_use_no_attempt_and_quarantine_nothing
                a_concurrency_limit_applies_only_to_its_own_handler
                a_rate_limit_delays_messages_and_fails_none
                a_rate_limit_over_the_maximum_hold_duration_is_refused_with_the_calculation
                an_invalid_limit_breaker_or_kill_switch_is_refused
            }
            golden {
                a_new_message_has_no_library_header
                a_delayed_message_has_a_due_header_only_if_delays_are_emulated [DelayedDelivery]
                derived_ids_and_the_causation_header_are_frozen
                derived_ids_of_sends_with_options_are_frozen
                the_headers_of_copies_and_the_body_of_a_fault_are_frozen [DelayedDelivery]
                the_spellings_of_reasons_and_queue_names_are_frozen
            }
            handler_sends {
                a_handlers_send_inherits_the_correlation_id_and_no_header
                derived_ids_repeat_on_a_rerun_and_differ_among_identical_sends
                the_sends_of_a_failed_attempt_are_discarded
                a_message_is_not_completed_until_its_handlers_sends_are_confirmed
                a_refused_send_is_the_handlers_permanent_failure
                an_unconfirmed_send_is_repeated_under_its_id_without_a_rerun
                a_context_that_outlives_its_attempt_refuses_to_send
                sends_that_differ_only_in_an_option_keep_their_ids_when_a_rerun_adds_one
                a_resent_send_is_not_overtaken_by_a_later_one_of_its_key
                a_refused_send_stops_its_key_and_a_replay_repeats_the_ids_of_the_others
                a_destination_that_keeps_failing_is_named_in_health_until_it_recovers
            }
            handlers {
                middleware_wraps_each_attempt_from_the_outside_in
                the_result_of_middleware_is_the_result_of_the_attempt
                a_failed_handlers_sends_are_discarded_even_if_middleware_ignores_the_error
                a_second_codec_shares_an_endpoint_and_is_used_for_its_faults
                dispatch_runs_every_handler_in_process_and_returns_every_failure
            }
            inbox {
                a_duplicate_is_completed_undecoded_and_counted
                each_endpoint_of_one_store_handles_the_event_that_it_published
                a_leased_message_runs_after_the_lease_expires_and_uses_no_attempt [OrderingByKey]
                a_lease_is_renewed_for_as_long_as_its_handler_runs
                only_success_is_recorded_and_a_replay_does_not_bypass_it
                a_transactional_handlers_sends_commit_with_its_writes
                a_store_outage_pauses_the_endpoint_and_parks_nothing
                a_crash_reruns_only_the_unfinished_handlers
                a_stale_lease_does_not_hide_a_poison_message_from_the_crash_guard [DeliveryCounting]
            }
            operating {
                a_printed_topology_is_all_that_its_application_needs
                an_unsubscribed_endpoint_keeps_its_messages_and_receives_no_more
                an_endpoint_is_removed_only_when_it_is_empty
                a_message_that_arrives_after_the_last_count_prevents_the_removal
                a_diagnosis_names_what_is_missing_and_changes_nothing
                a_replay_with_a_new_body_changes_only_the_body_of_one_message
                a_replay_respects_its_rate_and_stops_cleanly_on_request
                a_purge_deletes_nothing_that_was_not_exported_first
            }
            ordering {
                order_is_preserved_through_retries_and_a_crash_of_one_of_two_instances
                    [OrderingByKey]
                order_is_preserved_through_pauses_reconnections_and_restarts [OrderingByKey]
                order_is_preserved_through_a_circuit_breaker_and_its_probes [OrderingByKey]
                published_messages_keep_their_order [OrderingByKey]
                keys_run_concurrently_up_to_the_limit_and_each_key_sequentially [OrderingByKey]
                held_keys_show_in_health_and_stall_no_other [OrderingByKey]
                an_exhausted_message_can_be_parked_so_that_its_key_continues [OrderingByKey]
                redelivery_on_an_ordered_endpoint_requires_allow_overtaking
                    [OrderingByKey, DelayedDelivery]
                a_key_held_past_the_maximum_hold_duration_is_released_and_keeps_its_order
                    [OrderingByKey]
                an_ordered_endpoint_paused_in_an_outage_is_ready_after_it_and_resumes
                    [OrderingByKey]
                without_ordering_by_key_an_ordered_endpoint_is_refused
            }
            other_producers {
                a_charset_in_the_content_encoding_is_used_to_decode_the_body
                unknown_fields_and_any_content_type_are_ordinary_input
                a_header_that_is_not_text_is_handled_and_kept_by_a_copy
                an_unknown_type_is_skipped_intact_and_can_be_replayed_to_a_new_handler
                an_ignored_type_is_counted_and_assume_type_applies_only_to_untyped_messages
                ignoring_unknown_types_still_keeps_a_message_with_no_type
                a_message_with_no_id_gets_a_generated_one_that_its_copies_keep [DelayedDelivery]
                every_mutated_message_is_handled_or_parked
            }
            outages {
                an_endpoint_deleted_while_it_is_consumed_is_recreated
                an_outage_fails_readiness_and_not_liveness_until_it_ends
                start_up_fails_with_the_cause_unless_it_may_start_offline
                a_bus_that_never_reached_its_broker_fails_its_sends_and_still_stops
                an_outage_during_a_handler_loses_nothing_and_uses_no_attempt
                a_copy_that_cannot_be_stored_keeps_its_original_and_shows_in_health
                a_wait_that_would_pass_the_hold_deadline_releases_the_delivery
            }
            outbox {
                a_commit_sends_every_message_and_a_rollback_sends_none
                several_relays_send_each_row_once_and_each_key_in_order [OrderingByKey]
                a_refused_row_becomes_dead_and_blocks_its_key_until_retried_or_purged
                an_outage_of_the_broker_or_the_store_uses_no_attempt
                a_disconnected_relay_releases_its_lease_to_a_connected_one
                buses_that_share_a_store_send_only_their_own_rows
                an_outbox_gives_any_transport_scheduled_publishes_and_cancelling
                a_row_is_kept_until_it_is_durably_stored_or_handled
            }
            parked {
                browsing_never_reorders_even_when_it_stops_early
                errors_stay_and_keep_their_order_however_often_they_are_browsed
                each_filter_selects_its_messages_for_browse_purge_and_replay
                a_replay_preserves_the_message_and_resets_its_attempt_counts [DelayedDelivery]
                a_replay_runs_only_the_pending_handlers_by_default
                a_replay_ends_even_though_every_message_fails_again
                a_replay_removes_no_message_whose_copy_is_unconfirmed
                a_scan_covers_only_the_messages_parked_before_it_started
                inspecting_a_missing_endpoint_is_an_error_and_not_an_empty_list
            }
            publishing {
                a_publish_reaches_every_subscriber_and_a_send_only_one
                a_publish_with_no_subscriber_succeeds_and_reaches_no_later_one
                a_publish_is_queued_for_a_stopped_subscriber
                each_type_on_a_shared_topic_is_handled_once_or_skipped
                a_redelivery_or_a_replay_reaches_no_other_subscriber [DelayedDelivery]
                running_subscribers_restore_a_deleted_topic_and_miss_no_publish
            }
            receiving {
                instances_of_one_endpoint_share_its_messages
                an_endpoint_reaches_its_concurrency_and_never_exceeds_it
                a_blocked_message_neither_blocks_later_ones_nor_is_completed_with_them
                a_dropped_delivery_is_delivered_again_with_the_correct_count
                a_receiver_respects_its_prefetch_and_the_order_of_one_key
                removing_an_endpoint_deletes_it_with_all_its_messages
            }
            redaction {
                no_payload_or_header_value_reaches_logs_errors_or_debug
            }
            requests {
                a_thousand_concurrent_requests_each_get_their_own_response [Replies]
                a_requester_gets_the_fault_as_soon_as_its_request_is_parked [Replies]
                an_expired_request_is_not_run_until_an_operator_replays_it [Replies]
                dropping_a_request_frees_its_id_and_its_late_reply_is_only_counted [Replies]
                a_reply_that_cannot_be_delivered_is_counted_and_reruns_nothing [Replies]
                a_request_to_a_missing_endpoint_is_refused_without_waiting [Replies]
                requests_work_again_after_an_outage_and_end_with_the_bus [Replies]
                without_replies_a_request_is_refused
            }
            retry {
                with_no_policy_a_failure_parks_the_original_immediately
                a_retry_waits_its_backoff_and_ends_at_the_first_success
                retry_3_with_redelivery_3_is_12_invocations [DelayedDelivery]
                a_redelivery_outlives_the_bus_that_scheduled_it [DelayedDelivery]
                a_permanent_error_skips_retry_and_redelivery
                a_timeout_cancels_the_attempt_and_counts_as_a_failure
                a_panic_is_a_failed_attempt_and_the_endpoint_continues
                an_undecodable_body_is_parked_intact_without_an_attempt
            }
            sending {
                a_sent_message_is_handled_once_under_its_id
                id_key_correlation_and_headers_arrive_verbatim
                an_empty_id_key_or_correlation_id_is_none
                a_caller_cannot_set_the_librarys_headers
                a_send_to_a_missing_endpoint_is_refused_and_creates_nothing
                a_refusal_is_returned_to_its_own_sender_among_many_in_flight
                a_message_over_a_size_limit_is_refused_with_that_limit
                an_unknown_outcome_carries_the_id_to_resend_under
                a_send_that_times_out_reports_whether_it_may_have_been_stored
                a_send_is_retried_through_a_short_outage
                every_message_of_a_batch_is_handled_under_its_returned_id
                a_batch_reports_the_outcome_of_each_message
            }
            shutdown {
                a_shutdown_finishes_running_handlers_and_their_sends_and_starts_no_more
                a_drain_timeout_uses_no_attempt
                a_healthy_message_survives_100_restarts
                a_shutdown_in_a_retry_backoff_releases_the_message
                a_sibling_that_finished_before_the_deadline_does_not_run_again
                dropping_the_last_handle_stops_the_bus
            }
            siblings {
                every_sibling_runs_and_every_failure_is_listed
                mixed_failures_redeliver_for_some_and_park_for_the_rest [DelayedDelivery]
                a_shared_redelivery_is_early_for_no_sibling [DelayedDelivery]
                a_pending_list_applies_only_if_it_is_well_formed_and_matches_endpoint_and_id
                a_forged_counter_can_neither_lose_a_message_nor_make_it_loop [DelayedDelivery]
                a_message_pending_for_an_unknown_handler_is_skipped_and_never_completed
            }
            size_limits {
                a_maximum_size_message_parks_intact_with_a_truncated_error
                a_message_whose_headers_are_at_the_limit_still_parks
            }
            start_up {
                only_a_default_timeout_is_reduced_to_fit_the_maximum_hold_duration
                a_producer_can_be_deployed_before_its_peers
                verify_only_creates_nothing_and_runs_on_an_existing_topology
                instances_that_start_concurrently_provision_one_endpoint
                a_maximum_length_name_works_with_every_suffix
                an_invalid_configuration_is_refused_before_anything_is_provisioned
                the_worst_case_of_the_retries_must_fit_the_maximum_hold_duration
                exactly_the_capabilities_declared_as_unsupported_are_refused
                without_delayed_delivery_redelivery_and_delays_are_refused
            }
            translating {
                handlers_see_the_translation_and_every_copy_is_of_the_original
                a_hook_that_fails_or_panics_parks_the_original_and_the_endpoint_continues
            }
        }
    };
}

macro_rules! find {
    ($path:ident $($group:ident { $($case:ident $([$($required:ident),+])?)* })*) => {
        match $path {
            $($(concat!(stringify!($group), "::", stringify!($case)) => {
                Case(|test| Box::pin(cases::$group::$case(test)))
            })*)*
            _ => panic!("no case is named {:?}", $path),
        }
    };
}
pub(crate) use find;

/// Returns the case at `path`, which has the form `group::name`.
pub fn case(path: &str) -> Case {
    __with_cases!(find path)
}
