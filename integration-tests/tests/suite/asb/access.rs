//! Keys, rights, Entra ID and TLS.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::SystemTime,
};

use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use surebus::transport::async_trait;

use super::support::*;

/// Issues tokens that the stand-in accepts for [`TOKEN_LIFETIME`].
struct TokenIssuer {
    server: Arc<DedicatedServer>,
    issued_count: AtomicU32,
}

const TOKEN_LIFETIME: Duration = Duration::from_secs(10);

impl std::fmt::Debug for TokenIssuer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TokenIssuer")
    }
}

#[async_trait]
impl TokenCredential for TokenIssuer {
    async fn get_token(
        &self,
        scopes: &[&str],
        _: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        assert_eq!(scopes, ["https://servicebus.azure.net/.default"]);
        let token = format!("token-{}", self.issued_count.fetch_add(1, Ordering::Relaxed));
        let expires = SystemTime::now() + TOKEN_LIFETIME;
        self.server.allow_bearer(&token, Rights::MANAGE, expires);
        Ok(AccessToken::new(token, expires.into()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn entra_id_provisions_over_tls_and_links_stay_attached_after_their_first_tokens_expire() {
    let (server, calls) = (Arc::new(DedicatedServer::start()), CallRecorder::default());
    let (ports, ca) = (server.tls_ports().unwrap(), server.certificates().ca.display());
    let url = format!(
        "sb://localhost:{}?management_endpoint=https://localhost:{}&cacertfile={ca}",
        ports.amqp, ports.http
    );
    let issuer = Arc::new(TokenIssuer { server: Arc::clone(&server), issued_count: 0.into() });
    let transport = ServiceBus::with_credential(&url, issuer).unwrap();
    let bus = Bus::builder()
        .endpoint(build_endpoint(calls.succeeding_handler()))
        .start(transport)
        .await
        .unwrap();
    bus.publish(&Job(1)).await.unwrap();
    calls.wait_for_count(1).await;

    let links = server.activity().links;
    tokio::time::sleep(TOKEN_LIFETIME + Duration::from_secs(2)).await;
    bus.publish(&Job(2)).await.unwrap();
    calls.wait_for_count(2).await;
    assert_eq!(server.activity().links, links);
}

#[tokio::test(flavor = "current_thread")]
async fn tokens_message_locks_and_session_locks_are_renewed_while_a_handler_blocks_the_runtime() {
    let (server, calls) = (Arc::new(DedicatedServer::start()), CallRecorder::default());
    let ports = server.ports();
    let url = format!(
        "sb://127.0.0.1:{}?use_development_emulator=true&management_endpoint=http://127.0.0.1:{}\
         &lock_duration=9s",
        ports.amqp, ports.http
    );
    let issuer = Arc::new(TokenIssuer { server: Arc::clone(&server), issued_count: 0.into() });
    let block_once = |_| {
        static BLOCKED: std::sync::Once = std::sync::Once::new();
        BLOCKED.call_once(|| std::thread::sleep(TOKEN_LIFETIME + Duration::from_secs(1)));
        Ok(())
    };
    let ordered =
        Endpoint::new("ordered").handler(calls.blocking_handler()).ordered(Ordered::HoldKey);
    let builder = Bus::builder()
        .endpoint(build_endpoint(calls.build_handler(false, block_once)))
        .endpoint(ordered);
    let bus = builder.start(ServiceBus::with_credential(&url, issuer).unwrap()).await.unwrap();
    bus.send_with("ordered", &Job(1), SendOptions::new().key("a")).await.unwrap();
    calls.wait_for_count(1).await;
    bus.send(WORK, &Job(2)).await.unwrap();
    wait_until_settled(&server, 0).await;

    calls.release();
    wait_until("the ordered job", || server.counts("ordered").unwrap().active == 0).await;
    assert_eq!((calls.job_numbers(), server.activity().deliveries), (vec![1, 2], 2));
    assert_eq!(bus.counters().stale_deliveries, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_untrusted_server_or_an_invalid_key_fails_start_up_permanently() {
    let (server, other_server) = (DedicatedServer::start(), DedicatedServer::start());
    let build_trusting_url = |trusted: &DedicatedServer| {
        format!("{};cacertfile={}", server.tls_url(), trusted.certificates().ca.display())
    };
    let cases = [
        (build_trusting_url(&other_server), "cacertfile"),
        (build_trusting_url(&server).replace("SAS_KEY_VALUE", "SECRET"), "check the key"),
    ];
    for (url, cause) in cases {
        let error = start_bus(&url, Bus::builder()).await.unwrap_err();
        assert!(!error.is_outage() && !error.to_string().contains("SECRET"), "{error}");
        assert_contains_all(error, &[cause]);
    }
    start_producer(&build_trusting_url(&server)).await.send(WORK, &Job(1)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_only_redelivers_parks_and_replays_with_no_manage_right_and_no_management_call() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let endpoint =
        || build_endpoint(calls.failing_handler().redelivery(Redelivery::fixed(1, MIN_DELAY)));
    let url = server.connection_string(Rights::SEND | Rights::LISTEN);
    assert_contains_all(
        start_bus(&url, Bus::builder().endpoint(endpoint())).await.unwrap_err(),
        &["verify_only"],
    );
    start_consumer(&server.url(), endpoint()).await.shutdown().await.unwrap();

    let initial_count = server.activity().management_calls;
    let bus = start_bus(&url, Bus::builder().endpoint(endpoint()).verify_only()).await.unwrap();
    bus.publish(&Job(1)).await.unwrap();
    calls.wait_for_count(2).await;
    wait_until_settled(&server, 1).await;
    bus.send_with(WORK, &Job(2), SendOptions::new().delay(Duration::from_secs(3000)))
        .await
        .unwrap();
    let errors = bus.errors(WORK);
    assert_eq!(
        tokio::try_join!(bus.waiting(WORK), bus.delayed(WORK), errors.count()).unwrap(),
        (0, 1, 1)
    );
    calls.release();
    assert_eq!(errors.replay(&Filter::all()).await.unwrap(), 1);
    calls.wait_for_count(3).await;
    assert_eq!(server.activity().management_calls, initial_count);
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_only_names_a_missing_subscription_and_a_missing_right() {
    let server = DedicatedServer::start();
    let builder =
        || Bus::builder().endpoint(build_endpoint(CallRecorder::default().succeeding_handler()));
    start_bus(&server.url(), builder()).await.unwrap().shutdown().await.unwrap();
    let listening =
        start_bus(&server.connection_string(Rights::LISTEN), builder().verify_only()).await;
    assert_contains_all(listening.unwrap_err(), &["verify `work", "rights"]);

    server.delete("job/subscriptions/work");
    let error = start_bus(&server.url(), builder().verify_only()).await.unwrap_err();
    assert_contains_all(error, &["job/Subscriptions/work", "does not exist"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_producer_needs_only_the_send_right() {
    let (server, calls) = (DedicatedServer::start(), CallRecorder::default());
    let _consumer = start_consumer(&server.url(), build_endpoint(calls.succeeding_handler())).await;
    let verifying = Bus::builder().peer(Peer::new(WORK).subscribes::<Job>()).verify_only();
    for builder in [Bus::builder(), verifying] {
        let bus = start_bus(&server.connection_string(Rights::SEND), builder).await.unwrap();
        bus.send(WORK, &Job(1)).await.unwrap();
        bus.publish(&Job(2)).await.unwrap();
    }
    calls.wait_for_count(4).await;
}

#[test]
fn the_facade_parses_a_connection_string_and_never_quotes_it() {
    let connection_string = "SharedAccessKey=SECRET;Endpoint=sb://shop.servicebus.windows.net/";
    let error = surebus::transport_for(connection_string).err().unwrap().to_string();
    assert!(error.contains("Service Bus") && !error.contains("SECRET"), "{error}");
}
