//! Provisioning, and configurations that must not start.

use std::time::Duration;

use surebus::{
    BusBuilder, Capabilities, Error, SendErrorKind, Support,
    transport::{ErrorKind, Name, Provisioning, Topology, Transport},
};

use super::prelude::*;

fn new_handler(name: &str) -> Handler {
    Calls::<Job>::new().succeeding_handler(name)
}

fn bus_with(endpoint: Endpoint) -> BusBuilder {
    Bus::builder().endpoint(endpoint)
}

pub async fn a_producer_can_be_deployed_before_its_peers(test: &TestContext) {
    let peer = || Bus::builder().peer(Peer::new(MAIN).subscribes::<Job>());
    let producer = test.start_bus(peer()).await.unwrap();
    producer.send(MAIN, &job(0)).await.unwrap();
    producer.publish(&job(1)).await.unwrap();
    // Provisioning again keeps the messages, and the subscription that this peer does not declare.
    test.provision_peer(Peer::new(MAIN)).await;
    producer.publish(&job(2)).await.unwrap();
    let _verified = test.start_bus(peer().verify_only()).await.unwrap();

    let calls = Calls::<Job>::new();
    let consumer = test.start_endpoint(main_endpoint([calls.succeeding_handler("work")])).await;
    calls.wait_for_count(3).await;
    test.shutdown_and_assert_counts(&consumer, 0, 0).await;
    assert_eq!(calls.map_sorted(|call| call.message.n), [0, 1, 2]);
}

pub async fn verify_only_creates_nothing_and_runs_on_an_existing_topology(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let endpoint = || main_endpoint([calls.failing_handler("work")]);
    let builders = [
        bus_with(endpoint()),
        Bus::builder().peer(Peer::new(MAIN)),
        bus_with(endpoint()).start_offline(),
    ];
    for builder in builders {
        let error = test.start_bus(builder.verify_only()).await.unwrap_err();
        assert!(
            matches!(&error, Error::Transport(cause) if cause.kind() == ErrorKind::Missing),
            "{error}"
        );
        assert!([MAIN, Job::TOPIC].iter().any(|name| error.to_string().contains(name)), "{error}");
    }

    test.start_endpoint(endpoint()).await.shutdown().await.unwrap();
    let bus = test.start_bus(bus_with(endpoint()).verify_only()).await.unwrap();
    bus.publish(&note(0)).await.unwrap();
    bus.publish(&job(0)).await.unwrap();
    test.wait_for_count(QueueKind::Fault, 1).await;
    test.shutdown_and_assert_counts(&bus, 1, 0).await;
    assert_eq!(bus.counters().lost_faults, 0);
    let topic = Topology::from_topics([Name::new(Note::TOPIC).unwrap()]);
    let error =
        test.client_transport.admin().provision(&topic, Provisioning::Verify).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Missing);
}

pub async fn instances_that_start_concurrently_provision_one_endpoint(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let buses = join_all(
        [(); 2].map(|()| test.start_endpoint(main_endpoint([calls.succeeding_handler("work")]))),
    )
    .await;
    buses[1].shutdown().await.unwrap();
    test.client.publish(&job(0)).await.unwrap();
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&buses[0], 0, 0).await;
    assert_eq!(calls.len(), 1);
}

