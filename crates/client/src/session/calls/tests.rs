use tokio::sync::oneshot;

use super::*;
use crate::error::ConnectError;
use crate::session::call::Outcome;

const SECOND: Duration = Duration::from_secs(1);

type Reply = oneshot::Receiver<Outcome>;

fn push(calls: &mut Calls, request: Request) -> Reply {
    let (call, reply) = Call::new(request, None, tracing::Span::none());
    calls.enqueue(&mut [call].into());
    reply
}

/// Sends on a link where the n-th frame ends at position n, and returns the ids.
fn send(calls: &mut Calls) -> Vec<u64> {
    let mut ids = Vec::new();
    calls.send(usize::MAX, 10, Instant::now(), |frame| {
        let Frame::Request { id, .. } = frame else { panic!("{frame:?}") };
        ids.push(id);
        ids.len() as u64
    });
    ids
}

/// Answers the oldest requests, and grants up to `budget` retries.
fn answer(calls: &mut Calls, statuses: &[Status], mut budget: u32) {
    for status in statuses {
        assert!(calls.answer(calls.sent[0].call.id, *status, "no".into(), Instant::now()));
        calls.retry(Instant::now(), |_| budget.checked_sub(1).map(|left| budget = left).is_some());
    }
}

fn error(reply: &mut Reply) -> Option<CallError> {
    reply.try_recv().ok()?.err()
}

#[test]
fn after_a_crash_the_unwritten_and_the_idempotent_go_again_in_order() {
    let mut calls = Calls::default();
    let requests = [Request::idempotent("a"), "b".into(), "c".into()];
    let mut replies = requests.map(|request| push(&mut calls, request));
    assert_eq!(send(&mut calls), [1, 2, 3]);
    let _later = push(&mut calls, "d".into());

    calls.requeue_unanswered(2);
    assert_eq!(error(&mut replies[1]), Some(CallError::Interrupted));
    assert_eq!(send(&mut calls), [1, 3, 4]);
}

#[test]
fn a_request_that_a_handler_saw_is_never_said_not_to_have_run() {
    let mut calls = Calls::default();
    let mut replies = ["a", "b"].map(|text| push(&mut calls, Request::idempotent(text)));
    send(&mut calls);
    calls.requeue_unanswered(1);
    calls.fail_waiting(&CallError::Unavailable(ConnectError::AllFull));
    assert_eq!(replies.each_mut().map(|it| error(it).unwrap().may_have_run()), [true, false]);

    let mut reply = push(&mut calls, Request::idempotent("c"));
    for (status, budget) in [(Status::Failed, 1), (Status::Overloaded, 1), (Status::Overloaded, 0)]
    {
        assert_eq!(send(&mut calls), [3]);
        answer(&mut calls, &[status], budget);
    }
    assert_eq!(error(&mut reply), Some(CallError::Failed("no".into())));
}

#[test]
fn a_request_that_kills_its_servers_is_given_up() {
    let mut calls = Calls::default();
    let mut reply = push(&mut calls, Request::idempotent("poison"));
    for _ in 0..MAX_LOSSES {
        assert_eq!(send(&mut calls), [1]);
        calls.requeue_unanswered(u64::MAX);
    }
    assert_eq!(error(&mut reply), Some(CallError::Interrupted));
}

#[test]
fn abandoned_and_oversized_requests_are_not_sent() {
    let mut calls = Calls::default();
    drop(push(&mut calls, "abandoned".into()));
    let mut large = push(&mut calls, "over ten bytes".into());
    assert!(send(&mut calls).is_empty());
    assert_eq!(error(&mut large), Some(CallError::TooLarge { size: 14, limit: 10 }));
}

#[test]
fn a_request_is_retried_only_where_it_cannot_run_twice_unasked_or_after_a_later_one() {
    use Status::{BadRequest, Failed, Ok, Overloaded, Panicked};
    for (idempotent, statuses, budget, retried) in [
        (false, [Overloaded, Overloaded], 2, &[1, 2][..]),
        (false, [Failed, Failed], 2, &[]),
        (true, [Failed, Overloaded], 2, &[1, 2]),
        (true, [Failed, Failed], 1, &[2]),
        (true, [Ok, Failed], 2, &[2]),
        (true, [Overloaded, Ok], 2, &[]),
        (true, [BadRequest, Panicked], 2, &[]),
    ] {
        let mut calls = Calls::default();
        let mut replies = [(); 2].map(|()| push(&mut calls, Request { idempotent, .."".into() }));
        send(&mut calls);
        answer(&mut calls, &statuses, budget);
        assert!(!calls.any_due());
        calls.tick(Instant::now() + SECOND);
        assert_eq!(calls.any_due(), !retried.is_empty());
        assert_eq!(send(&mut calls), retried, "{statuses:?}");
        let has_ended = replies.each_mut().map(|reply| reply.try_recv().is_ok());
        assert_eq!(has_ended, [1, 2].map(|id| !retried.contains(&id)));
    }
}

