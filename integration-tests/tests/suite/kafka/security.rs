//! TLS and SASL, against a broker that requires them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use surebus::{BusBuilder, prelude::*};
use surebus_integration_tests::wait_until;
use surebus_transport_kafka::{Kafka, Token};

use super::fixture::{KafkaFixture, get_shared_broker, start_bus};
use crate::servers::kafka::{PASSWORD, USER};

/// The first handshake of each kind makes the broker's JVM load and interpret that code.
const SLOW_HANDSHAKE: &str = "connection_timeout=25s";

/// Sends, consumes and counts, so that every kind of client is used.
async fn assert_round_trip(fixture: &KafkaFixture, builder: BusBuilder, transport: Kafka) {
    let initial_count = fixture.started_jobs().len();
    let bus = builder.endpoint(fixture.endpoint()).start(transport).await.unwrap();
    fixture.send_jobs(&bus, 0..1).await;
    fixture.wait_until_drained(&bus).await;
    assert_eq!(fixture.started_jobs().len(), initial_count + 1);
    bus.shutdown().await.unwrap();
}

async fn assert_connection_refused(url: &str, advice: &str) {
    let error = start_bus(Bus::builder(), url).await.unwrap_err();
    assert!(!error.is_outage() && error.to_string().contains(advice), "{error}");
    assert!(!format!("{error:?}").contains("not-the-password"), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn tls_checks_the_broker_and_presents_a_client_certificate() {
    let (broker, fixture) = (get_shared_broker().await, KafkaFixture::new("").await);
    let files = broker.certificates();
    let [ca, cert, key] =
        [&files.ca, &files.client_cert, &files.client_key].map(|path| path.display());
    let port = broker.tls_port();
    let url = format!("kafkas://127.0.0.1:{port}?certfile={cert}&keyfile={key}&{SLOW_HANDSHAKE}");
    assert_round_trip(
        &fixture,
        Bus::builder(),
        Kafka::from_url(&format!("{url}&cacertfile={ca}")).unwrap(),
    )
    .await;
    assert_connection_refused(&url, "`cacertfile`").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn plain_and_scram_accept_only_the_correct_password() {
    let (broker, fixture) = (get_shared_broker().await, KafkaFixture::new("").await);
    tokio::join!(broker.add_scram_user("SCRAM-SHA-256"), broker.add_scram_user("SCRAM-SHA-512"));
    let ca = format!("&cacertfile={}", broker.certificates().ca.display());
    for (scheme, port, mechanism, tls_query) in [
        ("kafkas", broker.sasl_tls_port(), "plain", &*ca),
        ("kafka", broker.sasl_port(), "scram-sha-256", ""),
        ("kafkas", broker.sasl_tls_port(), "scram-sha-512", &ca),
    ] {
        let url = |password| {
            format!(
                "{scheme}://{USER}:{password}@127.0.0.1:{port}\
                 ?{SLOW_HANDSHAKE}&auth_mechanism={mechanism}{tls_query}"
            )
        };
        assert_round_trip(&fixture, Bus::builder(), Kafka::from_url(&url(PASSWORD)).unwrap()).await;
        assert_connection_refused(&url("not-the-password"), "check the user").await;
    }
}

/// An unsecured JWT, which the broker's default validator accepts.
fn create_token() -> Result<Token, String> {
    let expires = SystemTime::now() + Duration::from_secs(3600);
    let exp = expires.duration_since(UNIX_EPOCH).unwrap().as_secs();
    let parts = [r#"{"alg":"none"}"#.to_owned(), format!(r#"{{"sub":"{USER}","exp":{exp}}}"#)];
    let [header, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
    Ok(Token { value: format!("{header}.{claims}."), principal: USER.into(), expires })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_oauth_token_works_for_every_client_except_the_admin_client() {
    let (broker, fixture) = (get_shared_broker().await, KafkaFixture::new("").await);
    let address = format!("127.0.0.1:{}?partitions=1", broker.sasl_port());
    let create_transport =
        || Kafka::from_url(&format!("kafka://{address}&{SLOW_HANDSHAKE}")).unwrap();
    let token_only = Bus::builder()
        .endpoint(fixture.endpoint())
        .start(create_transport().oauth_bearer(create_token))
        .await;
    assert!(token_only.unwrap_err().to_string().contains("administered_through"));

    let admin_url = format!("kafka://{USER}:{PASSWORD}@{address}");
    let with_admin =
        create_transport().oauth_bearer(create_token).administered_through(&admin_url).unwrap();
    assert_round_trip(&fixture, Bus::builder(), with_admin).await;
    wait_until("trimming", || fixture.raw.fetch_watermarks(&fixture.name, 0) == (1, 1)).await;
    assert_round_trip(
        &fixture,
        Bus::builder().verify_only(),
        create_transport().oauth_bearer(create_token),
    )
    .await;

    let failing = create_transport().oauth_bearer(|| Err::<Token, _>("the issuer is unavailable"));
    let message = Bus::builder().start(failing).await.unwrap_err().to_string();
    assert!(message.contains("the issuer is unavailable"), "{message}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Kafka: run scripts/test"]
async fn an_endpoint_that_cannot_trim_repeats_nothing_after_its_offsets_expire() {
    let (broker, fixture) = (get_shared_broker().await, KafkaFixture::new("partitions=1").await);
    let client = fixture.start_client().await;
    let url = format!("kafka://127.0.0.1:{}?{SLOW_HANDSHAKE}", broker.sasl_port());
    for jobs in [0..3, 3..5] {
        fixture.send_jobs(&client, jobs).await;
        let transport = Kafka::from_url(&url).unwrap().oauth_bearer(create_token);
        let builder = Bus::builder().verify_only().endpoint(fixture.endpoint());
        let bus = builder.start(transport).await.unwrap();
        fixture.wait_until_drained(&client).await;
        bus.shutdown().await.unwrap();
        fixture.raw.expire_offsets(&fixture.name).await;
    }
    assert_eq!(
        (fixture.started_jobs(), fixture.raw.fetch_watermarks(&fixture.name, 0)),
        (vec![0, 1, 2, 3, 4], (0, 5))
    );
    let status = client.operator().status(&fixture.name).await.unwrap();
    assert_eq!(status.waiting, 0);
    assert!(!status.subscriptions.unwrap().contains_key(&fixture.name));
}
