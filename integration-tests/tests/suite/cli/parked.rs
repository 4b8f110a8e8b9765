//! `errors`, `skipped` and `faults`.

use serde_json::json;
use surebus::transport::Envelope;
use surebus_integration_tests::wait_for_value;

use super::{
    fixture::{CliFixture, build_envelope},
    output::{extract_column, parse_json_lines, run_process},
};

super::fixture::on_every_broker!(
    three_causes_are_listed_one_is_replayed_one_is_purged_and_the_counts_add_up,
    each_filter_selects_its_messages_and_bodies_are_printed_only_on_request,
    a_message_is_replayed_to_all_handlers_with_a_replaced_body,
    a_purge_prompts_and_deletes_only_exported_messages,
);

/// Distributes `n` over three causes: 50%, 30% and 20%.
fn build_error_text(n: u32) -> String {
    match n % 10 {
        0..5 => format!("the gateway gave status 503 for order A{n}"),
        5..8 => format!("the gateway gave status 402 for order A{n}"),
        _ => "the account is closed".to_owned(),
    }
}

async fn three_causes_are_listed_one_is_replayed_one_is_purged_and_the_counts_add_up(
    fixture: &CliFixture,
) {
    let tenth = if std::env::var_os("SUREBUS_TEST_FULL").is_some() { 1000 } else { 130 };
    fixture.park_failed((0..10 * tenth).map(build_error_text)).await;
    fixture
        .run("errors list @")
        .assert_contains("charge: the gateway gave status 503 for order #")
        .assert_contains("3 causes");
    let groups = fixture.run("errors list @ --json").parse_rows();
    assert_eq!(
        extract_column(&groups, "count"),
        [5, 3, 2].map(|tenths| (tenths * tenth).to_string())
    );
    let causes = extract_column(&groups, "cause");

    fixture
        .run(&format!("errors replay @ --cause {} --dry-run", causes[0]))
        .assert_contains(&format!("Would replay {} failed", 5 * tenth));
    fixture
        .run(&format!("errors replay @ --cause {}", causes[0]))
        .assert_contains(&format!("Replayed {} failed", 5 * tenth));
    let purged =
        fixture.run(&format!("errors purge @ --cause {} --yes --json", causes[1])).parse_rows();
    assert_eq!(purged, [json!({"endpoint": fixture.name, "count": 3 * tenth, "dry_run": false})]);
    fixture.wait_for_counts([5, 2, 0].map(|tenths| u64::from(tenths * tenth))).await;
    let status = &fixture.run("status @ --json").parse_rows()[0];
    assert_eq!([&status["waiting"], &status["errors"]], [5 * tenth, 2 * tenth]);
    assert_eq!(fixture.run("errors list @ --json").parse_rows(), groups[2..]);

    let application = fixture.start_application(true).await;
    let replayed: Vec<_> = (0..10 * tenth).filter(|n| n % 10 < 5).collect();
    wait_for_value("the handled charges", replayed.len(), async || {
        fixture.handled_by("charge").len()
    })
    .await;
    application.shutdown().await.unwrap();
    assert_eq!((fixture.handled_by("charge"), fixture.handled_by("audit")), (replayed, vec![]));
}

