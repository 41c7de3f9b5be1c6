//! What the library does when the driver has no memory for a request, and no caller could be told to try again.

use std::time::Duration;

use iba::verbs::Status;
use ibal_abi::ntstatus::{DATA_OVERRUN, INSUFFICIENT_RESOURCES, NO_MEMORY};
use ibal_sys::{Error, Result, report};

use crate::os;

const PAUSE: Duration = Duration::from_millis(2);
const TRIES: u32 = 500;

pub fn is_shortage(error: &Error) -> bool {
    matches!(
        error,
        Error::Request { ntstatus: INSUFFICIENT_RESOURCES | NO_MEMORY | DATA_OVERRUN, .. }
    ) || matches!(error.status(), Some(Status::InsufficientResources | Status::InsufficientMemory))
}

/// Repeats a request for about a second, while it meets a shortage.
pub fn persist<T>(mut request: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match request() {
            Err(error) if is_shortage(&error) => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
    request()
}

/// Starts a thread that reads events until the driver has gone. After a shortage `read` begins again.
pub fn spawn_reader(
    name: &'static str,
    mut read: impl FnMut() -> Result<()> + Send + 'static,
) -> std::io::Result<()> {
    os::spawn(name, move || {
        while let Err(error) = persist(&mut read) {
            if !is_shortage(&error) {
                return report(name, format_args!("no more will come: {error}"));
            }
            report(name, format_args!("events are held up: {error}"));
        }
    })
}
