//! Tells why a verb was refused: in the trace, and to the thread that called it.
//!
//! WinOFED's interfaces carry only a status. So the cause waits here, like Windows' last error, until its thread asks.

use complib_kmode::sync::ThreadSlots;
use complib_kmode::thread;
use complib_kmode::trace::{AL_DBG_ERROR, Phrase, TraceArg, trace_error};

use crate::{Cause, Detail, Refusal, Result, Status};

static LAST: ThreadSlots<Refusal> = ThreadSlots::new();

/// The text of `cause`, for a trace call.
pub fn phrase(cause: Cause) -> Phrase {
    let (format, details) = cause.parts();
    let arguments = details.map(|detail| match detail {
        Detail::Number(number) => number.to_arg(),
        Detail::Name(name) => name.to_arg(),
    });
    Phrase { format, arguments }
}

/// Traces a refusal, keeps it for its thread, and gives its status. Call it with no spin lock held.
#[cold]
#[inline(never)]
pub fn refuse(status: Status, cause: Cause) -> Status {
    trace_error!(AL_DBG_ERROR, "a verb is refused with {}: {}", status.name(); phrase(cause));
    // A DPC runs on whichever thread it has interrupted.
    if thread::is_passive() {
        LAST.replace(Some(Refusal { status, cause }));
    }
    status
}

/// Takes the cause of the calling thread's last refusal, if that gave `status`.
pub fn take_cause(status: Status) -> Option<Cause> {
    LAST.replace(None).filter(|refusal| refusal.status == status).map(|refusal| refusal.cause)
}

/// Turns a [`Refusal`] into the status that callers expect.
pub trait OrRefuse<T> {
    /// The value, or the result of [`refuse`].
    fn or_refuse(self) -> Result<T>;
}

impl<T> OrRefuse<T> for Result<T, Refusal> {
    #[inline]
    fn or_refuse(self) -> Result<T> {
        self.map_err(|Refusal { status, cause }| refuse(status, cause))
    }
}
