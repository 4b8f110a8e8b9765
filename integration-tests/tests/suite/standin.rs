//! The Service Bus stand-in, checked by Microsoft's own SDK. The checks are in `python/standin/`.

mod protocol;

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use crate::servers::asb::{self, DedicatedServer, Rights};
use crate::servers::{build_python_command, get_python_program_path};

const SHORT_TIMEOUT: Duration = Duration::from_secs(3);
const HOUR: Duration = Duration::from_secs(3600);

/// Runs one Python check against a dedicated server. Each line that it prints requests a fault.
fn run_check(module: &str, name: &str) {
    let server = DedicatedServer::start();
    server.allow_bearer("current", Rights::MANAGE, SystemTime::now() + HOUR);
    server.allow_bearer("expired", Rights::MANAGE, SystemTime::now() - HOUR);
    let tls = server.tls_ports().unwrap();
    let mut child = build_python_command()
        .arg("-B")
        .arg(get_python_program_path("standin"))
        .args([module, name])
        .env("STANDIN_MANAGE", server.url())
        .env("STANDIN_SEND", server.connection_string(Rights::SEND))
        .env("STANDIN_LISTEN", server.connection_string(Rights::LISTEN))
        .env("STANDIN_AMQPS", format!("localhost:{}", tls.amqp))
        .env("STANDIN_HTTPS", format!("localhost:{}", tls.http))
        .env("STANDIN_CA", &server.certificates().ca)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();

    let (mut stdin, faults) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let output = std::thread::spawn(|| child.wait_with_output());
    for fault in BufReader::new(faults).lines() {
        match fault.unwrap().as_str() {
            "detach links" => server.detach_links(),
            "drop connections" => server.drop_connections(),
            "lose locks" => server.discard_locks(),
            "restore locks" => server.shorten_locks(HOUR),
            "shorten auto-delete" => server.shorten_auto_delete(SHORT_TIMEOUT),
            "shorten idle" => server.shorten_idle(SHORT_TIMEOUT),
            "shorten locks" => server.shorten_locks(SHORT_TIMEOUT),
            "shorten tokens" => server.shorten_tokens(SHORT_TIMEOUT),
            "throttle two" => server.throttle(2),
            "withhold credit" => server.withhold_credit(true),
            other => panic!("the check requested an unknown fault: {other}"),
        }
        writeln!(stdin).unwrap();
    }
    let output = output.join().unwrap().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}\n{:#?}", server.activity());
}

macro_rules! checks {
    ($($module:ident: $($name:ident),+;)+) => {$($(
        #[test]
        #[ignore = "needs Python"]
        fn $name() {
            run_check(stringify!($module), stringify!($name));
        }
    )+)+};
}

checks! {
    messaging:
        a_message_arrives_unchanged_and_is_removed_on_completion,
        batches_arrive_in_order_and_peeks_are_paginated,
        abandoning_dead_letters_at_the_max_delivery_count,
        a_dead_letter_keeps_its_reason_and_rejects_dead_lettering,
        a_scheduled_message_is_delivered_when_due_unless_cancelled,
        a_deferred_message_is_received_only_by_sequence_number,
        duplicates_are_dropped_even_when_scheduled,
        an_expired_message_is_dropped_or_dead_lettered,
        a_subscription_forwards_until_its_target_is_deleted;
    sessions:
        a_session_has_one_receiver_and_keeps_its_order,
        a_waiting_receiver_gets_the_session_whose_lock_expires,
        session_use_must_match_requires_session;
    refusals:
        oversized_messages_and_properties_are_refused,
        an_entity_that_cannot_serve_a_link_refuses_it,
        a_key_has_only_its_own_rights,
        a_signature_must_be_valid_and_cover_the_entity,
        only_unexpired_bearer_tokens_are_accepted_over_tls;
    faults:
        a_lock_can_be_renewed_until_it_is_lost,
        lock_expiry_counts_as_a_delivery_but_link_closure_does_not,
        a_dropped_connection_counts_as_a_delivery,
        a_throttled_request_has_no_effect,
        a_transfer_without_credit_is_refused,
        a_link_is_detached_when_forced_or_idle,
        a_link_is_detached_when_its_token_expires,
        an_idle_entity_is_deleted_only_with_auto_delete_on_idle;
    management:
        settings_are_kept_and_can_be_updated,
        invalid_names_and_settings_are_refused,
        counts_distinguish_active_scheduled_and_dead_letters,
        a_long_list_is_paginated,
        malformed_and_unauthorized_requests_are_refused,
        a_rule_filters_the_messages_of_a_subscription;
}

/// The shared server is reachable at its AMQP and management addresses, however it was started.
#[tokio::test]
#[ignore = "needs Python and Service Bus"]
async fn the_shared_namespace_is_reachable_by_its_connection_string() {
    let program = get_python_program_path("standin/shared.py");
    let output = build_python_command()
        .arg("-B")
        .arg(program)
        .env("ASB", asb::get_shared_url().await)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
