//! Messages that handlers send.

use std::{collections::BTreeSet, future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use surebus::transport::ErrorKind;

use super::prelude::*;

pub async fn a_handlers_send_inherits_the_correlation_id_and_no_header(test: &TestContext) {
    let calls = Calls::<Job>::new();
    let handler = calls.sync_handler("work", |Job { n, .. }, ctx| {
        match n {
            0 | 10 => ctx.send(MAIN, &job(n + 1))?,
            1 => ctx.publish(&job(2))?,
            2 => {
                ctx.send_with(MAIN, &job(3), SendOptions::new().correlation_id("new").id("own"))?
            }
            _ => return Ok(()),
        };
        Ok(())
    });
    let bus = test.start_endpoint(main_endpoint([handler])).await;
    let first = external_job("first", &[("tenant", "acme"), ("surebus-new", "1")]);
    test.send_raw(&Envelope { key: Some("key".into()), ..first }).await;
    let seen = calls.wait_for_count(4).await;
    test.client
        .send_with(MAIN, &job(10), SendOptions::new().correlation_id("given"))
        .await
        .unwrap();

    calls.wait_for_count(6).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let correlation_ids = calls.map_calls(|call| call.correlation_id.unwrap_or_default());
    assert_eq!(correlation_ids, ["", "first", "first", "new", "given", "given"]);
    for (cause, effect) in seen.iter().zip(&seen[1..]) {
        assert_eq!(effect.causation_id.as_ref(), Some(&cause.id));
        assert_eq!((effect.header("tenant"), effect.header("surebus-new")), (None, None));
        assert_eq!(effect.key, None);
    }
    assert_eq!(seen[3].id, "own");
}

pub async fn derived_ids_repeat_on_a_rerun_and_differ_among_identical_sends(test: &TestContext) {
    let (notes, runs) = (Calls::<Note>::new(), Arc::new(Mutex::new(Vec::new())));
    let sender = |name| {
        let runs = Arc::clone(&runs);
        let handler = Calls::<Job>::new().sync_handler(name, move |_, ctx| {
            // A send that occurs in only one attempt must not change the ids of the other sends.
            if ctx.attempt() == 1 {
                ctx.send(MAIN, &note(9))?;
            }
            let (same, other) = (note(1), note(2));
            let ids = [
                ctx.send(MAIN, &same)?,
                ctx.send(MAIN, &same)?,
                ctx.send(MAIN, &other)?,
                ctx.publish(&same)?,
            ];
            runs.lock().push(ids.map(String::from));
            fail_if(ctx.attempt() == 1)
        });
        handler.retry(Retry::fixed(2, MIN_DELAY))
    };
    let bus = test
        .start_endpoint(main_endpoint([
            sender("one"),
            sender("two"),
            notes.succeeding_handler("read"),
        ]))
        .await;
    test.client.send_batch(MAIN, &[job(0), job(0)]).await.unwrap();

    notes.wait_for_count(16).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    let runs = runs.lock();
    let ids: BTreeSet<_> = runs.iter().flatten().cloned().collect();
    assert_eq!(
        (runs.len(), ids.len()),
        (8, 16),
        "2 messages x 2 handlers x 4 sends, each run twice"
    );
    assert_eq!(notes.map_sorted(|call| call.id), Vec::from_iter(ids));
}

pub async fn the_sends_of_a_failed_attempt_are_discarded(test: &TestContext) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let handler = Handler::new("work", async |_: Job, ctx: Context| {
        ctx.send(MAIN, &note(ctx.attempt()))?;
        ctx.publish(&note(ctx.attempt()))?;
        match ctx.attempt() {
            1 => Err("boom".into()),
            2 => panic!("oops"),
            3 => pending().await,
            _ => Ok(()),
        }
    });
    let handler = handler.retry(Retry::fixed(4, MIN_DELAY)).timeout(Duration::from_millis(50));
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    notes.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(
        (notes.map_calls(|call| call.message.n), transport.attempted_sends(Note::NAME).len()),
        (vec![4, 4], 2)
    );
}

