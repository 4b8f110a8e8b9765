//! Interrupted commands, and messages that contain terminal control sequences.

use std::{collections::BTreeSet, io::Read, process::Stdio};

use surebus::transport::Envelope;
use surebus_integration_tests::wait_for_value;

use super::{
    fixture::{CliFixture, build_envelope},
    output::extract_column,
};
use crate::examples::Process;

super::fixture::on_every_broker!(
    a_replay_that_is_killed_halfway_loses_nothing,
    an_interrupt_or_a_closed_output_preserves_the_order,
    no_text_of_a_message_can_control_the_terminal,
);

async fn start_slow_replay(fixture: &CliFixture) -> Process {
    let replay = Process::start(&mut fixture.build_command("skipped replay @ --all --rate 10"));
    wait_for_value("the counts", true, async || {
        fixture.bus.waiting(&fixture.name).await.unwrap() >= 10
    })
    .await;
    replay
}

async fn a_replay_that_is_killed_halfway_loses_nothing(fixture: &CliFixture) {
    fixture.park_skipped((0..1500).map(build_envelope)).await;
    assert_eq!(start_slow_replay(fixture).await.kill().await, [""; 0]);
    // The broker releases the killed process's messages once it detects the disconnect.
    let is_released = async || {
        Some(fixture.fetch_status().await)
            .is_some_and(|fetch_status| fetch_status.waiting + fetch_status.skipped >= 1500)
    };
    wait_for_value("the counts", true, is_released).await;
    fixture.run("skipped replay @ --all").assert_contains("Replayed");

    let application = fixture.start_application(true).await;
    wait_for_value("the handled charges", 1500, async || {
        BTreeSet::from_iter(fixture.handled_by("charge")).len()
    })
    .await;
    fixture.wait_for_counts([0, 0, 0]).await;
    application.shutdown().await.unwrap();
    let duplicates = fixture.handled_by("charge").len() - 1500;
    assert!(duplicates < 10, "{duplicates} messages were replayed twice");
}

async fn an_interrupt_or_a_closed_output_preserves_the_order(fixture: &CliFixture) {
    fixture.park_skipped((0..1500).map(build_envelope)).await;
    let mut replay = start_slow_replay(fixture).await;
    replay.terminate();
    assert_eq!(replay.wait_for_exit().await.code(), Some(130), "{}", replay.output());
    let replayed: u64 = replay.lines()[0].split(' ').nth(1).unwrap().parse().unwrap();
    fixture.wait_for_counts([replayed, 0, 1500 - replayed]).await;

    let mut show = fixture.build_command("skipped show @");
    let mut show = show.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    show.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = show.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));

    let rest: Vec<_> = (replayed..1500).map(|n| format!("m{n}")).collect();
    assert_eq!(extract_column(&fixture.run("skipped show @ --json").parse_rows(), "id"), rest);
}

async fn no_text_of_a_message_can_control_the_terminal(fixture: &CliFixture) {
    const CONTROL_TEXT: &str = "a\x1b[2J\x07\r\n\u{9b}31m\x7f\u{202e}z";
    let headers = [CONTROL_TEXT, "surebus-error", "surebus-handler", "surebus-host"];
    let message = Envelope {
        id: Some(CONTROL_TEXT.into()),
        message_type: Some(CONTROL_TEXT.into()),
        correlation_id: Some(CONTROL_TEXT.into()),
        key: Some(CONTROL_TEXT.into()),
        headers: headers.map(|name| (name.into(), CONTROL_TEXT.into())).into(),
        body: CONTROL_TEXT.into(),
        ..Envelope::default()
    };
    fixture.park_skipped([message]).await;
    for line in ["skipped list @", "skipped show @ --show-body"] {
        let (table, json) = (
            fixture.run(line).assert_contains(r"a\u{1b}[2J"),
            fixture.run(&format!("{line} --json")),
        );
        for text in [table.combined_output(), json.combined_output()] {
            let is_unescaped = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
            assert!(!text.contains(is_unescaped) && !text.contains("\n\\u{9b}"), "{text:?}");
        }
        assert_eq!(json.parse_rows()[0]["error"], CONTROL_TEXT);
    }
}
