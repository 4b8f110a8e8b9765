//! `send` and `publish`.

use surebus_integration_tests::wait_for_value;

use super::{fixture::CliFixture, output::extract_column};

super::fixture::on_every_broker!(
    sent_and_published_bodies_arrive_unchanged,
    nothing_is_sent_unless_all_input_is_valid,
);

async fn sent_and_published_bodies_arrive_unchanged(fixture: &CliFixture) {
    const BODY: &str = r#"{"order": "A1", "cents": 123456789012345678901234567890.10, "é": 1}"#;
    fixture.provision().await;
    let line =
        "send @ --type other --id-from /order --key-from /é --header h=a=b --correlation-id c";
    fixture.run_with_input(line, BODY).assert_contains(r#"Sent 1 message, with the id "A1""#);
    let lines = "\u{feff}{\"n\":1}\r\n\r\n{\"n\":2}\r\n";
    fixture
        .write_file("utf16", lines.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let sent = fixture.run("send @ utf16 --type cli.charge --json").parse_rows();
    assert_eq!(
        [extract_column(&sent, "line"), extract_column(&sent, "outcome")],
        [["1", "3"], ["sent", "sent"]]
    );
    let array = r#"[{"n":3}, {"n":4}]"#;
    fixture
        .run_with_input("publish --type cli.charge --topic @.events --array split", array)
        .assert_contains("Sent 2");
    fixture
        .run_with_input("publish --type @.events --id raw --content-type image/png", [0xff, 0])
        .assert_contains("Sent 1");
    fixture
        .run_with_input("send @ --type cli.charge --delay 30m", r#"{"n":5}"#)
        .assert_contains("Sent 1");

    let application = fixture.start_application(true).await;
    wait_for_value("the handled charges", vec![1, 2, 3, 4], async || fixture.handled_by("charge"))
        .await;
    fixture.wait_for_counts([0, 0, 2]).await;
    application.shutdown().await.unwrap();
    let mut rows = fixture.run("skipped show @ --show-body --json").parse_rows();
    rows.sort_by_key(|row| row["id"].to_string());
    let (exact, raw) = (&rows[0], &rows[1]);
    let parts = [&exact["body"], &exact["key"], &exact["headers"]["h"], &exact["correlation_id"]];
    assert_eq!(parts, [BODY, "1", "a=b", "c"]);
    assert_eq!([&raw["content_type"], &raw["body_base64"]], ["image/png", "/wA="]);
    assert_eq!(fixture.run("status @ --json").parse_rows()[0]["delayed"], 1);
}

async fn nothing_is_sent_unless_all_input_is_valid(fixture: &CliFixture) {
    fixture.provision().await;
    let large = format!("1\n\"{}\"", "x".repeat(fixture.bus.capabilities().limits.body_bytes));
    fixture
        .run_with_input("send @ --type t", large)
        .assert_exit_code(2, &["line 2", "size limit", "Nothing is sent"]);
    fixture
        .run_with_input("send @ --type t --id-from /id", "{\"id\":1}\n{}")
        .assert_exit_code(2, &["line 2", "/id"]);
    fixture.run_with_input("send @ --type t --dry-run", "1 2").assert_contains("Would send 2");
    fixture
        .run_with_input("send @-not --type t", "1 2")
        .assert_exit_code(1, &["Sent 0 of 2", "-not"]);
    // The second attempt shows that the first did not create the topic.
    for _ in 0..2 {
        fixture
            .run_with_input("publish --type @.typo", "1 2")
            .assert_exit_code(3, &["Sent 0 of 2", "nothing subscribes"]);
    }
    fixture.wait_for_counts([0, 0, 0]).await;
}
