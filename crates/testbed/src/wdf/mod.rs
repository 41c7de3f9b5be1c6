//! KMDF 1.33, as it behaves with its verifier on: a breakpoint there is a bug check here.

mod child_list;
mod device;
mod driver;
mod file;
mod init;
mod life_cycle;
mod object;
mod queue;
mod registry;
mod request;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;
use zerocopy::FromBytes;

use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::routine::Routine;
pub(crate) use child_list::{children, enumerate};
pub(crate) use driver::{DRIVER_OBJECT_ROUTINES, LOADER_EXPORTS, load, unload};
pub(crate) use file::{File, open};
pub(crate) use life_cycle::{Stack, SystemState};
pub(crate) use object::Object;
pub(crate) use request::{Ioctl, await_cancelled, cancel, cancel_requests};

pub(crate) const FUNCTIONS: &[&[Routine]] = &[
    child_list::FUNCTIONS,
    device::FUNCTIONS,
    driver::FUNCTIONS,
    file::FUNCTIONS,
    init::FUNCTIONS,
    object::FUNCTIONS,
    queue::FUNCTIONS,
    registry::FUNCTIONS,
    request::FUNCTIONS,
];

/// Every KMDF function, in the order of `WDFFUNCENUM`.
pub(crate) fn function_names() -> impl Iterator<Item = &'static str> {
    include_str!("functions.txt").lines()
}

/// The framework's state for the one driver that is bound to it.
#[derive(Default)]
pub(crate) struct Framework {
    /// `WDF_DRIVER_GLOBALS`, once the driver has bound.
    globals: OnceLock<u64>,
    driver: Mutex<driver::State>,
    objects: object::Table,
    inits: Mutex<BTreeMap<u64, init::Slot>>,
}

impl Framework {
    pub fn globals(&self) -> u64 {
        self.globals.get().copied().unwrap_or(0)
    }

    pub fn check_globals(&self, function: &str, globals: u64) -> Flow {
        if self.globals.get() != Some(&globals) {
            bug_check!(WdfHandle, "{function} gets {globals:#x}, which is not the driver's globals")
        }
        Ok(())
    }
}

impl<T: FromBytes> Ptr<T> {
    /// Reads a KMDF structure, whose first field must be its size.
    fn sized(self) -> Flow<T> {
        let size = self.field::<u32>(0).read()?;
        require(size as usize == size_of::<T>(), Status::INFO_LENGTH_MISMATCH)?;
        self.read()
    }
}

/// For a function that returns nothing, where the framework would drop a bad argument silently.
fn insist<T>(result: Flow<T>) -> Flow<T> {
    match result {
        Err(crate::flow::Exit::Failed(status)) => bug_check!(Parameter, "refused with {status}"),
        result => result,
    }
}
