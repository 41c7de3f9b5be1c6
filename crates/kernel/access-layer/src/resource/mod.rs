//! The verbs objects. Each module has one body, and the verbs on references to it.
//!
//! | Parent | Children | Also destroys |
//! |---|---|---|
//! | Instance | [`Ca`] | |
//! | [`Ca`] | [`Pd`], [`Cq`], [`Capture`] | |
//! | [`Pd`] | [`Av`], [`Qp`], [`Srq`], [`Mr`], [`Mw`], [`Fmr`], [`FmrPool`] | Its windows first |
//! | [`FmrPool`] | [`Fmr`] | |
//! | [`Qp`] | [`Attachment`] | |
//! | [`Cq`], [`Srq`] | | The QPs that use it |

mod av;
mod ca;
mod capture;
mod cq;
mod fmr;
mod fmr_pool;
mod memory;
mod pd;
mod places;
mod post;
mod qp;
mod qp_events;
mod qp_handle;
mod rings;
mod srq;
mod vendor;

use complib_kmode::mem::Arc;
use verbs::{EventSink, Result};

pub use self::av::Av;
pub use self::ca::Ca;
pub use self::capture::Capture;
pub use self::cq::Cq;
pub use self::fmr::Fmr;
pub use self::fmr_pool::{FmrPool, FmrPoolAttr, Lent};
pub use self::memory::{Lock, Mr, MrChange, Mw, Range, Secured};
pub use self::pd::Pd;
pub(crate) use self::places::Places;
pub use self::post::{SegmentList, SendWork, WorkList};
pub use self::qp::{Attachment, Qp, QpInfo, Queues};
pub(crate) use self::qp_events::QpObserver;
pub use self::srq::Srq;
use crate::object::Handle;

/// Makes the receiver of an object's events, once its handle is known.
pub trait MakeSink: FnOnce(Handle) -> Result<Arc<dyn EventSink>> {}

impl<F: FnOnce(Handle) -> Result<Arc<dyn EventSink>>> MakeSink for F {}
