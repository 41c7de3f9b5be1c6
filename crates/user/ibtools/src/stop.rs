//! Stopping early: at Ctrl-C, or when the reader of a capture has left.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// How long a wait may last before it looks whether to stop.
pub const STEP: Duration = Duration::from_millis(100);

/// What shells report for a program that Ctrl-C has ended.
pub const INTERRUPTED: u8 = 130;

/// A second Ctrl-C within this time is the same one, since `timeout` signals both a program and its group.
const REPEAT: Duration = Duration::from_secs(1);

static CAUSE: OnceLock<Stopped> = OnceLock::new();

/// The error of a command that was cut short, or never began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopped {
    CtrlC,
    ReaderLeft,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CtrlC => "interrupted",
            Self::ReaderLeft => "the capture's reader has left",
        })
    }
}

impl std::error::Error for Stopped {}

/// Makes Ctrl-C a request to stop, and a second one the end of the process. No other thread may exist yet.
pub fn on_ctrl_c() -> Result<()> {
    let mut first = None;
    ctrlc::set_handler(move || {
        if first.get_or_insert_with(Instant::now).elapsed() > REPEAT {
            std::process::exit(INTERRUPTED.into());
        }
        request(Stopped::CtrlC);
    })
    .context("cannot catch Ctrl-C")?;
    // That leaves the signal to the handler's own thread. A driver's stack has no room for a signal's frame.
    #[cfg(unix)]
    nix::sys::signal::SigSet::from(nix::sys::signal::SIGINT).thread_block()?;
    Ok(())
}

/// Asks every command to stop. The first cause stands.
pub fn request(cause: Stopped) {
    CAUSE.get_or_init(|| cause);
}

pub fn is_requested() -> bool {
    CAUSE.get().is_some()
}

/// Fails once a stop has been requested.
pub fn check() -> Result<(), Stopped> {
    CAUSE.get().map_or(Ok(()), |&cause| Err(cause))
}

/// Sleeps for `time`, or until a stop is requested.
pub fn sleep(time: Duration) {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()).filter(|_| !is_requested()) {
        std::thread::sleep(left.min(STEP));
    }
}
