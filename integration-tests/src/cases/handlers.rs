//! State, middleware, codecs and in-process dispatch.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use surebus::{Codec, CodecError, DispatchError, Json};

use super::prelude::*;

type Trace = Arc<Mutex<Vec<String>>>;

/// JSON with every bit inverted, so that the body is not valid UTF-8.
struct Flipped;

impl Codec for Flipped {
    const CONTENT_TYPE: &'static str = "application/x-flipped";

    fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
        Ok(Json::encode(value)?.iter().map(|byte| !byte).collect())
    }

    fn decode<T: DeserializeOwned>(
        body: &[u8],
        content_type: Option<&str>,
    ) -> Result<T, CodecError> {
        assert_eq!(content_type, Some(Self::CONTENT_TYPE));
        Json::decode(&Vec::from_iter(body.iter().map(|byte| !byte)), None)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Message)]
#[message(name = "packed", codec = Flipped)]
struct Packed(u32);

pub async fn middleware_wraps_each_attempt_from_the_outside_in(test: &TestContext) {
    let layer = |name: &'static str| {
        move |ctx: Context<Trace>, next: Next| async move {
            ctx.state().lock().push(format!("<{name}"));
            let result = next.run().await;
            ctx.state().lock().push(format!("{name}:{}>", result.is_ok()));
            result
        }
    };
    let handler = Handler::new("work", async |_: Job, ctx: Context<Trace>| {
        ctx.state().lock().push(ctx.message_type().into());
        fail_if(ctx.attempt() == 1)
    });
    let handler = handler.middleware(layer("c")).retry(Retry::fixed(2, MIN_DELAY));
    let endpoint =
        Endpoint::new(MAIN).middleware(layer("a")).handler(handler).middleware(layer("b"));
    let trace = Trace::default();
    let builder = Bus::builder().state(Arc::clone(&trace)).endpoint(endpoint);
    let bus = test.start_bus_on(&test.new_transport(), builder).await.unwrap();
    test.client.send(MAIN, &job(0)).await.unwrap();

    wait_until("both attempts", || trace.lock().len() >= 14).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let attempt = |ok| format!("<a <b <c job c:{ok}> b:{ok}> a:{ok}>");
    assert_eq!(trace.lock().join(" "), [false, true].map(attempt).join(" "));
}

pub async fn the_result_of_middleware_is_the_result_of_the_attempt(test: &TestContext) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let handler = calls.sync_handler("work", |_, ctx| ctx.publish(&note(0)).map(drop));
    let bypassed = Latch::default();
    let bypass_latch = bypassed.clone();
    let middleware = move |ctx: Context, next: Next| {
        let bypassed = bypass_latch.clone();
        async move {
            match ctx.message_id() {
                "bypassed" => bypassed.open(),
                "denied" => return Err(HandlerError::permanent("not allowed")),
                "vetoed" => return next.run().await.and(Err("veto".into())),
                _ => panic!("oops"),
            }
            Ok(())
        }
    };
    let bus =
        test.start_endpoint_on(&transport, main_endpoint([handler]).middleware(middleware)).await;
    for id in ["bypassed", "denied", "vetoed", "panicked"] {
        test.send_raw(&external_job(id, &[])).await;
    }

    let parked = test.wait_for_parked::<3>(QueueKind::Error).await;
    with_timeout("the last message", bypassed.opened()).await;
    test.shutdown_and_assert_counts(&bus, 3, 0).await;
    let mut errors = parked.each_ref().map(|message| message.error().unwrap());
    errors.sort();
    assert_eq!(errors, ["work: not allowed", "work: the handler panicked: oops", "work: veto"]);
    assert_eq!(calls.map_calls(|call| call.id), ["vetoed"]);
    assert!(transport.attempted_sends(Note::NAME).is_empty());
}

pub async fn a_failed_handlers_sends_are_discarded_even_if_middleware_ignores_the_error(
    test: &TestContext,
) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let handler = Handler::new("work", async |job: Job, ctx: Context| {
        ctx.send(MAIN, &note(0))?;
        if job.n == 0 { Err("boom".into()) } else { std::future::pending().await }
    });
    let ignore_error = async |ctx: Context, next: Next| {
        ctx.send(MAIN, &note(1))?;
        let _ = tokio::time::timeout(MIN_DELAY, next.run()).await;
        ctx.send(MAIN, &note(2)).map(drop)
    };
    let bus = test
        .start_endpoint_on(
            &transport,
            main_endpoint([handler.middleware(ignore_error), notes.succeeding_handler("read")]),
        )
        .await;
    test.client.send_batch(MAIN, &jobs(2)).await.unwrap();

    notes.wait_for_count(4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(notes.map_sorted(|call| call.message.n), [1, 1, 2, 2]);
    assert_eq!(transport.attempted_sends(Note::NAME).len(), 4);
}

pub async fn a_second_codec_shares_an_endpoint_and_is_used_for_its_faults(test: &TestContext) {
    let (calls, packed) = (Calls::<Job>::new(), Calls::<Packed>::new());
    let bus = test
        .start_endpoint(main_endpoint([
            calls.succeeding_handler("work"),
            packed.failing_handler("unpack"),
        ]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    test.client.publish(&Packed(7)).await.unwrap();
    // The codec panics on this content type, which must fail only this message.
    test.send_raw(&Envelope { content_type: None, ..envelope(&Packed(8)) }).await;

    let (errors, faults) = (
        test.wait_for_parked::<2>(QueueKind::Error).await,
        test.wait_for_parked::<2>(QueueKind::Fault).await,
    );
    calls.wait_for_count(1).await;
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
    assert_eq!(packed.map_calls(|call| call.message), [Packed(7)]);
    assert!(
        errors
            .iter()
            .any(|parked| parked.reason() == Reason::Exhausted && parked.body() == [!b'7'])
    );
    assert!(errors.iter().any(|parked| parked.reason() == Reason::Undecodable));
    let contents = faults.map(|fault| fault.decode::<Fault<Packed>>().unwrap().message);
    assert!(contents.contains(&Some(Packed(7))) && contents.contains(&None));
}

pub async fn dispatch_runs_every_handler_in_process_and_returns_every_failure(test: &TestContext) {
    let (transport, calls, notes) =
        (test.new_transport(), Calls::<Job>::new(), Calls::<Note>::new());
    let bus = test.start_endpoint_on(
        &transport,
        main_endpoint([
            with_retry_and_redelivery(
                test,
                calls.sync_handler("flaky", |job, _| fail_if(job.n == 1)),
            ),
            calls.sync_handler("sends", |job, ctx| ctx.send(MAIN, &note(job.n)).map(drop)),
            calls.sync_handler("panics", |job, _| if job.n == 1 { panic!("oops") } else { Ok(()) }),
            notes.succeeding_handler("read"),
        ]),
    );
    let bus = bus.await;
    bus.dispatch(&job(0)).await.unwrap();
    assert_eq!(calls.len(), 3);
    let Err(DispatchError::Failed(failures)) = bus.dispatch(&job(1)).await else { panic!() };
    let failures: Vec<_> =
        failures.iter().map(|failure| format!("{failure} x{}", failure.attempts)).collect();
    assert_eq!(failures, ["flaky: boom x3", "panics: the handler panicked: oops x1"]);
    let error = bus.dispatch(&Packed(0)).await.unwrap_err();
    assert!(matches!(&error, DispatchError::NoHandler(name) if name == "packed"), "{error}");

    notes.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert!(
        transport.attempted_sends(Job::NAME).is_empty()
            && transport.attempted_sends("job_fault").is_empty()
    );
}
