//! Any message that the broker accepted can be parked.

use std::time::Duration;

use surebus::Headers;

use super::prelude::*;

/// Headers of slightly under `bytes` in total, each small enough for any broker.
fn build_headers(bytes: usize) -> Headers {
    let count = bytes.div_ceil(4096);
    (0..count).map(|n| (format!("h{n:05}"), "x".repeat(bytes / count - 32).into())).collect()
}

/// A handler that always fails with a megabyte of text in characters of 1 to 4 bytes.
fn long_error_handler(test: &TestContext) -> Handler {
    let handler =
        Calls::<Job>::new().sync_handler("work", |_, _| Err("é✓🦀\n\"".repeat(100_000).into()));
    let redeliveries = test.client.capabilities().has(Capability::DelayedDelivery).into();
    handler.redelivery(Redelivery::fixed(redeliveries, Duration::ZERO))
}

pub async fn a_maximum_size_message_parks_intact_with_a_truncated_error(test: &TestContext) {
    let (limits, bus) =
        (test.limits(), test.start_endpoint(main_endpoint([long_error_handler(test)])).await);
    let (message, headers) =
        (Job::of_size(limits.body_bytes), build_headers(limits.header_bytes - 8192 - 256));
    let add_header = |options: SendOptions, (name, value): (&String, &surebus::HeaderValue)| {
        options.header(name, value.as_str().unwrap())
    };
    let id =
        test.client.send_with(MAIN, &message, headers.iter().fold(SendOptions::new(), add_header));
    let sent = Envelope { id: Some(id.await.unwrap()), headers, ..envelope(&message) };

    let [parked] = test.wait_for_parked(QueueKind::Error).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_copy(parked.envelope(), &sent);
    let error = parked.error().unwrap();
    assert!(error.starts_with("work: é✓🦀\n\"") && error.ends_with('…') && error.len() <= 4096);
    let [fault] = test.wait_for_parked(QueueKind::Fault).await;
    assert_eq!(fault.decode::<Fault<Job>>().unwrap().message, None);
}

pub async fn a_message_whose_headers_are_at_the_limit_still_parks(test: &TestContext) {
    let bus = test.start_endpoint(main_endpoint([long_error_handler(test)])).await;
    let mut failing = envelope(&job(0));
    failing.headers = build_headers(test.limits().header_bytes - 256);
    failing.headers.insert("small".into(), "kept".into());
    // The 64 bytes that remain are fewer than any parked copy adds, so a header must be dropped.
    failing.headers.insert("padding".into(), "".into());
    let padding_bytes = test.limits().header_bytes - 64 - failing.headers_size();
    failing.headers.insert("padding".into(), "x".repeat(padding_bytes).into());
    test.send_raw(&failing).await;
    let (id, message_type) = (Some("unknown".into()), Some("unknown".into()));
    test.send_raw(&Envelope { id, message_type, ..failing.clone() }).await;

    let ([error], [skipped]) = (
        test.wait_for_parked(QueueKind::Error).await,
        test.wait_for_parked(QueueKind::Skipped).await,
    );
    test.shutdown_and_assert_counts(&bus, 1, 1).await;
    for (parked, reason) in [(error, Reason::Exhausted), (skipped, Reason::UnknownType)] {
        assert_eq!((parked.reason(), parked.body()), (reason, &failing.body[..]));
        assert_eq!(parked.header("small"), Some("kept"));
        let names = failing.headers.keys().map(String::as_str);
        let dropped = Vec::from_iter(names.filter(|name| !parked.headers().contains_key(*name)));
        assert!(!dropped.is_empty(), "the copy that is parked as {reason} has every header");
        assert_contains_all(parked.header("surebus-dropped-headers").unwrap(), &dropped);
    }
}
