//! Event Tracing for Windows, with at most one session that takes everything.

use std::collections::BTreeSet;

use zerocopy::FromBytes;

use super::Thread;
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    EtwRegister: PASSIVE => register [fallible],
    EtwUnregister: PASSIVE => unregister,
    EtwSetInformation: PASSIVE => set_information,
    EtwWriteTransfer: HIGH => write [fallible],
};

const ENABLE_PROVIDER: u64 = 1;
const EVERY_LEVEL: u64 = 0xFF;
const MAX_DESCRIPTORS: u32 = 128;
const MAX_EVENT_SIZE: usize = 64 * 1024;

/// An event that the driver wrote while [`Config::etw_session`](crate::Config) was on.
#[derive(Clone, Debug, Default)]
pub struct EtwEvent {
    /// From 1 for critical to 5 for verbose.
    pub level: u8,
    /// The event's categories.
    pub keyword: u64,
    /// The TraceLogging descriptions of the provider and of the event.
    pub metadata: Vec<u8>,
    /// The values of the fields.
    pub payload: Vec<u8>,
}

/// `EVENT_DESCRIPTOR`.
#[derive(FromBytes)]
#[repr(C)]
struct EventDescriptor {
    _identity: u32,
    level: u8,
    keyword: u64,
}

/// `EVENT_DATA_DESCRIPTOR`.
#[derive(FromBytes)]
#[repr(C)]
struct DataDescriptor {
    address: u64,
    size: u32,
    /// Zero for a field's value.
    kind: u8,
}

#[derive(Default)]
pub(crate) struct Etw {
    providers: BTreeSet<u64>,
    last_handle: u64,
    pub events: Vec<EtwEvent>,
}

impl Etw {
    pub(super) fn leaks(&self) -> Vec<String> {
        self.providers.iter().map(|handle| format!("ETW provider {handle} is registered")).collect()
    }
}

fn register(
    thread: &Thread<'_>,
    provider: Ptr<[u8; 16]>,
    on_enable: u64,
    context: u64,
    result: Ptr<u64>,
) -> Flow<Status> {
    provider.read()?;
    let mut etw = thread.kernel.etw.lock();
    etw.last_handle += 1;
    let handle = etw.last_handle;
    etw.providers.insert(handle);
    drop(etw);
    result.write(handle)?;
    if thread.kernel.config.etw_session {
        let arguments = [provider.0, ENABLE_PROVIDER, EVERY_LEVEL, u64::MAX, 0, 0, context];
        thread.optional_callback("the ETW enable callback", on_enable, &arguments)?;
    }
    Ok(Status::SUCCESS)
}

/// A null handle, which a failed registration leaves, is refused. Any other must be live.
fn check_handle(etw: &Etw, handle: u64) -> Flow {
    require(handle != 0, Status::INVALID_HANDLE)?;
    if !etw.providers.contains(&handle) {
        bug_check!(KernelObject, "{handle:#x} is not a registered provider")
    }
    Ok(())
}

fn unregister(thread: &Thread<'_>, handle: u64) -> Flow<Status> {
    let mut etw = thread.kernel.etw.lock();
    check_handle(&etw, handle)?;
    etw.providers.remove(&handle);
    Ok(Status::SUCCESS)
}

fn set_information(
    thread: &Thread<'_>,
    handle: u64,
    _class: u32,
    data: Ptr,
    size: u32,
) -> Flow<Status> {
    check_handle(&thread.kernel.etw.lock(), handle)?;
    require(size as usize <= MAX_EVENT_SIZE, Status::INVALID_PARAMETER)?;
    data.read_bytes(size as usize).map(|_| Status::SUCCESS)
}

fn write(
    thread: &Thread<'_>,
    handle: u64,
    descriptor: Ptr<EventDescriptor>,
    _activity: u64,
    _related_activity: u64,
    count: u32,
    data: Ptr,
) -> Flow<Status> {
    let mut etw = thread.kernel.etw.lock();
    check_handle(&etw, handle)?;
    require(count <= MAX_DESCRIPTORS, Status::INVALID_PARAMETER)?;
    let EventDescriptor { level, keyword, .. } = descriptor.read()?;
    let mut event = EtwEvent { level, keyword, ..EtwEvent::default() };
    for offset in (0..).step_by(size_of::<DataDescriptor>()).take(count as usize) {
        let DataDescriptor { address, size, kind } = data.field(offset).read()?;
        let total = event.metadata.len() + event.payload.len() + size as usize;
        require(total <= MAX_EVENT_SIZE, Status::BUFFER_OVERFLOW)?;
        let part = if kind == 0 { &mut event.payload } else { &mut event.metadata };
        part.extend(Ptr::<u8>::at(address).read_bytes(size as usize)?);
    }
    if thread.kernel.config.etw_session {
        etw.events.push(event);
    }
    Ok(Status::SUCCESS)
}
