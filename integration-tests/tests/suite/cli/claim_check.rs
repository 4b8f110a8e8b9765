//! The `--claim-check` option.

use surebus::{Blobs, prelude::*};
use surebus_integration_tests::wait_for_value;

use super::{
    fixture::{Charge, CliFixture},
    output::{extract_column, parse_json_lines},
};

super::fixture::on_every_broker!(large_bodies_are_sent_shown_replaced_exported_and_unpinned);

async fn large_bodies_are_sent_shown_replaced_exported_and_unpinned(fixture: &CliFixture) {
    let blob_directory = fixture.directory.path().join("blobs");
    let run_with_store = |line: &str, input: &str| {
        fixture.run_with_input(
            &format!("{line} --claim-check file://{}", blob_directory.display()),
            input,
        )
    };
    let count_pins = || blob_directory.join("claim-checks/pins").read_dir().unwrap().count();
    let build_large_body = |n: u32, failure: &str| {
        format!(r#"{{"n":{n},"failure":"{failure}","pad":"{}"}}"#, "x".repeat(3 << 20))
    };
    let handled = std::sync::Arc::clone(&fixture.handled);
    let handler = Handler::new("charge", move |charge: Charge, _: Context| {
        handled.lock().push(("charge", charge.n));
        async move { if charge.failure.is_empty() { Ok(()) } else { Err(charge.failure.into()) } }
    });
    let application = Bus::builder()
        .claim_check(ClaimCheck::new(Blobs::local(&blob_directory).unwrap()))
        .endpoint(Endpoint::new(&fixture.name).handler(handler));
    let application = application.connect(&fixture.url).await.unwrap();
    let bodies = [build_large_body(1, "no"), build_large_body(2, "no")];
    run_with_store("send @ --type cli.charge --id-from /n", &bodies.join("\n"))
        .assert_contains("Sent 2");
    fixture.wait_for_counts([0, 2, 0]).await;
    assert_eq!(count_pins(), 2);

    fixture
        .run("errors show @ --id 1 --show-body")
        .assert_contains("pass --claim-check")
        .assert_not_contains("xxx");
    let shown = run_with_store("errors show @ --id 1 --show-body --json", "").parse_rows();
    assert!(extract_column(&shown, "body") == bodies[..1]);
    run_with_store("errors replay @ --id 1 --body -", &build_large_body(7, ""))
        .assert_contains("Replayed 1");
    wait_for_value("the charges", vec![1, 2, 7], async || fixture.handled_by("charge")).await;
    application.shutdown().await.unwrap();
    assert_eq!(count_pins(), 1);

    fixture
        .run("errors purge @ --all --yes --export out")
        .assert_exit_code(1, &["pass --claim-check"]);
    fixture
        .run("errors purge @ --all --yes --export out --claim-check file:///dev/null/a?secret")
        .assert_exit_code(2, &["claim check"])
        .assert_not_contains("secret");
    run_with_store("errors purge @ --all --yes --export out", "").assert_contains("Purged 1");
    let exported =
        parse_json_lines(&std::fs::read_to_string(fixture.directory.path().join("out")).unwrap());
    assert!(extract_column(&exported, "body") == bodies[1..]);
    assert_eq!(count_pins(), 0);
}
