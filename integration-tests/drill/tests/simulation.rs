//! The simulation, and the proof that its checker can fail.

use surebus_drill::{
    Checker, Event, ExpectedWork, InjectedBug, Kind, LogEntry, Plan, Report, simulation,
};
use test_kit::host::read_env_var;

#[test]
fn no_schedule_violates_a_rule() {
    let schedule_count =
        read_env_var("SUREBUS_TEST_SCHEDULES").map_or(2000, |text| text.parse().unwrap());
    let (mut duplicates, mut failures) = (0, Vec::new());
    for seed in 0..schedule_count {
        let report = simulation::run(seed, None).unwrap();
        duplicates += report.duplicate_deliveries;
        if !report.find_violations().is_empty() {
            failures.push(format!("seed {seed} violates {:?}", report.find_violations()));
        }
    }
    assert!(
        failures.is_empty(),
        "{} failed: {:#?}",
        failures.len(),
        &failures[..failures.len().min(20)]
    );
    assert!(
        duplicates > schedule_count,
        "the faults caused only {duplicates} duplicate deliveries"
    );
}

fn is_detected(injected_bug: InjectedBug, get_count: fn(Report) -> u64) -> bool {
    (0..100).any(|seed| get_count(simulation::run(seed, Some(injected_bug)).unwrap()) > 0)
}

#[test]
fn settling_before_the_handler_is_detected_as_a_loss() {
    assert!(is_detected(InjectedBug::SettleFirst, |report| report.lost));
}

#[test]
fn dropping_the_confirmation_is_detected_as_a_loss() {
    assert!(is_detected(InjectedBug::DropConfirm, |report| report.lost));
}

#[test]
fn skipping_the_inbox_is_detected_as_a_duplicate_effect() {
    assert!(is_detected(InjectedBug::SkipInbox, |report| report.duplicate_effects));
}

#[test]
fn each_invalid_event_sequence_violates_the_expected_rule() {
    use Event::{
        Accepted, CommitLost, Completed, Corrupt, Early, Effect, MustNotArrive, Parked, Refused,
    };

    let plan = Plan { seed: 1, sender_count: 1 };
    let find_nth =
        |kind, index| (0..).filter(|number| plan.kind(*number) == kind).nth(index).unwrap();
    let find_violations = |planned, events: &[Event]| {
        let mut checker = Checker::new(plan);
        events.iter().for_each(|event| {
            checker.record(LogEntry { time_ms: 0, process_id: 0, event: *event })
        });
        checker.report(planned).find_violations().join(" ")
    };
    let done = |number| Completed(number, ExpectedWork::Primary, 7);

    let number = find_nth(Kind::Plain, 0);
    assert_eq!(find_violations(1, &[done(number), Accepted(number), done(number)]), "");
    assert_eq!(find_violations(1, &[Accepted(number)]), "lost");
    assert_eq!(find_violations(1, &[Accepted(number), Parked(number)]), "wrongly_parked");
    assert_eq!(
        find_violations(1, &[Accepted(number), done(number), MustNotArrive(7)]),
        "escaped_sends"
    );
    assert_eq!(
        find_violations(1, &[Early(number), Corrupt(number), Refused(number)]),
        "early corrupt refused unsent"
    );

    let number = find_nth(Kind::Published, 0);
    assert_eq!(
        find_violations(
            1,
            &[Accepted(number), done(number), Completed(number, ExpectedWork::Audit, 7)]
        ),
        "lost"
    );

    let number = find_nth(Kind::Rejected, 0);
    assert_eq!(find_violations(1, &[Accepted(number), done(number), Parked(number)]), "");
    assert_eq!(find_violations(1, &[Accepted(number), done(number)]), "lost poison_not_parked");

    let number = find_nth(Kind::Transactional, 0);
    let events = [
        Accepted(number),
        done(number),
        Completed(number, ExpectedWork::FollowUp, 0),
        Effect(number),
        Effect(number),
    ];
    let outcomes = [3, 4, 5].map(|event_count| find_violations(1, &events[..event_count]));
    assert_eq!(outcomes, ["lost", "", "duplicate_effects"]);
    assert_eq!(find_violations(1, &[&events[..3], &[CommitLost(number)]].concat()), "");
    assert_eq!(
        find_violations(1, &[&events[..], &[CommitLost(number)]].concat()),
        "duplicate_effects"
    );

    let (first, second) = (find_nth(Kind::OutboxedKeyed, 0), find_nth(Kind::OutboxedKeyed, 1));
    assert_eq!(
        find_violations(
            2,
            &[Accepted(first), CommitLost(first), Accepted(second), done(second), done(first)]
        ),
        ""
    );
    assert_eq!(find_violations(2, &[Accepted(first), CommitLost(first), Accepted(second)]), "lost");

    let (first, second) = (find_nth(Kind::Keyed, 0), find_nth(Kind::Keyed, 1));
    assert_eq!(
        find_violations(
            2,
            &[Accepted(first), Accepted(second), done(first), done(second), done(first)]
        ),
        ""
    );
    assert_eq!(
        find_violations(2, &[Accepted(first), Accepted(second), done(second), done(first)]),
        "out_of_order"
    );
}

#[test]
fn a_key_with_pending_messages_is_stalled_even_if_others_progress() {
    let plan = Plan { seed: 1, sender_count: 1 };
    let numbers_of = |kind| (0..).filter(move |number| plan.kind(*number) == kind);
    let (mut keyed, mut checker) = (numbers_of(Kind::Keyed), Checker::new(plan));
    checker.record_fault_end(1000);
    let stalled_number = keyed.next().unwrap();
    for (time_ms, number) in (1001..1100).zip(numbers_of(Kind::Plain)) {
        let keyed_number = (time_ms >= 1020)
            .then(|| if time_ms == 1020 { stalled_number } else { keyed.next().unwrap() });
        let events = [Event::Accepted(number), Event::Completed(number, ExpectedWork::Primary, 0)];
        for event in events.into_iter().chain(keyed_number.map(Event::Accepted)) {
            checker.record(LogEntry { time_ms, process_id: 0, event });
        }
    }
    checker.record(LogEntry {
        time_ms: 1100,
        process_id: 0,
        event: Event::Completed(stalled_number, ExpectedWork::Primary, 0),
    });
    assert_eq!(checker.max_stall_ms(), 80);
}