pub async fn a_maximum_length_name_works_with_every_suffix(test: &TestContext) {
    let (calls, name) = (Calls::<Job>::new(), "n".repeat(test.limits().name_bytes));
    let bus =
        test.start_endpoint(Endpoint::new(&name).handler(calls.failing_handler("work"))).await;
    bus.publish(&job(0)).await.unwrap();
    wait_for_value("the faults", 1, async || bus.faults(&name).count().await.unwrap()).await;

    let error = bus.send(&format!("{name}n"), &job(0)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
}

pub async fn an_invalid_configuration_is_refused_before_anything_is_provisioned(
    test: &TestContext,
) {
    let named = |name: &str| bus_with(Endpoint::new(name).handler(new_handler("work")));
    let handling = |handler| bus_with(main_endpoint([handler]));
    let invalid = [
        (named("Billing"), "cannot name an endpoint"),
        (named("main_error"), "cannot name an endpoint"),
        (named(&"n".repeat(test.limits().name_bytes + 1)), "shorten it"),
        (named(Job::TOPIC), "both an endpoint and a topic"),
        (named(MAIN).endpoint(main_endpoint([new_handler("work")])), "declared twice"),
        (named(MAIN).peer(Peer::new(MAIN)), "declared twice"),
        (named(MAIN).peer(Peer::new("")), "cannot name an endpoint"),
        (named(MAIN).send_timeout(Duration::ZERO), "send timeout"),
        (bus_with(main_endpoint([])), "has no handler"),
        (
            bus_with(main_endpoint([new_handler("work"), new_handler("work")])),
            "two handlers called `work`",
        ),
        (bus_with(main_endpoint([new_handler("work")]).concurrency(0)), "concurrency of 0"),
        (
            bus_with(main_endpoint([new_handler("work")]).assume_type::<Note>()),
            "assumes the type `note`",
        ),
        (handling(new_handler("")), "needs a name"),
        (handling(new_handler("a,b")), "needs a name"),
        (handling(new_handler("work").timeout(Duration::ZERO)), "timeout of zero"),
        (handling(new_handler("work").retry(Retry::fixed(0, MIN_DELAY))), "retry of 0 attempts"),
        (
            handling(new_handler("work").retry(Retry::fixed(u32::MAX, Duration::MAX))),
            "retry of 4294967295",
        ),
    ];
    for (builder, cause) in invalid {
        let error = test.start_bus(builder.start_offline()).await.unwrap_err();
        assert!(matches!(error, Error::Config(_)), "{error:?}");
        assert_contains_all(error, &[cause]);
    }
    assert_eq!(test.topology(), Topology::default());
}

pub async fn the_worst_case_of_the_retries_must_fit_the_maximum_hold_duration(test: &TestContext) {
    let minutes = |n: u64| Duration::from_secs(60 * n);
    let start = async |max_hold_duration, handlers: Vec<Handler>| {
        let mut transport = test.new_transport();
        transport.capabilities.limits.longest_hold = max_hold_duration;
        transport.disconnect();
        test.start_bus_on(&transport, bus_with(main_endpoint(handlers)).start_offline())
            .await
            .map(drop)
    };
    // 3 x 2m + 1m + 2m. A second handler adds nothing, because handlers run concurrently.
    let nine_minutes = |name| {
        new_handler(name)
            .timeout(minutes(2))
            .retry(Retry::exponential(3, minutes(1)).with_cap(minutes(5)))
    };
    start(Some(minutes(10)), vec![nine_minutes("a"), nine_minutes("b")]).await.unwrap();
    let error = start(Some(minutes(10) - MIN_DELAY), vec![nine_minutes("a")]).await.unwrap_err();
    assert_contains_all(
        error,
        &[r#""a""#, "`main`", "3 attempts x 2m", "3m of waits = 9m", "redelivery"],
    );

    let unbounded_handlers =
        || vec![new_handler("a").timeout(Duration::MAX).retry(Retry::linear(9, Duration::MAX))];
    start(Some(minutes(10)), unbounded_handlers()).await.unwrap_err();
    start(None, unbounded_handlers()).await.unwrap();
    start(test.limits().longest_hold, vec![new_handler("defaults")]).await.unwrap();
}

pub async fn exactly_the_capabilities_declared_as_unsupported_are_refused(test: &TestContext) {
    let (capabilities, mut builder) = (test.client.capabilities(), Bus::builder());
    for &capability in Capability::ALL {
        let is_supported = capabilities.has(capability);
        assert_eq!(
            test.declared_unsupported.contains(&capability),
            !is_supported,
            "whether `unsupported` of `conformance!` lists {capability:?}"
        );
        if is_supported {
            builder = builder.require(capability);
        } else {
            let error = test.start_bus(Bus::builder().require(capability)).await.unwrap_err();
            assert!(matches!(error, Error::Unsupported { .. }), "{error:?}");
            assert_contains_all(error, &[&capability.to_string(), &capabilities.transport]);
        }
    }
    let bus = test.start_bus(builder).await.unwrap();
    let descriptor = serde_json::to_string(bus.capabilities()).unwrap();
    assert_eq!(&serde_json::from_str::<Capabilities>(&descriptor).unwrap(), bus.capabilities());
}

pub async fn without_delayed_delivery_redelivery_and_delays_are_refused(test: &TestContext) {
    let mut transport = test.new_transport();
    transport.capabilities.delayed_delivery = Support::Unsupported;
    let parts = ["delayed delivery", &transport.capabilities.transport];
    let handler = new_handler("work").redelivery(Redelivery::fixed(1, MIN_DELAY));
    let error =
        test.start_bus_on(&transport, bus_with(main_endpoint([handler]))).await.unwrap_err();
    assert!(matches!(error, Error::Unsupported { capability: Capability::DelayedDelivery, .. }));
    assert_contains_all(error, &parts);

    let bus = test.start_bus_on(&transport, Bus::builder()).await.unwrap();
    let error =
        bus.send_with(MAIN, &job(0), SendOptions::new().delay(MIN_DELAY)).await.unwrap_err();
    assert_eq!(error.kind(), SendErrorKind::Refused);
    assert_contains_all(error, &parts);
}

pub async fn only_a_default_timeout_is_reduced_to_fit_the_maximum_hold_duration(
    test: &TestContext,
) {
    let mut transport = test.new_transport();
    transport.capabilities.limits.longest_hold = Some(Duration::from_secs(30 * 60));
    let retry = Retry::exponential(6, Duration::from_millis(100));
    let retrying_handler = |name| Calls::<Job>::new().succeeding_handler(name).retry(retry);
    let explicit = main_endpoint([retrying_handler("work").timeout(Duration::from_secs(5 * 60))]);
    let error = test.start_bus_on(&transport, Bus::builder().endpoint(explicit)).await.unwrap_err();
    assert_contains_all(error, &["6 attempts x 5m", "nine tenths"]);

    let rate_limited =
        retrying_handler("limited").rate_limit(RateLimit::new(1, Duration::from_secs(10)));
    test.start_endpoint_on(&transport, main_endpoint([retrying_handler("work"), rate_limited]))
        .await
        .shutdown()
        .await
        .unwrap();
    assert_contains_all(test.logs(), &["timeout=4m 29s", "timeout=4m 19s"]);
}
