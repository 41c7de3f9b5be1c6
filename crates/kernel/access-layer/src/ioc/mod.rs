//! I/O units and their controllers: finding those of the subnet, and being one.
//!
//! | Module | Job |
//! |---|---|
//! | `discovery` | When an adapter's subnets are swept, on the `AL_IOC` thread |
//! | `sweep`, `inquiry` | One port's sweep, and its requests |
//! | `inventory` | What a sweep has found, and the PnP events between two findings |
//! | `target`, `agent` | The local controllers, and the answers about them |

mod agent;
mod discovery;
mod inquiry;
mod inventory;
mod sweep;
mod target;

use complib_kmode::mem::Tag;

pub use self::discovery::{Config, Sweeps, UnitObserver};
pub(crate) use self::discovery::{Discovery, Findings, Units};
pub(crate) use self::inventory::changes;
pub use self::inventory::{Controller, IoSubject, Path, Unit};
pub(crate) use self::target::Target;
pub use self::target::{Ioc, Service};

const TAG: Tag = Tag::new(b"IbIu");
