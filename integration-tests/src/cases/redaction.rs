//! Payloads stay out of logs, errors and `Debug` output.

use super::prelude::*;

const SECRET: &str = "4111-secret";

pub async fn no_payload_or_header_value_reaches_logs_errors_or_debug(test: &TestContext) {
    let handler = Handler::new("work", async |_: Job, ctx: Context| {
        Err(format!("{ctx:?} {:?}", ctx.headers()).into())
    });
    let endpoint = main_endpoint([handler.retry(Retry::fixed(2, MIN_DELAY))]);
    let mut output = format!("{endpoint:?}");
    let bus = test.start_endpoint(endpoint).await;
    let message = Job { n: 0, text: SECRET.into() };
    let options = SendOptions::new().header("authorization", SECRET);
    output += &format!("{options:?} {:?}", test.client.send("nowhere", &message).await);
    output += &format!("{:?}", bus.dispatch(&message).await);
    test.client.send_with(MAIN, &message, options).await.unwrap();
    let ill_typed = format!(r#"{{"n": "{SECRET}", "text": ""}}"#);
    test.send_raw(&Envelope { body: ill_typed.into(), ..envelope(&message) }).await;
    test.send_raw(&Envelope { message_type: Some("unknown".into()), ..envelope(&message) }).await;

    let (errors, skipped) = (
        test.wait_for_parked::<2>(QueueKind::Error).await,
        test.wait_for_parked::<1>(QueueKind::Skipped).await,
    );
    let faults = test
        .wait_for_parked::<2>(QueueKind::Fault)
        .await
        .map(|fault| fault.decode::<Fault<Job>>().unwrap());
    test.shutdown_and_assert_counts(&bus, 2, 1).await;
    let causes = errors.each_ref().map(|parked| parked.error());
    let sent = test.client_transport.attempted_sends(Job::NAME);
    output += &format!("{errors:?} {causes:?} {skipped:?} {faults:?} {sent:?} {bus:?}");
    assert_contains_all(
        test.logs(),
        &["retrying", "parked in main_error", "parked in main_skipped"],
    );
    output += &test.logs();
    let as_numbers = format!("{:?}", SECRET.as_bytes()).replace(['[', ']'], "");
    assert!(!output.contains(SECRET) && !output.contains(&as_numbers), "{output}");
}
