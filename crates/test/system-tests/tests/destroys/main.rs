//! When a destroy may return: after its callbacks, and after the adapter has let go.

mod callbacks;
mod kernel_clients;
mod library;
mod mad_sends;
mod refusals;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use lower_hca::LowerHca;
use system_tests::{Bed, PATIENCE};
use testbed::{Config, DeviceId, Pnp};

/// A call on a thread of its own.
struct Elsewhere<T>(Receiver<T>);

fn elsewhere<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Elsewhere<T> {
    let (sender, receiver) = channel();
    std::thread::spawn(move || sender.send(call()));
    Elsewhere(receiver)
}

impl<T> Elsewhere<T> {
    #[track_caller]
    fn result(&self) -> T {
        self.0.recv_timeout(PATIENCE).expect("the call has not returned")
    }

    #[track_caller]
    fn assert_waits(&self, time: Duration) {
        assert!(self.0.recv_timeout(time).is_err(), "the call has returned");
    }
}

/// Long enough for a call that does not wait to return.
const MOMENT: Duration = Duration::from_millis(300);

/// The driver as a filter.
fn stack() -> (Bed, Arc<LowerHca>, DeviceId) {
    let (bed, hca) = (Bed::with(Config::without_device), LowerHca::new(1));
    let device = bed.device(hca.clone());
    assert_eq!(bed.pnp_on(device, Pnp::Add), testbed::Status::SUCCESS);
    (bed, hca, device)
}
