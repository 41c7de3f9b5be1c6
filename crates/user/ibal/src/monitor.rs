//! State whose changes both threads and futures can wait for.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::{Result, lock};

/// Every change wakes all that wait, so none can take a wake-up with it when it gives up.
#[derive(Default)]
pub struct Monitor<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Default)]
struct State<T> {
    value: T,
    wakers: BTreeMap<u64, Waker>,
    last_key: u64,
}

impl<T> Monitor<T> {
    pub fn new(value: T) -> Self {
        let state = State { value, wakers: BTreeMap::new(), last_key: 0 };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Looks at the value, or changes it in a way that nobody waits for.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut lock(&self.state).value)
    }

    pub fn update(&self, change: impl FnOnce(&mut T)) {
        let mut state = lock(&self.state);
        change(&mut state.value);
        let wakers = std::mem::take(&mut state.wakers);
        // Waking or dropping a waker can run any code, so neither is done under the lock.
        drop(state);
        self.changed.notify_all();
        wakers.into_values().for_each(Waker::wake);
    }

    /// Waits until `take` gives something, or `timeout` has passed.
    pub fn wait<R>(
        &self,
        timeout: Duration,
        mut take: impl FnMut(&mut T) -> Option<R>,
    ) -> Option<R> {
        let mut taken = None;
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, |state| {
            taken = take(&mut state.value);
            taken.is_none()
        });
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        taken
    }

    /// Like [`Self::wait`], as a future. `take` gives something only in the poll that returns it.
    pub async fn until<R>(&self, mut take: impl FnMut(&mut T) -> Option<R>) -> R {
        let mut place = Place { monitor: self, key: None };
        poll_fn(|context| {
            let waker = context.waker().clone();
            let mut state = lock(&self.state);
            if let Some(taken) = take(&mut state.value) {
                return Poll::Ready(taken);
            }
            let key = *place.key.get_or_insert_with(|| {
                state.last_key += 1;
                state.last_key
            });
            let _replaced = state.wakers.insert(key, waker);
            drop(state);
            Poll::Pending
        })
        .await
    }
}

/// A future's entry among the wakers, which goes with the future.
struct Place<'a, T> {
    monitor: &'a Monitor<T>,
    key: Option<u64>,
}

impl<T> Drop for Place<'_, T> {
    fn drop(&mut self) {
        let _waker = self.key.and_then(|key| lock(&self.monitor.state).wakers.remove(&key));
    }
}

/// Says that something in the driver may have changed, and is worth asking about again.
#[derive(Default)]
pub struct Signal(Monitor<u64>);

impl Signal {
    /// How often a blocked thread asks anyway, for the changes that raise no signal.
    const INTERVAL: Duration = Duration::from_secs(1);

    pub fn raise(&self) {
        self.0.update(|count| *count += 1);
    }

    /// Repeats `ask` until it gives something, and a last time when `timeout` has passed.
    pub fn wait<R>(
        &self,
        timeout: Duration,
        mut ask: impl FnMut() -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let start = Instant::now();
        loop {
            let (seen, left) = (self.count(), timeout.saturating_sub(start.elapsed()));
            match ask()? {
                None if !left.is_zero() => self.0.wait(left.min(Self::INTERVAL), raised(seen)),
                answer => return Ok(answer),
            };
        }
    }

    /// Like [`Self::wait`], as a future. `ask` gives something only in the poll that returns it.
    pub async fn until<R>(&self, mut ask: impl FnMut() -> Result<Option<R>>) -> Result<R> {
        loop {
            let seen = self.count();
            if let Some(answer) = ask()? {
                return Ok(answer);
            }
            self.0.until(raised(seen)).await;
        }
    }

    fn count(&self) -> u64 {
        self.0.with(|count| *count)
    }
}

fn raised(seen: u64) -> impl FnMut(&mut u64) -> Option<()> {
    move |count| (*count != seen).then_some(())
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::task::{Context, Wake};

    use super::*;

    #[derive(Default)]
    struct Wakes(AtomicUsize);

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }

    fn poll<F: Future>(future: std::pin::Pin<&mut F>, wakes: &Arc<Wakes>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(&wakes.clone().into()))
    }

    #[test]
    fn only_the_latest_waker_of_a_live_future_is_kept() {
        let monitor = Monitor::new(None);
        let [dropped, old, new] = [(); 3].map(|()| Arc::<Wakes>::default());
        assert!(poll(pin!(monitor.until(Option::take)), &dropped).is_pending());
        let mut future = pin!(monitor.until(Option::take));
        assert!(
            poll(future.as_mut(), &old).is_pending() && poll(future.as_mut(), &new).is_pending()
        );
        assert_eq!([&dropped, &old, &new].map(Arc::strong_count), [1, 1, 2]);

        monitor.update(|value| *value = Some(7));
        assert_eq!([&dropped, &old, &new].map(|wakes| wakes.0.load(SeqCst)), [0, 0, 1]);
        assert_eq!(poll(future, &new), Poll::Ready(7));
    }

    #[test]
    fn a_signal_that_is_raised_during_the_question_is_not_missed() {
        let (signal, mut answers) = (Signal::default(), [None, Some(7)].into_iter());
        let future = pin!(signal.until(|| {
            signal.raise();
            Ok(answers.next().unwrap())
        }));
        assert!(matches!(poll(future, &Arc::default()), Poll::Ready(Ok(7))));
    }
}