async fn each_filter_selects_its_messages_and_bodies_are_printed_only_on_request(
    fixture: &CliFixture,
) {
    fixture.park_failed([0, 5, 8].map(build_error_text)).await;
    wait_for_value("the counts", 3, async || fixture.fetch_status().await.faults).await;
    let cases = [
        ("errors show @ --id m2 --id m0", "m0 m2"),
        ("errors show @ --error 402 --type cli.charge --handler charge", "m1"),
        ("errors show @ --reason exhausted --newer-than 1h --older-than 1ms", "m0 m1 m2"),
        ("faults show @ --error gateway --handler charge --newer-than 1h", "m0 m1"),
    ];
    for (line, expected) in cases {
        let mut ids = extract_column(&fixture.run(&format!("{line} --json")).parse_rows(), "id");
        ids.sort();
        assert_eq!(ids.join(" "), expected, "{line}");
    }
    for filter in [
        "--older-than 1h",
        "--newer-than 1ms",
        "--handler audit",
        "--type other",
        "--reason crashed",
    ] {
        fixture
            .run(&format!("errors show @ {filter}"))
            .assert_exit_code(3, &["no message matches"]);
    }
    assert_eq!(fixture.run("errors show @ --limit 2 --json").parse_rows().len(), 2);

    for line in ["errors show @", "errors show @ --json", "faults show @"] {
        fixture
            .run(line)
            .assert_contains("the account is closed")
            .assert_not_contains("failure")
            .assert_not_contains("t0ken");
    }
    fixture
        .run("errors show @ --id m2 --show-body")
        .assert_exit_code(0, &[r#"{"n":2,"failure""#, "token: t0ken"]);
    fixture.run("faults list @").assert_contains("3 faults").assert_contains("3 causes");
    fixture.run("faults purge @ --id m1 --yes").assert_contains("Purged 1 fault");
    fixture.run("faults replay @ --all").assert_exit_code(2, &["replay"]);
    fixture.run("errors list @-not").assert_exit_code(3, &["-not"]);
    fixture.wait_for_counts([0, 3, 0]).await;
}

async fn a_message_is_replayed_to_all_handlers_with_a_replaced_body(fixture: &CliFixture) {
    fixture.park_failed([0, 0].map(build_error_text)).await;
    fixture.write_file("fixed.json", "\u{feff}{\r\n  \"n\": 7\r\n}\r\n");
    fixture
        .run_with_input("errors replay @ --id m0 --body -", "{\"n\":")
        .assert_exit_code(2, &["not JSON", "line 1"]);
    fixture
        .run_with_input("errors replay @ --id m0 --body -", "1 2")
        .assert_exit_code(2, &["2 JSON values"]);
    fixture
        .run("errors replay @ --id m9 --body fixed.json")
        .assert_exit_code(3, &["no message matches"]);
    fixture
        .run("errors replay @ --id m0 --body fixed.json --drop-pending")
        .assert_contains("Replayed 1 failed");

    let application = fixture.start_application(false).await;
    wait_for_value("the handled charges", [vec![7], vec![7]], async || {
        ["charge", "audit"].map(|handler| fixture.handled_by(handler))
    })
    .await;
    application.shutdown().await.unwrap();
    assert_eq!(extract_column(&fixture.run("errors show @ --json").parse_rows(), "id"), ["m1"]);
}

async fn a_purge_prompts_and_deletes_only_exported_messages(fixture: &CliFixture) {
    let headers = [("token".into(), "t0ken".into())].into();
    let binary = Envelope {
        body: vec![0xff, 0].into(),
        key: Some("k".into()),
        headers,
        ..build_envelope(1)
    };
    fixture.park_skipped([build_envelope(0), binary, build_envelope(2)]).await;
    fixture.write_file("taken", "earlier");
    fixture
        .run_with_input("skipped purge @ --all --export out", "n\n")
        .assert_exit_code(1, &["Delete 3 skipped", "not yes"]);
    fixture.run("skipped purge @ --all").assert_exit_code(1, &["--yes"]);
    fixture
        .run("skipped purge @ --all --dry-run --yes --export out")
        .assert_contains("Would purge 3");
    fixture
        .run("skipped purge @ --all --yes --export taken")
        .assert_exit_code(2, &["already exists"]);
    fixture
        .run("skipped purge @ --all --yes --export no/such")
        .assert_exit_code(1, &["has not been deleted"]);
    // With a file size limit of 0, creating the export succeeds and writing to it fails.
    let mut limited_shell = std::process::Command::new("sh");
    let purge = fixture.build_command("skipped purge @ --all --yes --export full");
    limited_shell.args(["-c", r#"trap "" XFSZ; ulimit -f 0; exec "$@""#, "sh"]);
    limited_shell.arg(purge.get_program()).args(purge.get_args()).env("BUS_URL", &fixture.url);
    run_process(limited_shell.current_dir(&fixture.directory), b"")
        .assert_exit_code(1, &["cannot export to full"]);
    assert_eq!(
        extract_column(&fixture.run("skipped show @ --json").parse_rows(), "id"),
        ["m0", "m1", "m2"]
    );

    fixture
        .run_with_input("skipped purge @ --all --limit 2 --export out", "y\n")
        .assert_contains("Purged 2 skipped");
    let path = fixture.directory.path().join("out");
    let rows = parse_json_lines(&std::fs::read_to_string(&path).unwrap());
    assert_eq!(extract_column(&rows, "id"), ["m0", "m1"]);
    let exported =
        [&rows[0]["body"], &rows[1]["body_base64"], &rows[1]["key"], &rows[1]["headers"]["token"]];
    assert_eq!(exported, [r#"{"n":0}"#, "/wA=", "k", "t0ken"]);
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
    fixture.wait_for_counts([0, 0, 1]).await;
}