#[test]
fn a_late_request_ends_at_its_own_deadline_and_its_reply_is_still_taken_in_turn() {
    let mut calls = Calls::default();
    let timed = |seconds| Request::idempotent("").timeout(SECOND * seconds);
    let [mut patient, mut hasty] = [60, 10].map(|seconds| push(&mut calls, timed(seconds)));
    send(&mut calls);
    let mut unsent = push(&mut calls, timed(10));

    calls.tick(Instant::now() + SECOND * 10);
    let errors = [&mut patient, &mut hasty, &mut unsent].map(error);
    assert_eq!(errors, [None, Some(CallError::TimedOut), Some(CallError::Expired)]);
    assert_eq!(calls.next_tick(), calls.sent[0].call.deadline);

    answer(&mut calls, &[Status::Ok], 9);
    assert!(calls.is_empty() && calls.any_sent());
    answer(&mut calls, &[Status::Failed], 9);
    assert!(send(&mut calls).is_empty());
    assert_eq!(calls.take_outcomes().map(|it| (it.calls, it.failures)), Some((2, 1)));
}

#[test]
fn a_server_has_half_of_the_timeout_before_it_is_blamed_however_late_it_got_the_request() {
    for answers in [true, false] {
        let mut calls = Calls::default();
        let now = Instant::now();
        let _reply = push(&mut calls, Request::new("").timeout(SECOND * 10));
        calls.send(1, 10, now + SECOND * 9, |_| 1);
        calls.tick(now + SECOND * 11);
        assert_eq!((calls.is_empty(), calls.take_outcomes()), (true, None));
        if answers {
            calls.answer(1, Status::Ok, Bytes::new(), now + SECOND * 13);
        }
        calls.tick(now + SECOND * 14);
        let outcomes = calls.take_outcomes().map(|it| (it.calls, it.failures));
        assert_eq!((outcomes, calls.next_tick()), (Some((1, u32::from(!answers))), None));
    }
}

#[test]
fn no_request_is_retried_after_a_later_one_has_failed_for_good_by_timing_out() {
    let mut calls = Calls::default();
    let requests = ["a".into(), Request::idempotent("b").timeout(SECOND * 10), "c".into()];
    let _replies = requests.map(|request| push(&mut calls, request));
    send(&mut calls);
    answer(&mut calls, &[Status::Overloaded, Status::Failed], 9);
    calls.tick(Instant::now() + SECOND * 10);
    answer(&mut calls, &[Status::Overloaded], 9);
    assert_eq!(send(&mut calls), [3]);
}

fn concurrent(limit: u16) -> Calls {
    let mut calls = Calls::default();
    calls.set_concurrency(NonZeroU16::new(limit));
    calls
}

#[test]
fn a_concurrent_session_keeps_to_its_bound_and_no_call_waits_for_the_retry_of_another() {
    let mut calls = concurrent(3);
    let now = Instant::now();
    let mut replies = [(); 5].map(|()| push(&mut calls, "".into()));
    assert_eq!((send(&mut calls), calls.any_due()), (vec![1, 2, 3], false));

    assert!(calls.answer(2, Status::Overloaded, Bytes::new(), now));
    assert!(calls.answer(3, Status::Ok, Bytes::new(), now));
    assert!(!calls.answer(3, Status::Ok, Bytes::new(), now));
    calls.retry(now, |_| true);
    assert_eq!(send(&mut calls), [4, 5]);

    assert!(calls.answer(5, Status::Ok, Bytes::new(), now));
    calls.tick(calls.next_tick().unwrap());
    assert_eq!(send(&mut calls), [2]);
    assert_eq!(
        replies.each_mut().map(|it| it.try_recv().is_ok()),
        [false, false, true, false, true]
    );
}

#[test]
fn a_dropped_call_is_cancelled_once_and_not_held_against_its_server() {
    let mut calls = concurrent(2);
    let [_kept, dropped] = [(); 2].map(|()| push(&mut calls, "".into()));
    send(&mut calls);
    drop(dropped);
    let mut cancels = Vec::new();
    for _ in 0..2 {
        calls.cancel_dropped(|cancel| {
            cancels.push(cancel);
            0
        });
    }
    assert_eq!(cancels, [Frame::Cancel(2)]);
    assert!(calls.answer(2, Status::Cancelled, Bytes::new(), Instant::now()));
    assert_eq!(calls.take_outcomes(), None);
}

#[test]
fn stragglers_that_lose_their_server_may_have_run_and_the_idempotent_go_again() {
    let mut calls = concurrent(3);
    let requests = [Request::idempotent("a"), "b".into(), "not begun".into()];
    let mut replies = requests.map(|request| push(&mut calls, request));
    send(&mut calls);
    assert!(calls.outlast_goodbye(1) && calls.outlast_goodbye(2) && !calls.outlast_goodbye(9));

    let mut stragglers = calls.split_off_stragglers();
    calls.requeue_unanswered(0);
    assert_eq!(send(&mut calls), [3]);
    stragglers.requeue_unanswered(u64::MAX);
    calls.adopt(&mut stragglers);
    assert_eq!((send(&mut calls), error(&mut replies[1])), (vec![1], Some(CallError::Interrupted)));
}
