use std::thread;

use super::*;

const HOUR: Duration = Duration::from_hours(1);

fn create_cancellable_context() -> (Cancel, CallContext) {
    let cancel = Cancel::new();
    (cancel.clone(), CallContext { deadline: None, cancels: vec![cancel] })
}

#[test]
fn shorten_deadline_keeps_earliest_deadline() {
    let (earlier, later) = (after(HOUR), after(2 * HOUR));
    let mut context = CallContext::default();
    for (deadline, expected) in
        [(later, later), (None, later), (earlier, earlier), (later, earlier)]
    {
        context.shorten_deadline(deadline);
        assert_eq!(context.deadline, expected);
    }
    assert!(context.check().is_ok());
}

#[test]
fn unrepresentable_duration_gives_no_deadline() {
    assert_eq!(remaining(after(Duration::MAX)), None);
    assert_eq!(remaining(after(Duration::ZERO)), Some(Duration::ZERO));
}

#[test]
fn cancellation_takes_precedence_over_deadline() {
    let (cancel, mut context) = create_cancellable_context();
    context.shorten_deadline(after(Duration::ZERO));
    assert_eq!(context.check().unwrap_err().kind(), ErrorKind::Timeout);
    cancel.cancel();
    assert_eq!(context.check().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn sleep_lasts_full_delay_unless_deadline_is_earlier() {
    let delay = Duration::from_millis(10);
    let end = after(delay);
    CallContext::default().sleep(delay).unwrap();
    assert!(has_passed(end));

    let context = CallContext { deadline: after(delay), cancels: Vec::new() };
    assert_eq!(context.sleep(HOUR).unwrap_err().kind(), ErrorKind::Timeout);
}

#[test]
fn cancel_interrupts_current_and_future_sleeps() {
    for _ in 0..100 {
        let (cancel, context) = create_cancellable_context();
        thread::scope(|scope| {
            let waiters = [(); 2].map(|()| scope.spawn(|| context.sleep(HOUR)));
            cancel.cancel();
            for waiter in waiters {
                assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
            }
        });
    }
}