pub async fn a_message_is_not_completed_until_its_handlers_sends_are_confirmed(test: &TestContext) {
    let (transport, calls) = (test.new_transport(), Calls::<Job>::new());
    let endpoint =
        || main_endpoint([calls.sync_handler("work", |_, ctx| ctx.publish(&note(0)).map(drop))]);
    transport.on_send(|_| SendBehavior::ConfirmAfter(Latch::default()));
    let no_drain_builder = Bus::builder().endpoint(endpoint()).drain_timeout(Duration::ZERO);
    let first = test.start_bus_on(&transport, no_drain_builder).await.unwrap();
    test.client.send(MAIN, &job(0)).await.unwrap();
    wait_until("the handler's send", || !transport.attempted_sends(Note::NAME).is_empty()).await;
    test.shutdown_expecting_drain_timeout(&first).await;

    let second_transport = test.new_transport();
    let second = test.start_endpoint_on(&second_transport, endpoint()).await;
    calls.wait_for_count(2).await;
    test.shutdown_and_assert_counts(&second, 0, 0).await;
    let first_note_id =
        |transport: &FaultyTransport| transport.attempted_sends(Note::NAME)[0].envelope.id.clone();
    assert_eq!(first_note_id(&transport), first_note_id(&second_transport));
}

pub async fn a_refused_send_is_the_handlers_permanent_failure(test: &TestContext) {
    let (calls, too_large) = (Calls::<Job>::new(), Job::of_size(test.limits().body_bytes + 1));
    let handler = calls.sync_handler("work", move |job, ctx| match job.n {
        0 => ctx.send("nowhere", &note(0)).map(drop),
        _ => ctx.send(MAIN, &too_large).map(drop),
    });
    let bus = test.start_endpoint(main_endpoint([with_retry_and_redelivery(test, handler)])).await;
    test.client.send_batch(MAIN, &jobs(2)).await.unwrap();

    for parked in test.wait_for_parked::<2>(QueueKind::Error).await {
        let cause = ["`nowhere`", "size limit"][parked.decode::<Job>().unwrap().n as usize];
        assert_eq!(parked.reason(), Reason::Permanent);
        assert_contains_all(parked.error().unwrap(), &["refused", cause]);
    }
    test.shutdown_and_assert_counts(&bus, 2, 0).await;
    assert_eq!(calls.len(), 2);
}

pub async fn an_unconfirmed_send_is_repeated_under_its_id_without_a_rerun(test: &TestContext) {
    let (transport, calls, notes) =
        (test.new_transport(), Calls::<Job>::new(), Calls::<Note>::new());
    let [unknown, unavailable] =
        [ErrorKind::Unknown, ErrorKind::Unavailable].map(SendBehavior::Fail);
    let mut behaviors =
        [SendBehavior::Forward, unknown, unavailable, SendBehavior::ForwardWithoutConfirming]
            .into_iter();
    transport.on_send(move |_| behaviors.next().unwrap_or(SendBehavior::Forward));
    let handler = calls.sync_handler("work", |_, ctx| {
        ctx.send(MAIN, &note(0))?;
        ctx.send(MAIN, &note(1)).map(drop)
    });
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    // The second note is stored twice, and a broker may drop the duplicate.
    wait_until("every send attempt", || transport.attempted_sends(Note::NAME).len() == 5).await;
    notes.wait_for_count(2).await;
    bus.shutdown().await.unwrap();
    test.wait_for_count(QueueKind::Error, 0).await;
    let ids: Vec<_> =
        transport.attempted_sends(Note::NAME).iter().map(|send| send.envelope.id.clone()).collect();
    assert_eq!((calls.len(), ids.len()), (1, 5));
    assert!(ids[0] != ids[1] && ids[2..].iter().all(|id| *id == ids[1]), "{ids:?}");
}

pub async fn a_context_that_outlives_its_attempt_refuses_to_send(test: &TestContext) {
    let (context_sender, mut context_receiver) = tokio::sync::mpsc::channel(1);
    let handler =
        Calls::<Job>::new().sync_handler("work", move |_, ctx| Ok(context_sender.try_send(ctx)?));
    let bus = test.start_endpoint(main_endpoint([handler])).await;
    bus.dispatch(&job(0)).await.unwrap();
    let error = context_receiver.recv().await.unwrap().send(MAIN, &note(0)).unwrap_err();
    assert_contains_all(error, &["the attempt is over"]);
}

