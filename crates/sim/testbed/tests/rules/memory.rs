//! Pool, MDLs and user handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use testbed::native::Cpu;
use testbed::{Account, Counters, Mode, Report, Rule, Status, UNINITIALIZED};

use crate::machine_code::{load, store};
use crate::planted::*;

pub const READ: u64 = 0;
pub const WRITE: u64 = 1;
const KERNEL_MODE: u64 = 0;
const USER_MODE: u64 = 1;

fn allocate(cpu: Cpu<'_>, size: u64) -> Step<u64> {
    cpu.call("ExAllocatePool2", &[NON_PAGED, size, TAG])
}

fn free(cpu: Cpu<'_>, block: u64) -> Step {
    cpu.call("ExFreePool", &[block]).map(drop)
}

#[test]
fn pool_is_zeroed_or_marked_aligned_and_counted() {
    let machine = boot(idle());
    machine.system().run(|cpu| {
        let (zeroed, marked) =
            (allocate(cpu, 4096)?, cpu.call("ExAllocatePool2", &[NON_PAGED | 2, 8, TAG])?);
        assert_eq!((zeroed % 4096, marked % 16), (0, 0));
        assert_eq!([cpu.read::<[u8; 8]>(zeroed)?, cpu.read(marked)?], [[0; 8], [UNINITIALIZED; 8]]);
        free(cpu, zeroed)
    });
    assert_eq!(
        machine.counters(),
        Counters { allocations: 2, live_allocations: 1, live_bytes: 8, pool_bytes: 32, ioctls: 0 }
    );
    assert_broke(machine.shutdown(), Rule::Leak, "8 bytes in 1 blocks of pool with tag 'Test'");
}

