//! The verbs objects. Each module has one body, and the verbs on references to it.
//!
//! | Parent | Children | Also destroys |
//! |---|---|---|
//! | Instance | [`Ca`] | |
//! | [`Ca`] | [`Pd`], [`Cq`], [`Capture`] | |
//! | [`Pd`] | [`Av`], [`Qp`], [`Srq`], [`Mr`], [`Mw`] | Its windows first |
//! | [`Qp`] | [`Attachment`] | |
//! | [`Cq`], [`Srq`] | | The QPs that use it |

mod av;
mod ca;
mod capture;
mod cq;
mod memory;
mod pd;
mod qp;
mod qp_handle;
mod srq;

use complib_kmode::mem::Arc;
use verbs::{EventSink, Result};

pub use self::av::Av;
pub use self::ca::Ca;
pub use self::capture::Capture;
pub use self::cq::Cq;
pub use self::memory::{Lock, Mr, MrChange, Mw, Range};
pub use self::pd::Pd;
pub use self::qp::{Attachment, Qp, QpInfo, Queues};
pub use self::srq::Srq;
use crate::object::Handle;

/// Makes the receiver of an object's events, once its handle is known.
pub trait MakeSink: FnOnce(Handle) -> Result<Arc<dyn EventSink>> {}

impl<F: FnOnce(Handle) -> Result<Arc<dyn EventSink>>> MakeSink for F {}

/// What the quota is charged for `depth` sends. It is at least what the software adapter keeps.
fn send_queue_bytes(depth: u32, segments: u32, inline: u32) -> u64 {
    u64::from(depth).saturating_mul(256 + 16 * u64::from(segments) + u64::from(inline))
}

/// The same for `depth` receives.
fn receive_queue_bytes(depth: u32, segments: u32) -> u64 {
    u64::from(depth).saturating_mul(32 + 32 * u64::from(segments))
}
