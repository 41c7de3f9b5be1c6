//! The physical pages of pool.

use testbed::native::Cpu;
use testbed::{Report, Rule};

use crate::planted::*;

/// On a machine that has a driver for children, whose pool can be mapped page by page.
fn run_as_client(body: impl FnOnce(Cpu<'_>) -> Step) -> Report {
    run_on(idle().child_driver("absent", framework_driver(|_, _, _| Ok(0))), body)
}

fn pool(cpu: Cpu<'_>, kind: u64, size: u64) -> Step<u64> {
    cpu.call("ExAllocatePoolWithTag", &[kind, size, TAG])
}

fn frame(cpu: Cpu<'_>, address: u64) -> Step<u64> {
    let physical = cpu.call("MmGetPhysicalAddress", &[address])?;
    assert_eq!(physical % 4096, address % 4096);
    Ok(physical / 4096)
}

fn probe(cpu: Cpu<'_>, address: u64) -> Step {
    let mdl = cpu.call("IoAllocateMdl", &[address, 8, 0, 0, 0])?;
    cpu.try_call("MmProbeAndLockPages", &[mdl, 0, 0]).map(drop)
}

/// Runs `body` with the address at which two frames meet in a mapping.
fn mapped(cpu: Cpu<'_>, frames: [u64; 2], body: impl FnOnce(u64) -> Step) -> Step {
    let mdl = cpu.call("IoAllocateMdl", &[0, 8192, 0, 0, 0])?;
    cpu.write(mdl + 48, &frames)?;
    cpu.write(mdl + 10, &2u16)?;
    let address = cpu.call("MmMapLockedPagesSpecifyCache", &[mdl, 0, 1, 0, 0, 16])?;
    body(address + 4096)?;
    cpu.call("MmUnmapLockedPages", &[address, mdl])?;
    cpu.call("IoFreeMdl", &[mdl]).map(drop)
}

#[test]
fn a_clients_blocks_are_mapped_by_their_frames_in_any_order() {
    assert_clean(run_as_client(|cpu| {
        let (large, small) = (pool(cpu, 0, 8192)?, pool(cpu, 0, 4090)?);
        assert_eq!(frame(cpu, small)?, frame(cpu, small + 4089)?);
        let frames = [frame(cpu, large + 4096)?, frame(cpu, small)?];
        mapped(cpu, frames, |middle| cpu.write(middle - 1, b"ab"))?;
        assert_eq!([cpu.read::<u8>(large + 8191)?, cpu.read(small)?], *b"ab");
        cpu.call("ExFreePool", &[large]).and(cpu.call("ExFreePool", &[small])).map(drop)
    }));
}

#[test]
fn an_mdl_gets_the_frames_of_nonpaged_or_locked_pool() {
    for (kind, routine) in [(0, "MmBuildMdlForNonPagedPool"), (1, "MmProbeAndLockPages")] {
        assert_clean(run_as_client(|cpu| {
            let block = pool(cpu, kind, 8192)?;
            let mdl = cpu.call("IoAllocateMdl", &[block + 4000, 100, 0, 0, 0])?;
            cpu.call(routine, &[mdl, 0, 0])?;
            assert_eq!(
                cpu.read::<[u64; 2]>(mdl + 48)?,
                [frame(cpu, block + 4000)?, frame(cpu, block + 4099)?]
            );
            if kind == 1 {
                cpu.call("MmUnlockPages", &[mdl])?;
            }
            cpu.call("IoFreeMdl", &[mdl]).and(cpu.call("ExFreePool", &[block])).map(drop)
        }));
    }
}

#[test]
fn other_memory_is_mapped_only_in_its_own_order() {
    let map = |order: [u64; 2]| {
        run(|cpu| {
            let start = zeroed(2048).next_multiple_of(4096);
            let frames = [frame(cpu, start + order[0])?, frame(cpu, start + order[1])?];
            mapped(cpu, frames, |middle| cpu.write(middle, b"a"))?;
            assert_eq!(cpu.read::<u8>(start + 4096)?, b'a');
            Ok(())
        })
    };
    assert_clean(map([0, 4096]));
    assert_broke(map([4096, 0]), Rule::Unmodelled, "scattered");
}

#[test]
fn pages_that_do_not_stay_are_named() {
    type Fault = fn(Cpu<'_>, u64, u64) -> Step;
    fn free(cpu: Cpu<'_>, block: u64) -> Step {
        cpu.call("ExFreePool", &[block]).map(drop)
    }
    let faults: [(Fault, Rule, &str); 7] = [
        (|cpu, _, first| mapped(cpu, [first, first + 1], |_| Ok(())), Rule::Mdl, "not memory"),
        (|cpu, at, first| mapped(cpu, [first; 2], |_| free(cpu, at)), Rule::Pool, "are mapped"),
        (|cpu, at, _| probe(cpu, at + 4096).and(free(cpu, at)), Rule::Pool, "or locked"),
        (
            |cpu, at, first| free(cpu, at).and(mapped(cpu, [first; 2], |_| Ok(()))),
            Rule::Mdl,
            "freed",
        ),
        (|cpu, at, _| free(cpu, at).and(frame(cpu, at).map(drop)), Rule::Parameter, "freed"),
        (|cpu, _, _| frame(cpu, pool(cpu, 1, 8)?).map(drop), Rule::Parameter, "paged"),
        (|cpu, _, _| frame(cpu, 8).map(drop), Rule::Parameter, "no memory"),
    ];
    for (fault, rule, words) in faults {
        let report = run_as_client(|cpu| {
            let block = pool(cpu, 0, 8192)?;
            fault(cpu, block, frame(cpu, block)?)
        });
        assert_broke(report, rule, words);
    }
}

#[test]
fn no_handler_catches_a_probe_of_missing_system_memory() {
    assert_broke(run(|cpu| probe(cpu, 0xFFFF_A000_0000_0000)), Rule::Mdl, "0x50");
    let freed = run_as_client(|cpu| {
        let block = pool(cpu, 0, 8192)?;
        cpu.call("ExFreePool", &[block]).and_then(|_| probe(cpu, block))
    });
    assert_broke(freed, Rule::Mdl, "0x50");
}
