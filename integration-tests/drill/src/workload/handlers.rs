//! The endpoints. Whether a handler fails depends only on the plan, the attempt number and the
//! redelivery count.

use std::time::Duration;

use surebus::prelude::*;

use super::{
    app::App,
    messages::{
        AUDIT, Alert, Booking, FollowUp, INBOXED, Job, LeasedJob, Notice, ORDERED, Payload, Step,
        TopicProbe, WORK,
    },
    store::WorkloadStore,
};
use crate::{Event, ExpectedWork, Kind};

const ATTEMPTS: u32 = 2;
const REDELIVERIES: u32 = 1;

type HandlerResult = Result<(), HandlerError>;

/// The concurrency and rate limits of one consumer process.
#[derive(Clone, Copy)]
pub(crate) struct ConsumerLimits {
    pub(crate) concurrency: usize,
    pub(crate) jobs_per_second: Option<u32>,
}

pub(crate) fn build_endpoints<B: WorkloadStore>(
    store: &B,
    limits: ConsumerLimits,
) -> [Endpoint<App>; 4] {
    let retry = Retry::fixed(ATTEMPTS, Duration::from_millis(20));
    let with_failure_policy = |handler: Handler<App>| {
        handler.retry(retry).redelivery(Redelivery::fixed(REDELIVERIES, Duration::from_secs(1)))
    };
    let mut job = with_failure_policy(Handler::new("job", handle_job));
    if let Some(rate) = limits.jobs_per_second {
        job = job.rate_limit(RateLimit::new(rate, Duration::from_secs(1)));
    }
    let work = Endpoint::new(WORK)
        .handler(job)
        .handler(Handler::new("steady", |notice: Notice, ctx| {
            record_success(notice.0, ExpectedWork::Primary, ctx)
        }))
        .handler(with_failure_policy(Handler::new("flaky", handle_notice_unreliably)));
    let inboxed = Endpoint::new(INBOXED)
        .inbox(store.inbox())
        .handler(Handler::transactional("book", handle_booking::<B>).retry(retry))
        .handler(Handler::new("leased-job", handle_leased_job));
    let audit = Endpoint::new(AUDIT)
        .ignore(TopicProbe::NAME)
        .handler(Handler::new("alert", |alert: Alert, ctx| {
            record_success(alert.0, ExpectedWork::Primary, ctx)
        }))
        .handler(Handler::new("notice", |notice: Notice, ctx| {
            record_success(notice.0, ExpectedWork::Audit, ctx)
        }))
        .handler(Handler::new("follow", |follow_up: FollowUp, ctx| {
            record_success(follow_up.0, ExpectedWork::FollowUp, ctx)
        }));
    let ordered = Endpoint::new(ORDERED)
        .ordered(Ordered::ParkAndContinue)
        .handler(Handler::new("step", handle_step).retry(retry));
    [work, inboxed, audit, ordered].map(|endpoint| endpoint.concurrency(limits.concurrency))
}

async fn record_success(payload: Payload, work: ExpectedWork, ctx: Context<App>) -> HandlerResult {
    ctx.state().record_completion(&payload, work);
    Ok(())
}

async fn handle_job(Job(payload): Job, ctx: Context<App>) -> HandlerResult {
    let (app, number) = (ctx.state(), payload.number);
    match app.plan.kind(number) {
        Kind::Slow => simulate_slow_work(app, number).await,
        Kind::Retried if ctx.attempt() == 1 => return fail_transiently(),
        Kind::Redelivered if ctx.redeliveries() == 0 => return fail_transiently(),
        Kind::Chained if ctx.attempt() == 1 => {
            ctx.send(AUDIT, &FollowUp(app.new_forbidden_payload(number)))?;
            return fail_transiently();
        }
        Kind::Chained => {
            drop(ctx.send(AUDIT, &FollowUp(Payload { number, ..Payload::default() }))?)
        }
        Kind::Rejected => {
            app.record_completion(&payload, ExpectedWork::Primary);
            return Err(HandlerError::permanent("planned permanent failure"));
        }
        Kind::AlwaysFails => {
            if (ctx.attempt(), ctx.redeliveries()) == (ATTEMPTS, REDELIVERIES) {
                app.record_completion(&payload, ExpectedWork::Primary);
            }
            return fail_transiently();
        }
        _ => {}
    }
    record_success(payload, ExpectedWork::Primary, ctx).await
}

async fn handle_notice_unreliably(Notice(payload): Notice, ctx: Context<App>) -> HandlerResult {
    if payload.number % 3 == 0 && ctx.redeliveries() == 0 {
        return fail_transiently();
    }
    record_success(payload, ExpectedWork::Sibling, ctx).await
}

/// Every third message is retried, during which the next message of its key must not overtake it.
async fn handle_step(Step(payload): Step, ctx: Context<App>) -> HandlerResult {
    if payload.number % 3 == 0 && ctx.attempt() == 1 {
        return fail_transiently();
    }
    record_success(payload, ExpectedWork::Primary, ctx).await
}

/// Has no extra attempt, so the message would be parked if a database outage consumed one.
async fn handle_booking<B: WorkloadStore>(
    Booking(payload): Booking,
    ctx: Context<App>,
    mut tx: Tx<B>,
) -> HandlerResult {
    let (app, number) = (ctx.state(), payload.number);
    B::insert_effect(&mut tx, app, number).await.map_err(HandlerError::transient)?;
    if number % 3 == 0 && ctx.attempt() == 1 {
        ctx.send(AUDIT, &FollowUp(app.new_forbidden_payload(number)))?;
        return fail_transiently();
    }
    ctx.send(AUDIT, &FollowUp(Payload { number, ..Payload::default() }))?;
    // Allows time for a kill, or for the duplicate to arrive.
    tokio::time::sleep(Duration::from_millis(10)).await;
    record_success(payload, ExpectedWork::Primary, ctx).await
}

async fn handle_leased_job(LeasedJob(payload): LeasedJob, ctx: Context<App>) -> HandlerResult {
    simulate_slow_work(ctx.state(), payload.number).await;
    record_success(payload, ExpectedWork::Primary, ctx).await
}

async fn simulate_slow_work(app: &App, number: u64) {
    app.event_log.record(Event::HandlerStarted(number));
    tokio::time::sleep(Duration::from_millis(300)).await;
}

fn fail_transiently() -> HandlerResult {
    Err(HandlerError::transient("planned transient failure"))
}
