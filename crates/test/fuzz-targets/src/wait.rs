//! Short waits for the driver's threads. What has not come by then is left for a later step.

use std::thread::sleep;
use std::time::Duration;

/// Lets the other threads take up what has been sent.
pub fn pause() {
    sleep(Duration::from_micros(20));
}

/// The first result of a few attempts. Each pause costs processor time, so they grow quickly.
pub fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    attempt().or_else(|| {
        [20, 120, 600].into_iter().find_map(|micros| {
            sleep(Duration::from_micros(micros));
            attempt()
        })
    })
}
