//! Policies that lose or block messages.

use surebus::prelude::*;
use surebus_integration_tests::assert_contains_all;

use super::{
    brokers::{get_dedicated_broker, url_with_management},
    fixture::Fixture,
    raw::note_properties,
};

/// Applies `definition` to the queues whose whole name matches `pattern`.
async fn set_policy(pattern: &str, definition: &str) {
    get_dedicated_broker()
        .await
        .run_ctl(&["set_policy", pattern, &format!("^{pattern}$"), definition])
        .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn status_names_the_policies_that_lose_messages_and_the_queues_that_are_full() {
    let fixture = Fixture::new().await;
    fixture.open_transport(&[]).await;
    let bus = Bus::builder().connect(&url_with_management().await).await.unwrap();
    let status = bus.operator().status(&fixture.name).await.unwrap();
    assert_eq!((status.problems, status.warnings), (vec![], vec![]));

    set_policy(&fixture.queue_name("delay_.*"), r#"{"overflow": "drop-head"}"#).await;
    set_policy(&fixture.queue_name("error"), r#"{"message-ttl": 60000}"#).await;
    set_policy(&fixture.name, r#"{"max-length": 2}"#).await;
    fixture
        .raw
        .publish_all(&fixture.name, (0..2).map(|number| (number, note_properties(number))))
        .await;
    let problems = bus.operator().status(&fixture.name).await.unwrap().problems;
    assert_eq!(problems.len(), 3, "{problems:#?}");
    for phrases in [
        [
            "overflow=drop-head",
            &fixture.queue_name("delay_1s"),
            &fixture.queue_name("delay_86400s"),
        ],
        ["message-ttl=60000", &fixture.queue_name("error"), "parked"],
        ["max-length=2", &fixture.name, "full"],
    ] {
        let problem = problems.iter().find(|problem| problem.contains(phrases[0]));
        assert_contains_all(problem.expect(phrases[0]), &phrases);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn status_warns_when_it_cannot_read_the_policies() {
    let fixture = Fixture::new().await;
    fixture.open_transport(&[]).await;
    let wrong_path = format!("{}/absent", url_with_management().await);
    for (url, cause) in [(&fixture.url, "add `management_url"), (&wrong_path, "HTTP status")] {
        let bus = Bus::builder().connect(url).await.unwrap();
        let status = bus.operator().status(&fixture.name).await.unwrap();
        assert!(status.problems.is_empty());
        assert_contains_all(status.warnings.concat(), &["policies", "not checked", cause]);
    }
}
