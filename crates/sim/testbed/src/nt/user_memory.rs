//! A process's memory, and the guarded copies by which a driver reaches it without an MDL.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{APC, Kernel, Thread, exception};
use crate::flow::{Exit, Flow, Ptr, bug_check};
use crate::host::{Access, Mapping, guarded};
use crate::routine::{Routine, routines};
use crate::{Rule, Status};

pub(super) const EXPORTS: &[Routine] = routines! {
    ProbeForRead: APC => probe,
    RtlCopyMemory: HIGH => copy,
};

/// `MmUserProbeAddress`, where a process's part of the address space ends. Linux's main stack may
/// lie in the 64 KiB that Windows leaves out, so those count too.
const USER_LIMIT: u64 = 1 << 47;

/// Pages whose user address is out of the driver's reach, except through an MDL or a guarded copy.
pub(crate) struct Region {
    user_view: Mapping,
    frames: Mutex<Frames>,
}

struct Frames {
    pages: Arc<Mapping>,
    /// The first write gives the process other pages. An MDL keeps those that it has locked.
    copy_on_write: bool,
}

impl Region {
    pub fn new(length: usize) -> std::io::Result<Self> {
        let frames = Frames { pages: Arc::new(Mapping::aliasable(length)?), copy_on_write: false };
        Ok(Self { user_view: Mapping::new(length, Access::NONE)?, frames: Mutex::new(frames) })
    }

    pub fn range(&self) -> Range<u64> {
        self.user_view.range()
    }

    pub fn make_copy_on_write(&self) {
        self.frames.lock().copy_on_write = true;
    }

    /// The pages that an access reaches just now, and the place of `address` in them.
    pub fn resolve(&self, address: u64, write: bool) -> (Arc<Mapping>, u64) {
        let mut frames = self.frames.lock();
        if write && std::mem::take(&mut frames.copy_on_write) {
            let length = (self.range().end - self.range().start) as usize;
            let private = Mapping::aliasable(length).expect("no memory for a private copy");
            guarded::copy(private.range().start, frames.pages.range().start, length);
            frames.pages = Arc::new(private);
        }
        (Arc::clone(&frames.pages), address - self.range().start)
    }
}

impl Kernel {
    /// Whether Windows would have the range in system space.
    pub(super) fn is_system_space(&self, address: u64, length: usize) -> bool {
        let end = address.saturating_add(length as u64);
        end > USER_LIMIT || self.image_at(address).is_some() || self.pool.overlaps(address..end)
    }
}

/// It looks only at the addresses, so a range that passes may still fault.
fn probe(thread: &Thread<'_>, address: u64, length: usize, alignment: u32) -> Flow {
    let process = thread.caller()?;
    exception::require_handler(thread)?;
    thread.probed.set((0, 0));
    if length == 0 {
        return Ok(());
    }
    if alignment != 1 {
        bug_check!(Unmodelled, "the testbed does not check a user address's alignment")
    }
    // Another host process may have its memory where this one has the driver's.
    let is_system_space = match process.twin.get() {
        Some(_) => address.saturating_add(length as u64) > USER_LIMIT,
        None => thread.kernel.is_system_space(address, length),
    };
    if is_system_space {
        return Err(Exit::Raised(Status::ACCESS_VIOLATION));
    }
    thread.probed.set((address, address + length as u64));
    Ok(())
}

/// An address is the caller's if the last probe covered it, and otherwise the driver's own.
fn copy(thread: &Thread<'_>, to: u64, from: u64, length: usize) -> Flow {
    let (start, end) = thread.probed.take();
    let was_probed =
        |address: u64| start <= address && address.saturating_add(length as u64) <= end;
    let (user, system, write) = match (was_probed(to), was_probed(from)) {
        _ if length == 0 => return Ok(()),
        (true, _) => (to, from, true),
        (_, true) => (from, to, false),
        _ if [to, from].iter().any(|&address| thread.kernel.processes.own_memory(address)) => {
            bug_check!(UserPointer, "a user address is copied without a probe")
        }
        _ => return Ptr::<u8>::at(to).write_bytes(&Ptr::<u8>::at(from).read_bytes(length)?),
    };
    if thread.irql() > APC {
        thread.report(Rule::Irql, format!("user memory is touched at IRQL {}", thread.irql()));
    }
    exception::require_handler(thread)?;
    if copy_with_caller(thread, user, Ptr::at(system), length, write)? {
        Ok(())
    } else {
        Err(Exit::Raised(Status::ACCESS_VIOLATION))
    }
}

/// Returns false if the process has no such range.
fn copy_with_caller(
    thread: &Thread<'_>,
    user: u64,
    system: Ptr,
    length: usize,
    write: bool,
) -> Flow<bool> {
    let process = thread.caller()?;
    if let Some(twin) = process.twin.get() {
        let mut bytes = system.read_bytes(length)?;
        if write {
            return Ok(twin.write(user, &bytes));
        }
        let was_read = twin.read(user, &mut bytes);
        return system.write_bytes(&bytes).map(|()| was_read);
    }
    let place = process.region_with(user, length).map(|region| region.resolve(user, write));
    let user = place.as_ref().map_or(user, |(pages, offset)| pages.range().start + offset);
    if !guarded::probe(user, length, write) {
        return Ok(false);
    }
    let (to, from) = if write { (user, system.0) } else { (system.0, user) };
    let copied = guarded::copy(to, from, length);
    if !copied && !guarded::probe(system.0, length, !write) {
        bug_check!(Exception, "the driver's side of a copy, at {:#x}, is not memory", system.0)
    }
    Ok(copied)
}