#[test]
fn misuse_of_pool_is_named() {
    let misuse = |fault: fn(Cpu<'_>, u64) -> Step| run(|cpu| fault(cpu, allocate(cpu, 24)?));
    assert_clean(misuse(|cpu, block| cpu.write(block + 23, &0u8).and_then(|()| free(cpu, block))));
    assert_broke(
        misuse(|cpu, block| cpu.write(block + 24, &0u8).and_then(|()| free(cpu, block))),
        Rule::Pool,
        "overrun",
    );
    assert_broke(
        misuse(|cpu, block| cpu.write(block - 1, &0u8).and_then(|()| free(cpu, block))),
        Rule::Pool,
        "overrun",
    );
    assert_broke(
        misuse(|cpu, block| free(cpu, block).and_then(|()| free(cpu, block))),
        Rule::Pool,
        "double free",
    );
    assert_broke(
        misuse(|cpu, block| free(cpu, block).and_then(|()| cpu.write(block, &0u8))),
        Rule::Pool,
        "after free",
    );
    assert_broke(misuse(|cpu, block| free(cpu, block + 16)), Rule::Pool, "not a live block");
    assert_broke(misuse(|cpu, _| free(cpu, 0)), Rule::Pool, "not a live block");
    assert_broke(
        misuse(|cpu, block| cpu.call("ExFreePoolWithTag", &[block, 1]).map(drop)),
        Rule::Pool,
        "tag",
    );
    assert_broke(misuse(|cpu, _| allocate(cpu, 0).map(drop)), Rule::Pool, "zero bytes");
}

#[test]
fn paged_pool_is_out_of_bounds_at_dispatch_level() {
    let report = run(|cpu| {
        cpu.call("KfRaiseIrql", &[2])?;
        free(cpu, cpu.call("ExAllocatePool2", &[0x100, 8, TAG])?)?;
        cpu.call("KeLowerIrql", &[0]).map(drop)
    });
    assert_broke(report, Rule::Irql, "paged pool");
}

/// Returns the MDL and the system address.
pub fn lock(cpu: Cpu<'_>, address: u64, operation: u64) -> Step<(u64, u64)> {
    let mdl = cpu.call("IoAllocateMdl", &[address, 8, 0, 0, 0])?;
    assert_eq!(cpu.try_call("MmProbeAndLockPages", &[mdl, USER_MODE, operation])?, Status::SUCCESS);
    Ok((mdl, cpu.call("MmMapLockedPagesSpecifyCache", &[mdl, 0, 1, 0, 0, 16])?))
}

pub fn unlock(cpu: Cpu<'_>, mdl: u64) -> Step {
    cpu.call("MmUnlockPages", &[mdl])?;
    cpu.call("IoFreeMdl", &[mdl]).map(drop)
}

/// Runs `body` with eight locked bytes of user memory, and returns what they hold afterwards.
fn with_locked(operation: u64, body: fn(Cpu<'_>, u64, u64) -> Step) -> (Report, Vec<u8>) {
    let machine = boot(server(move |io| {
        let (mdl, address) = lock(io.cpu, io.word()?, operation)?;
        body(io.cpu, mdl, address)?;
        io.complete(0)
    }));
    let (process, file) = connect(&machine);
    let memory = process.allocate(8192).unwrap();
    memory.write(4092, b"original");
    process.ioctl(file, 0, &(memory.address() + 4092).to_le_bytes(), &mut []);
    (machine.shutdown(), memory.read(4092, 8))
}

#[test]
fn a_mapping_shows_the_callers_pages() {
    let (report, bytes) = with_locked(WRITE, |cpu, mdl, address| {
        assert_eq!(&cpu.callback(load(), &[address])?.to_le_bytes(), b"original");
        cpu.write(address, b"modified")?;
        unlock(cpu, mdl)
    });
    assert_clean(report);
    assert_eq!(bytes, b"modified");
}

#[test]
fn misuse_of_an_mdl_is_named() {
    let misuse = |body| with_locked(READ, body).0;
    assert_broke(
        misuse(|cpu, _, address| cpu.callback(store(), &[address]).map(drop)),
        Rule::Exception,
        "access violation",
    );
    assert_broke(
        misuse(|cpu, mdl, _| cpu.call("IoFreeMdl", &[mdl]).map(drop)),
        Rule::Mdl,
        "still locked",
    );
    assert_broke(
        misuse(|cpu, mdl, _| cpu.call("MmProbeAndLockPages", &[mdl, 1, 0]).map(drop)),
        Rule::Mdl,
        "already locked",
    );
    assert_broke(
        misuse(|cpu, mdl, _| unlock(cpu, mdl).and_then(|()| unlock(cpu, mdl))),
        Rule::Mdl,
        "not locked",
    );
    assert_broke(
        misuse(|cpu, mdl, _| cpu.call("MmUnlockPages", &[mdl]).map(drop)),
        Rule::Leak,
        "MDL",
    );
    assert_broke(misuse(|_, _, _| Ok(())), Rule::LockedPages, "2 pages");
}

/// What a probe of eight bytes raises, in a `__try` block.
fn probe(cpu: Cpu<'_>, address: u64, mode: u64, operation: u64) -> Step<Status> {
    let mdl = cpu.call("IoAllocateMdl", &[address, 8, 0, 0, 0])?;
    let status = cpu.try_call("MmProbeAndLockPages", &[mdl, mode, operation])?;
    if status.is_success() {
        cpu.call("MmUnlockPages", &[mdl])?;
    }
    cpu.call("IoFreeMdl", &[mdl]).map(|_| status)
}

#[test]
fn pool_is_refused_as_user_memory() {
    assert_clean(serve(|io| {
        let block = allocate(io.cpu, 64)?;
        assert_eq!(probe(io.cpu, block, KERNEL_MODE, READ)?, Status::SUCCESS);
        for address in [block - 4, block, block + 60] {
            assert_eq!(probe(io.cpu, address, USER_MODE, READ)?, Status::ACCESS_VIOLATION);
        }
        free(io.cpu, block).and_then(|()| io.complete(0))
    }));
}

#[test]
fn a_bad_range_raises_an_exception() {
    static READ_ONLY: [u8; 8] = [1; 8];
    assert_clean(serve(|io| {
        let constant = READ_ONLY.as_ptr() as u64;
        assert_eq!(probe(io.cpu, constant, USER_MODE, READ)?, Status::SUCCESS);
        for (address, access) in
            [(constant, WRITE), (0, READ), (u64::MAX - 3, READ), (1 << 63, READ)]
        {
            assert_eq!(probe(io.cpu, address, USER_MODE, access)?, Status::ACCESS_VIOLATION);
        }
        io.complete(0)
    }));
}

#[test]
fn a_probe_needs_a_handler() {
    let unguarded = |address, mode| {
        serve(move |io| {
            let mdl = io.cpu.call("IoAllocateMdl", &[address, 8, 0, 0, 0])?;
            io.cpu.call("MmProbeAndLockPages", &[mdl, mode, READ])?;
            unlock(io.cpu, mdl).and_then(|()| io.complete(0))
        })
    };
    assert_broke(unguarded(zeroed(1), USER_MODE), Rule::UserPointer, "__try");
    assert_broke(unguarded(0, KERNEL_MODE), Rule::Exception, "STATUS_ACCESS_VIOLATION is raised");
}

#[test]
fn only_nonpaged_memory_is_locked_at_dispatch_level() {
    let at_dispatch = |flags| {
        run(|cpu| {
            let block = cpu.call("ExAllocatePool2", &[flags, 8, TAG])?;
            cpu.call("KfRaiseIrql", &[2])?;
            probe(cpu, block, KERNEL_MODE, READ)?;
            cpu.call("KeLowerIrql", &[0]).and_then(|_| free(cpu, block))
        })
    };
    assert_clean(at_dispatch(NON_PAGED));
    assert_broke(at_dispatch(0x100), Rule::Irql, "pageable memory");
}

#[test]
fn user_pointers_and_handles_are_valid_only_in_the_callers_context() {
    assert_broke(
        run(|cpu| lock(cpu, zeroed(1), READ).map(drop)),
        Rule::UserPointer,
        "MmProbeAndLockPages",
    );
    assert_broke(
        run(|cpu| reference(cpu, 4, "ExEventObjectType").map(drop)),
        Rule::UserPointer,
        "ObReference",
    );
    let in_dpc = serve(|io| {
        let dpc = crate::dispatch_level::dpc_at(
            io.cpu,
            io.cpu.routine(|cpu, _| lock(cpu, zeroed(1), READ).map(|_| 0)),
        )?;
        io.cpu.call("KeInsertQueueDpc", &[dpc, 0, 0]).map(drop)
    });
    assert!(in_dpc.has(Rule::UserPointer), "{in_dpc}");
}

/// Returns the status and the object.
fn reference(cpu: Cpu<'_>, handle: u64, kind: &str) -> Step<(u64, u64)> {
    let (kind, object) = (cpu.read(cpu.import(kind)?)?, zeroed(1));
    let status = cpu.call("ObReferenceObjectByHandle", &[handle, 0, kind, USER_MODE, object, 0])?;
    Ok((status, cpu.read(object)?))
}

#[test]
fn the_driver_signals_a_users_event_by_its_handle() {
    let machine = boot(server(|io| {
        let (status, event) = reference(io.cpu, io.word()?, "ExEventObjectType")?;
        if status == 0 {
            io.cpu.call("KeSetEvent", &[event, 0, 0])?;
            io.cpu.call("ObfDereferenceObject", &[event])?;
        }
        io.cpu.call("WdfRequestComplete", &[io.request, status]).map(drop)
    }));
    let (process, file) = connect(&machine);
    let event = process.create_event(false);
    let signal = |handle: u64| process.ioctl(file, 0, &handle.to_le_bytes(), &mut []).status;
    let poll = || process.wait_event(event, Some(std::time::Duration::ZERO));
    assert_eq!(
        [signal(file.0), signal(0x400)],
        [Status::OBJECT_TYPE_MISMATCH, Status::INVALID_HANDLE]
    );
    assert_eq!(
        (poll(), signal(event.0), poll(), poll()),
        (Ok(false), Status::SUCCESS, Ok(true), Ok(false))
    );
    assert_clean(machine.shutdown());
}

#[test]
fn object_references_must_balance() {
    let dereference = |times| {
        let handler = move |io: Io<'_>| {
            let (_, event) = reference(io.cpu, io.word()?, "ExEventObjectType")?;
            (0..times).try_for_each(|_| io.cpu.call("ObfDereferenceObject", &[event]).map(drop))?;
            io.complete(0)
        };
        serve_with(handler, |process| process.create_event(true).0)
    };
    assert_broke(dereference(0), Rule::Leak, "1 references to an event");
    assert_broke(dereference(2), Rule::KernelObject, "holds no reference");
}

#[test]
fn a_duplicated_handle_does_not_keep_an_exiting_process_from_the_locked_pages_check() {
    for unlock_on_exit in [false, true] {
        let mdl = Arc::new(AtomicU64::new(0));
        let locked = Arc::clone(&mdl);
        let machine = boot(server(move |io| {
            locked.store(lock(io.cpu, zeroed(1), READ)?.0, SeqCst);
            io.complete(0)
        }));
        let (process, file) = connect(&machine);
        let (other, owner) = (machine.spawn(Account::User), process.id());
        let notify = machine.system().run(|cpu| {
            let notify = cpu.routine(move |cpu, arguments| {
                assert_eq!([arguments.get(1), cpu.call("PsGetCurrentProcessId", &[])?], [owner; 2]);
                if unlock_on_exit { unlock(cpu, mdl.load(SeqCst)).map(|()| 0) } else { Ok(0) }
            });
            cpu.call("PsSetCreateProcessNotifyRoutine", &[notify, 0]).map(|_| notify)
        });
        process.ioctl(file, 0, &[], &mut []);
        process.duplicate(file, &other).unwrap();
        process.exit();
        assert_eq!(machine.debugger_output(), "", "the duplicate keeps the file open");
        assert_eq!(process.open(DEVICE, Mode::Overlapped), Err(Status::PROCESS_IS_TERMINATING));
        machine
            .system()
            .run(|cpu| cpu.call("PsSetCreateProcessNotifyRoutine", &[notify.unwrap(), 1]));
        let rules: Vec<_> =
            machine.shutdown().violations.iter().map(|violation| violation.rule).collect();
        assert_eq!(rules, if unlock_on_exit { vec![] } else { vec![Rule::LockedPages] });
    }
}

#[test]
fn an_mdl_of_page_frames_maps_them_in_its_own_order() {
    let map = |frames: fn(&[u64]) -> [u64; 2]| {
        run(|cpu| {
            let (address, physical) = cpu.allocate_pages(2)?;
            let mdl = cpu.call("IoAllocateMdl", &[4095, 2, 0, 0, 0])?;
            cpu.write(mdl + 48, &frames(&physical).map(|address| address / 4096))?;
            cpu.write(mdl + 10, &2u16)?;
            let mapped = cpu.call("MmMapLockedPagesSpecifyCache", &[mdl, 0, 1, 0, 0, 16])?;
            cpu.write(mapped, b"ab")?;
            assert_eq!([cpu.read::<u8>(address + 8191)?, cpu.read(address)?], *b"ab");
            cpu.call("MmUnmapLockedPages", &[mapped, mdl])?;
            cpu.call("IoFreeMdl", &[mdl]).map(drop)
        })
    };
    assert_clean(map(|pages| [pages[1], pages[0]]));
    assert_broke(map(|pages| [pages[1], pages[1] + 4096]), Rule::Mdl, "is not memory");
}
