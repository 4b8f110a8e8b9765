//! Deserialization of policies and options.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json};
use surebus::{
    BusOptions, ClaimCheck, ClaimCheckOptions, HandlerPolicy, Memory, MemoryBlobs, prelude::*,
};
use surebus_integration_tests::assert_contains_all;
use tokio::time::{Instant, sleep};

#[derive(Serialize, Deserialize, Message)]
#[message(name = "job")]
struct Job;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Returns a configuration that sets every key.
fn build_full_config() -> Value {
    json!({
        "send_timeout": "5s", "drain_timeout": "1m 30s", "verify_only": false, "start_offline": true,
        "endpoints": { "main": {
            "concurrency": 4, "ordered": "allow_overtaking", "ignore": ["noise"], "ignore_unknown": false,
            "retired": ["audit"], "grace": { "max_attempts": 9, "delay": "30s", "backoff": "fixed" },
            "kill_switch": { "ratio": 0.5, "window": "1m", "at_least": 10, "cool_down": "2m" },
            "handlers": { "work": {
                "retry": { "max_attempts": 3, "wait": "2s", "backoff": "linear", "cap": "3s", "jitter": true },
                "redelivery": { "max_attempts": 2, "delay": "1h", "cap": "90m" },
                "timeout": "20s", "concurrency_limit": 2,
                "rate_limit": { "attempts": 10, "period": "1s" },
                "circuit_breaker": { "failures": 5, "cool_down": "30s" },
            } },
        } },
    })
}

#[test]
fn a_loaded_policy_equals_the_one_that_code_builds() {
    let options: BusOptions = from_value(build_full_config()).unwrap();
    let (endpoint, policy) =
        (&options.endpoints["main"], &options.endpoints["main"].handlers["work"]);
    assert_eq!(
        (options.send_timeout, options.drain_timeout),
        (Some(seconds(5)), Some(seconds(90)))
    );
    assert_eq!(endpoint.ordered, Some(Ordered::AllowOvertaking));
    assert_eq!(endpoint.grace, Some(Redelivery::fixed(9, seconds(30))));
    assert_eq!(endpoint.kill_switch, Some(KillSwitch::ratio(0.5, seconds(60), 10, seconds(120))));
    assert_eq!(policy.retry, Some(Retry::linear(3, seconds(2)).with_cap(seconds(3)).with_jitter()));
    assert_eq!(
        policy.redelivery,
        Some(Redelivery::exponential(2, seconds(3600)).with_cap(seconds(5400)))
    );
    assert_eq!(policy.rate_limit, Some(RateLimit::new(10, seconds(1))));
    assert_eq!(policy.circuit_breaker, Some(CircuitBreaker::new(5, seconds(30))));
    let in_a_row: KillSwitch = from_value(json!({ "in_a_row": 3, "cool_down": "1s" })).unwrap();
    assert_eq!(in_a_row, KillSwitch::in_a_row(3, seconds(1)));
}

#[test]
fn an_unknown_key_at_any_depth_is_an_error_that_names_it() {
    let endpoint = ["", "/grace", "/kill_switch"].map(|suffix| format!("/endpoints/main{suffix}"));
    let handler = ["", "/retry", "/redelivery", "/rate_limit", "/circuit_breaker"]
        .map(|suffix| format!("/endpoints/main/handlers/work{suffix}"));
    for path in [String::new()].into_iter().chain(endpoint).chain(handler) {
        let mut options = build_full_config();
        options.pointer_mut(&path).unwrap()["tiemout"] = "1s".into();
        assert_contains_all(
            from_value::<BusOptions>(options).unwrap_err(),
            &["unknown field `tiemout`"],
        );
    }
}

#[test]
fn loaded_claim_check_options_override_those_set_in_code() {
    let new_claim_check = || ClaimCheck::new(MemoryBlobs::new()).max_payload(99);
    let options = json!({ "threshold": 10, "delete_after_consume": true, "retention": "1h", "timeout": "5s" });
    let built = new_claim_check()
        .threshold(10)
        .delete_after_consume()
        .retention(seconds(3600))
        .timeout(seconds(5));
    assert_eq!(
        format!("{:?}", new_claim_check().options(from_value(options).unwrap())),
        format!("{built:?}")
    );
    let unknown = from_value::<ClaimCheckOptions>(json!({ "treshold": 10 }));
    assert_contains_all(unknown.unwrap_err(), &["unknown field `treshold`"]);
}

#[test]
fn a_duration_needs_its_unit_and_a_kill_switch_one_trigger() {
    for timeout in [json!(30), json!("30"), json!("-1s"), json!("soon")] {
        assert_contains_all(
            from_value::<HandlerPolicy>(json!({ "timeout": timeout })).unwrap_err(),
            &["duration"],
        );
    }
    let both = json!({ "in_a_row": 3, "ratio": 0.5, "cool_down": "1s" });
    assert_contains_all(from_value::<KillSwitch>(both).unwrap_err(), &["either `in_a_row`"]);
}

#[tokio::test]
async fn unknown_or_invalid_options_fail_start_up_and_are_named() {
    let no_attempt =
        json!({ "handlers": { "work": { "retry": { "max_attempts": 0, "wait": "1s" } } } });
    for (options, expected_fragments) in [
        (json!({ "endpoints": { "mian": {} } }), ["\"mian\"", "\"main\""]),
        (
            json!({ "endpoints": { "main": { "handlers": { "wrok": {} } } } }),
            ["\"wrok\"", "\"work\""],
        ),
        (json!({ "endpoints": { "main": no_attempt } }), ["\"work\"", "0 attempts"]),
        (json!({ "endpoints": { "main": { "concurrency": 0 } } }), ["`main`", "concurrency"]),
        (json!({ "send_timeout": "0s" }), ["send timeout", "above zero"]),
        (json!({ "verify_only": true }), ["`main`", "does not exist"]),
    ] {
        let endpoint =
            Endpoint::new("main").handler(Handler::new("work", async |_: Job, _: Context| Ok(())));
        let builder = Bus::builder().options(from_value(options).unwrap()).endpoint(endpoint);
        assert_contains_all(builder.start(Memory::new()).await.unwrap_err(), &expected_fragments);
    }
}

#[tokio::test(start_paused = true)]
async fn each_level_replaces_only_the_keys_that_it_has() {
    let (started_at, start_times) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let hang = move |_: Job, ctx: Context<Arc<Mutex<Vec<u64>>>>| {
        ctx.state().lock().push(started_at.elapsed().as_secs());
        std::future::pending()
    };
    let retry = |wait| json!({ "max_attempts": 2, "wait": wait });
    let handler = Handler::new("work", hang)
        .formerly("toil")
        .redelivery(Redelivery::fixed(1, seconds(100)))
        .timeout(seconds(99))
        .policy(from_value(json!({ "timeout": "10s", "retry": retry("1s") })).unwrap());
    let endpoint = Endpoint::new("main")
        .options(from_value(json!({ "handlers": { "work": { "retry": retry("2s") } } })).unwrap())
        .handler(handler);
    let options =
        json!({ "endpoints": { "main": { "handlers": { "toil": { "retry": retry("3s") } } } } });
    let builder = Bus::builder().state(Arc::clone(&start_times)).endpoint(endpoint);
    let bus = builder.options(from_value(options).unwrap()).start(Memory::new()).await.unwrap();
    bus.send("main", &Job).await.unwrap();
    sleep(seconds(1000)).await;
    assert_eq!(*start_times.lock(), [0, 13, 123, 136]);
}
