//! The least that runs a future.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};

use crate::PATIENCE;

/// A future that is polled again only after it has been woken, so that a missing wake-up fails the test.
pub struct Task<F> {
    future: Pin<Box<F>>,
    wakes: mpsc::Receiver<()>,
    alarm: Arc<Alarm>,
}

struct Alarm(mpsc::Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        // The task may have been dropped.
        let _ = self.0.send(());
    }
}

impl<F: Future + Send> Task<F> {
    fn new(future: F) -> Self {
        let (alarm, wakes) = mpsc::channel();
        Self { future: Box::pin(future), wakes, alarm: Arc::new(Alarm(alarm)) }
    }

    /// Polls a future once, which must not finish it.
    #[track_caller]
    pub fn pending(future: F) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_pending(), "the future did not wait");
        task
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.future.as_mut().poll(&mut Context::from_waker(&self.alarm.clone().into()))
    }

    /// Waits for a wake-up, without polling.
    #[track_caller]
    pub fn await_wake(&self) {
        self.wakes.recv_timeout(PATIENCE).expect("the future was not woken");
    }

    /// Runs the future to its end.
    #[track_caller]
    pub fn finish(mut self) -> F::Output {
        loop {
            self.await_wake();
            if let Poll::Ready(output) = self.poll() {
                return output;
            }
        }
    }
}

/// Runs a future on this thread.
#[track_caller]
pub fn block_on<F: Future + Send>(future: F) -> F::Output {
    let task = Task::new(future);
    task.alarm.wake_by_ref();
    task.finish()
}
