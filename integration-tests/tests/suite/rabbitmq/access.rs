//! TLS, users and vhosts. A refusal names its cause, contains no credential, and is not an outage.

use std::path::Path;

use surebus::{
    prelude::*,
    transport::{Envelope, Outgoing, QueueKind, Route},
};
use surebus_integration_tests::assert_contains_all;

use super::{
    brokers::{create_vhost, get_dedicated_broker},
    fixture::{Fixture, Note, decode_numbers},
};

const PASSWORD: &str = "hunter2";

/// Asserts that start-up fails with `phrases` in its error, even with `start_offline`.
async fn assert_refused(url: &str, phrases: &[&str]) {
    let error =
        Bus::builder().start_offline().connect(url).await.map(|bus| bus.health()).unwrap_err();
    assert_contains_all(&error, phrases);
    assert!(!error.is_outage() && !format!("{error} {error:?}").contains(PASSWORD), "{error}");
}

async fn assert_can_send_and_park(url: &str) {
    let fixture = Fixture::new().await;
    let bus = Bus::builder().endpoint(fixture.failing_endpoint()).connect(url).await.unwrap();
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    assert_eq!(decode_numbers(&fixture.wait_for_parked(&bus, 1).await), [1]);
    assert!(!format!("{bus:?}").contains(PASSWORD));
    bus.shutdown().await.unwrap();
}

async fn build_tls_url(credentials: &str, files: &[(&str, &Path)]) -> String {
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(files.iter().map(|(setting, path)| (setting, path.to_str().unwrap())));
    let query = query.finish();
    format!("amqps://{credentials}127.0.0.1:{}?{query}", get_dedicated_broker().await.tls_port())
}

