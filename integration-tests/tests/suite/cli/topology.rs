//! `provision`, `status`, `doctor`, `unsubscribe` and `remove`.

use super::{
    fixture::{CliFixture, build_envelope},
    output::extract_column,
};

super::fixture::on_every_broker!(an_endpoint_is_provisioned_diagnosed_unsubscribed_and_removed);

async fn an_endpoint_is_provisioned_diagnosed_unsubscribed_and_removed(fixture: &CliFixture) {
    let (topology, is_amqp) = (fixture.topology().to_json(), fixture.url.starts_with("amqp"));
    fixture.write_file("topology.json", &topology);
    fixture.run("provision topology.json --dry-run").assert_contains("First missing entity");
    fixture
        .run("doctor --topology topology.json")
        .assert_exit_code(1, &["PROBLEM", "provision the topology"]);
    fixture.run("status @").assert_exit_code(3, &[&fixture.name]);
    for _ in 0..2 {
        fixture
            .run_with_input("provision -", &topology)
            .assert_contains("Provisioned 1 endpoint and 1 topic");
    }
    fixture.run("doctor --topology topology.json").assert_contains("exists, with all its parts");
    fixture.run("status --topology topology.json").assert_exit_code(0, &["WAITING", &fixture.name]);
    // No Kafka entity depends on the `ordered` setting.
    if !fixture.url.starts_with("kafka") {
        let ordered = topology.replace(r#""ordered": false"#, r#""ordered": true"#);
        fixture.run_with_input("provision -", &ordered).assert_exit_code(1, &["another name"]);
        fixture
            .run_with_input("doctor --topology -", &ordered)
            .assert_exit_code(1, &["another name"]);
    }

    fixture.run("unsubscribe @ @.typo").assert_exit_code(3, &[".typo"]);
    fixture.run("unsubscribe @ @.events --dry-run").assert_contains("Would unsubscribe");
    fixture.run_with_input("publish --type @.events", "1").assert_contains("Sent 1");
    fixture.wait_for_counts([1, 0, 0]).await;
    fixture.run("remove @").assert_exit_code(1, &["1 waiting"]);
    let discarded = extract_column(
        &fixture.run("unsubscribe @ @.events --discard --json").parse_rows(),
        "discarded",
    );
    if is_amqp {
        fixture
            .run_with_input("publish --type @.events", "1")
            .assert_exit_code(3, &["nothing subscribes"]);
    } else {
        fixture
            .run("doctor --topology topology.json")
            .assert_exit_code(1, &[".events", "provision the topology"]);
    }

    let application = fixture.start_application(true).await;
    fixture.wait_for_counts([0, 0, u64::from(discarded == ["0"])]).await;
    application.shutdown().await.unwrap();
    fixture.run("skipped purge @ --all --yes").assert_contains("Purged");
    fixture.park_skipped([build_envelope(0)]).await;
    fixture.run("doctor @").assert_exit_code(0, &["warning", "1 messages found no handler"]);
    fixture.run("remove @").assert_exit_code(1, &["1 skipped"]);
    fixture.run("skipped purge @ --all --yes").assert_contains("Purged 1");
    fixture.run("remove @ --dry-run").assert_contains("Would remove");
    fixture.run("remove @").assert_contains("Removed");
    fixture.run("status @").assert_exit_code(3, &[&fixture.name]);
}
