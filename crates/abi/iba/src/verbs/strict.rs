//! Strict mode, in which the software adapter looks for a program's bugs.

use core::time::Duration;

/// The settings of strict mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strict {
    /// Chooses how much longer than `hold` each request is held.
    pub seed: u64,
    /// How long a request is held back if the thread that posted it does not wait for a completion.
    pub hold: Duration,
}

impl Strict {
    /// The shortest [`hold`](Self::hold).
    pub const MIN_HOLD: Duration = Duration::from_micros(100);
    /// The longest [`hold`](Self::hold).
    pub const MAX_HOLD: Duration = Duration::from_secs(60);
}

impl Default for Strict {
    fn default() -> Self {
        Self { seed: 0, hold: Duration::from_millis(5) }
    }
}