async fn get_certificate_settings() -> [(&'static str, &'static Path); 3] {
    let files = get_dedicated_broker().await.certificates();
    [("cacertfile", &files.ca), ("certfile", &files.client_cert), ("keyfile", &files.client_key)]
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn tls_works_with_a_private_ca_and_a_client_certificate() {
    assert_can_send_and_park(
        &build_tls_url("guest:guest@", &get_certificate_settings().await).await,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_external_mechanism_authenticates_by_client_certificate() {
    let url =
        build_tls_url(&format!("nobody:{PASSWORD}@"), &get_certificate_settings().await).await;
    assert_refused(&url, &["ACCESS_REFUSED"]).await;
    assert_can_send_and_park(&format!("{url}&auth_mechanism=external")).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_server_certificate_from_an_unknown_ca_is_refused() {
    let [_, certificate, key] = get_certificate_settings().await;
    let other_ca = Path::new(env!("CARGO_TARGET_TMPDIR")).join("other-ca.pem");
    std::fs::write(&other_ca, rcgen::generate_simple_self_signed([]).unwrap().cert.pem()).unwrap();
    let url = build_tls_url("guest:guest@", &[("cacertfile", &other_ca), certificate, key]).await;
    assert_refused(&url, &["UnknownIssuer", "cacertfile"]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_or_unusable_client_certificate_is_explained() {
    let [ca, certificate, key] = get_certificate_settings().await;
    assert_refused(
        &build_tls_url("guest:guest@", &[ca]).await,
        &["CertificateRequired", "certfile"],
    )
    .await;
    let swapped = [ca, (certificate.0, key.1), (key.0, certificate.1)];
    assert_refused(&build_tls_url("guest:guest@", &swapped).await, &["keyfile"]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_wrong_scheme_for_a_port_is_explained() {
    let broker = get_dedicated_broker().await;
    assert_refused(&broker.url().replace("amqp:", "amqps:"), &["uses TLS"]).await;
    assert_refused(&format!("amqp://127.0.0.1:{}", broker.tls_port()), &["amqps://"]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_wrong_password_or_vhost_or_frame_size_is_explained() {
    let url = get_dedicated_broker().await.url();
    assert_refused(&url.replace(":guest@", &format!(":{PASSWORD}@")), &["password", "127.0.0.1"])
        .await;
    assert_refused(&format!("{url}/nowhere"), &["nowhere", "check the vhost"]).await;
    assert_refused(&format!("{url}?frame_max=1000000"), &["frame_max=131072"]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn vhosts_isolate_endpoints_with_the_same_name() {
    let default_vhost = Fixture::new().await;
    let mut new_vhost = Fixture::connect(create_vhost().await).await;
    new_vhost.name.clone_from(&default_vhost.name);
    let (new_vhost_bus, default_vhost_bus) = (
        new_vhost.start_bus(new_vhost.succeeding_endpoint()).await,
        default_vhost.start_bus(default_vhost.succeeding_endpoint()).await,
    );
    new_vhost_bus.send(&new_vhost.name, &Note(1)).await.unwrap();
    default_vhost_bus.send(&default_vhost.name, &Note(2)).await.unwrap();
    new_vhost.wait_for_notes([1]).await;
    default_vhost.wait_for_notes([2]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn verify_only_needs_no_configure_permission() {
    let (broker, fixture) = (get_dedicated_broker().await, Fixture::new().await);
    broker.run_ctl(&["add_user", &fixture.name, PASSWORD]).await;
    broker.run_ctl(&["set_permissions", &fixture.name, "^$", ".*", ".*"]).await;
    let url = fixture.url.replace("guest:guest", &format!("{}:{PASSWORD}", fixture.name));
    let connect_verify_only =
        || Bus::builder().verify_only().endpoint(fixture.failing_endpoint()).connect(&url);

    let error =
        Bus::builder().endpoint(fixture.failing_endpoint()).connect(&url).await.unwrap_err();
    assert_contains_all(&error, &["ACCESS_REFUSED", "permissions"]);
    let error = connect_verify_only().await.unwrap_err();
    assert_contains_all(&error, &["cannot find"]);
    assert!(!error.is_outage() && fixture.raw.find_queue(&fixture.name).await.is_none());

    fixture.open_transport(&["test.note"]).await;
    let bus = connect_verify_only().await.unwrap();
    bus.send(&fixture.name, &Note(1)).await.unwrap();
    fixture.wait_for_parked(&bus, 1).await;
    assert_eq!(bus.errors(&fixture.name).replay(&Filter::all()).await.unwrap(), 1);
    fixture.wait_for_notes([1, 1]).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_missing_permission_is_access_denied_and_a_count_needs_no_read_permission() {
    let (broker, fixture) = (get_dedicated_broker().await, Fixture::new().await);
    let (_, spec) = fixture.open_transport(&["test.note"]).await;
    broker.run_ctl(&["add_user", &fixture.name, PASSWORD]).await;
    broker
        .run_ctl(&["set_permissions", &fixture.name, "^$", &format!("^{}$", fixture.name), "^$"])
        .await;
    let url = fixture.url.replace("guest:guest", &format!("{}:{PASSWORD}", fixture.name));
    let transport = surebus::transport_for(&url).unwrap();
    transport.connect().await.unwrap();

    let topic = spec.topics.first().unwrap().clone();
    for route in [Route::Endpoint(spec.name.clone(), QueueKind::Input), Route::Topic(topic)] {
        let message = Outgoing::new(route, Envelope::default());
        let error = async { transport.send(&message).await?.await }.await.unwrap_err();
        assert!(error.is_access_denied(), "{error}");
    }
    assert_eq!(transport.admin().count_messages(&spec.name, QueueKind::Input).await.unwrap(), 0);
    // The passive declare of a queue on which the user has no permission is refused.
    assert!(
        transport
            .admin()
            .count_messages(&spec.name, QueueKind::Error)
            .await
            .unwrap_err()
            .is_access_denied()
    );

    broker
        .run_ctl(&["set_permissions", &fixture.name, "^$", &format!("^{}", fixture.name), "^$"])
        .await;
    let transport = surebus::transport_for(&url).unwrap();
    transport.connect().await.unwrap();
    let warnings = transport.admin().describe_endpoint(&spec.name).await.unwrap().warnings;
    assert_contains_all(warnings.concat(), &["not verified", "read permission"]);
}
