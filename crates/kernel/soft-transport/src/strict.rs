//! The state of strict mode that all QPs of a transport share.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::Passive;
use complib_kmode::sync::SpinLock;
use verbs::{Result, Status, Strict};

use crate::SoftTransport;

/// Whether strict mode is on, and what it has found.
#[derive(Default)]
pub struct StrictMode {
    settings: SpinLock<Option<Strict>>,
    reports: AtomicU64,
}

impl StrictMode {
    /// `None` while it is off.
    pub fn settings(&self) -> Option<Strict> {
        self.settings.with(|settings| *settings)
    }

    /// How many bugs it has reported.
    pub fn reports(&self) -> u64 {
        self.reports.load(Relaxed)
    }
}

impl SoftTransport {
    /// Switches strict mode on or off.
    pub fn set_strict(&self, _: Passive, strict: Option<Strict>) -> Result<()> {
        if strict.is_some_and(|it| !(Strict::MIN_HOLD..=Strict::MAX_HOLD).contains(&it.hold)) {
            return Err(Status::InvalidParameter);
        }
        self.strict.settings.with(|settings| *settings = strict);
        Ok(())
    }
}