pub async fn sends_that_differ_only_in_an_option_keep_their_ids_when_a_rerun_adds_one(
    test: &TestContext,
) {
    let runs = Arc::new(Mutex::new(Vec::new()));
    let recorded_runs = Arc::clone(&runs);
    let handler = Calls::<Job>::new().sync_handler("work", move |job, ctx| {
        let tenants = if ctx.attempt() == 1 { &["beta"][..] } else { &["acme", "beta"] };
        for &tenant in tenants {
            let options = match job.n {
                0 => SendOptions::new().header("tenant", tenant),
                1 => SendOptions::new().key(tenant),
                _ => SendOptions::new().key("shared").correlation_id(tenant),
            };
            recorded_runs.lock().push(ctx.publish_with(&note(0), options)?);
        }
        fail_if(ctx.attempt() == 1)
    });
    let bus = test.start_endpoint(main_endpoint([handler.retry(Retry::fixed(2, MIN_DELAY))])).await;
    for n in 0..3 {
        bus.dispatch(&job(n)).await.unwrap();
        let [beta, acme, beta_again] = std::mem::take(&mut *runs.lock()).try_into().unwrap();
        assert_eq!((beta == beta_again, beta == acme), (true, false), "option {n}");
    }
}

pub async fn a_resent_send_is_not_overtaken_by_a_later_one_of_its_key(test: &TestContext) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let mut failures = [ErrorKind::Unknown, ErrorKind::Unavailable].into_iter();
    transport.on_send(move |_| failures.next().map_or(SendBehavior::Forward, SendBehavior::Fail));
    let handler = Calls::<Job>::new().sync_handler("work", |_, ctx| {
        (0..4).try_for_each(|n| {
            ctx.send_with(MAIN, &note(n), SendOptions::new().key("account")).map(drop)
        })
    });
    let endpoint = main_endpoint([handler, notes.succeeding_handler("read")]).concurrency(1);
    let bus = test.start_endpoint_on(&transport, endpoint).await;
    test.client.send(MAIN, &job(0)).await.unwrap();

    notes.wait_for_count(4).await;
    test.shutdown_and_assert_counts(&bus, 0, 0).await;
    assert_eq!(notes.map_calls(|call| call.message.n), [0, 1, 2, 3]);
}

pub async fn a_refused_send_stops_its_key_and_a_replay_repeats_the_ids_of_the_others(
    test: &TestContext,
) {
    let (transport, notes) = (test.new_transport(), Calls::<Note>::new());
    let handler = Calls::<Job>::new().sync_handler("work", |_, ctx| {
        ctx.send(MAIN, &note(0))?;
        ctx.send_with(OTHER, &note(1), SendOptions::new().key("account"))?;
        ctx.send_with(MAIN, &note(2), SendOptions::new().key("account")).map(drop)
    });
    let _bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    test.wait_for_count(QueueKind::Error, 1).await;
    let list_sends = |n| {
        let sends =
            transport.attempted_sends(Note::NAME).into_iter().map(|message| message.envelope);
        let body = envelope(&note(n)).body;
        Vec::from_iter(sends.filter(|sent| sent.body == body).map(|sent| sent.id.clone()))
    };
    assert_eq!((list_sends(0).len(), list_sends(2).len()), (1, 0));

    test.provision_peer(Peer::new(OTHER)).await;
    test.client.errors(MAIN).replay(&Filter::all()).await.unwrap();
    wait_until("the last send", || notes.all().iter().any(|call| call.message.n == 2)).await;
    let ids = list_sends(0);
    assert!(ids.len() == 2 && ids[0] == ids[1], "{ids:?}");
}

pub async fn a_destination_that_keeps_failing_is_named_in_health_until_it_recovers(
    test: &TestContext,
) {
    let (transport, notes, recovered) =
        (test.new_transport(), Calls::<Note>::new(), Latch::default());
    let has_recovered = recovered.clone();
    let mut first_failure = Some(SendBehavior::Fail(ErrorKind::Unknown));
    transport.on_send(move |_| match has_recovered.is_open() {
        true => SendBehavior::Forward,
        false => first_failure.take().unwrap_or(SendBehavior::Deny),
    });
    let handler =
        Calls::<Job>::new().sync_handler("work", |_, ctx| ctx.send(MAIN, &note(0)).map(drop));
    let bus = test
        .start_endpoint_on(&transport, main_endpoint([handler, notes.succeeding_handler("read")]))
        .await;
    test.client.send(MAIN, &job(0)).await.unwrap();
    wait_until("a resend of a denied send", || transport.attempted_sends(Note::NAME).len() > 2)
        .await;
    let read_health = || serde_json::to_string(&bus.health()).unwrap();
    assert_contains_all(read_health(), &["endpoint `main`", "injected failure"]);
    assert_contains_all(test.logs(), &["injected failure"]);

    recovered.open();
    notes.wait_for_count(1).await;
    wait_until("the problem to clear", || !read_health().contains("injected failure")).await;
}
