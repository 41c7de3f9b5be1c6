//! Deferred procedure calls.
//!
//! As on Windows, a DPC runs on its processor as soon as that is below dispatch level: on the very
//! thread that queued it, or on the processor's idle thread if another processor or a timer did.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{DISPATCH, Kernel, Patience, Thread, key, processor};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check};
use crate::routine::{Routine, routines};

pub(super) const EXPORTS: &[Routine] = routines! {
    KeInitializeDpc: HIGH => initialize,
    KeSetTargetProcessorDpcEx: HIGH => set_target,
    KeInsertQueueDpc: HIGH => insert,
    KeFlushQueuedDpcs: PASSIVE => flush,
};

const DPC_OBJECT: u8 = 0x13;
const MEDIUM_IMPORTANCE: u8 = 1;

/// `KDPC`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Dpc {
    kind: u8,
    importance: u8,
    /// The target processor's index plus one, or zero for the current processor.
    target: u16,
    _list: [u32; 5],
    pub routine: u64,
    context: u64,
    arguments: [u64; 2],
    /// While the DPC is queued, its processor's index plus one.
    queue: u64,
}

impl Ptr<Dpc> {
    pub(super) fn checked(self) -> Flow<Dpc> {
        let dpc = self.read()?;
        if dpc.kind != DPC_OBJECT {
            bug_check!(DispatcherObject, "{:#x} is not an initialised DPC", self.0)
        }
        Ok(dpc)
    }

    fn queue(self) -> Ptr<u64> {
        self.field(std::mem::offset_of!(Dpc, queue) as u64)
    }
}

#[derive(Default)]
pub(super) struct DpcQueue {
    queued: Mutex<VecDeque<Ptr<Dpc>>>,
    pending: AtomicBool,
    idle_thread: OnceLock<()>,
    times: Mutex<Vec<Duration>>,
}

pub(super) fn initialize(_: &Thread<'_>, dpc: Ptr<Dpc>, routine: u64, context: u64) -> Flow {
    let (kind, importance) = (DPC_OBJECT, MEDIUM_IMPORTANCE);
    dpc.write(Dpc { kind, importance, routine, context, ..Dpc::new_zeroed() })
}

fn set_target(thread: &Thread<'_>, dpc: Ptr<Dpc>, number: Ptr<[u16; 2]>) -> Flow<Status> {
    dpc.checked()?;
    let index = processor::index_of(thread, number.read()?)?;
    dpc.field(std::mem::offset_of!(Dpc, target) as u64).write(index as u16 + 1)?;
    Ok(Status::SUCCESS)
}

fn insert(thread: &Thread<'_>, dpc: Ptr<Dpc>, first: u64, second: u64) -> Flow<bool> {
    let old = thread.raise(thread.irql().max(DISPATCH))?;
    let current = thread.processor_index();
    let queued_on = enqueue(thread.kernel, dpc, [first, second], current)?;
    if let Some(other) = queued_on.filter(|&index| index != current) {
        interrupt(thread.kernel, other);
    }
    thread.lower(old)?;
    Ok(queued_on.is_some())
}

/// Returns the processor that must now run the DPC, or `None` if it was queued already.
pub(super) fn enqueue(
    kernel: &Kernel,
    dpc: Ptr<Dpc>,
    arguments: [u64; 2],
    current: usize,
) -> Flow<Option<usize>> {
    let index = usize::from(dpc.checked()?.target).checked_sub(1).unwrap_or(current);
    let Some(processor) = kernel.processors.get(index) else {
        bug_check!(DispatcherObject, "the DPC at {:#x} is corrupt", dpc.0)
    };
    let mut queued = processor.dpcs.queued.lock();
    if dpc.queue().compare_exchange(0, index as u64 + 1)? != 0 {
        return Ok(None);
    }
    dpc.field(std::mem::offset_of!(Dpc, arguments) as u64).write(arguments)?;
    queued.push_back(dpc);
    processor.dpcs.pending.store(true, Ordering::Release);
    Ok(Some(index))
}

/// Has a processor's idle thread run its DPCs.
pub(super) fn interrupt(kernel: &Arc<Kernel>, index: usize) {
    let dpcs = &kernel.processors[index].dpcs;
    dpcs.idle_thread.get_or_init(|| {
        kernel.spawn("idle", move |thread| {
            let dpcs = &thread.kernel.processors[index].dpcs;
            loop {
                let pending = || Ok(dpcs.pending.load(Ordering::Acquire));
                thread.kernel.wait(key(dpcs), Patience::Forever, pending)?;
                thread.kernel.check_running()?;
                thread.visit(index)?;
            }
        });
    });
    kernel.sleepers.wake(key(dpcs));
}

pub(super) fn flush(thread: &Thread<'_>) -> Flow {
    if thread.irql() >= DISPATCH {
        bug_check!(WaitAtDispatch, "the processor waits for itself")
    }
    (0..thread.kernel.processors.len()).try_for_each(|index| thread.visit(index))
}

impl Thread<'_> {
    /// Empties the queue of the processor that this thread owns.
    #[inline]
    pub(super) fn run_dpcs(&self) -> Flow {
        let pending = self.processor().dpcs.pending.load(Ordering::Acquire);
        if pending { self.run_pending_dpcs() } else { Ok(()) }
    }

    fn run_pending_dpcs(&self) -> Flow {
        let processor = self.processor();
        while processor.dpcs.pending.load(Ordering::Acquire) {
            let Some((address, dpc)) = self.next_dpc()? else { break };
            let clock = || self.kernel.config.measure_dpcs.then(|| self.id().cpu_time()).flatten();
            let [first, second] = dpc.arguments;
            let start = clock();
            processor.dpc.toggle();
            self.in_dpc.set(true);
            let result =
                self.callback("a DPC", dpc.routine, &[address, dpc.context, first, second]);
            self.in_dpc.set(false);
            result?;
            processor.dpc.toggle();
            if let Some((start, end)) = start.zip(clock()) {
                processor.dpcs.times.lock().push(end - start);
            }
        }
        Ok(())
    }

    fn next_dpc(&self) -> Flow<Option<(u64, Dpc)>> {
        let dpcs = &self.processor().dpcs;
        let mut queued = dpcs.queued.lock();
        let next = queued.pop_front();
        dpcs.pending.store(!queued.is_empty(), Ordering::Release);
        let Some(address) = next else { return Ok(None) };
        let dpc = address.read()?;
        // An atomic exchange, so that the routine sees all that a refused insertion came after.
        let expected = self.processor_index() as u64 + 1;
        if dpc.kind != DPC_OBJECT || address.queue().compare_exchange(expected, 0)? != expected {
            bug_check!(
                DispatcherObject,
                "the DPC at {:#x} was freed or reset while queued",
                address.0
            )
        }
        Ok(Some((address.0, dpc)))
    }
}

pub(crate) fn take_times(kernel: &Kernel) -> Vec<Duration> {
    kernel.processors.iter().flat_map(|cpu| std::mem::take(&mut *cpu.dpcs.times.lock())).collect()
}

pub(super) fn leaks(kernel: &Kernel) -> Vec<String> {
    let busy = |cpu: &processor::Processor| {
        !cpu.dpcs.queued.lock().is_empty() || cpu.dpc.serial.load(Ordering::Acquire) % 2 == 1
    };
    let processors = kernel.processors.iter().enumerate().filter(|(_, cpu)| busy(cpu));
    processors
        .map(|(index, _)| format!("a DPC is queued or running on processor {index}"))
        .collect()
}
