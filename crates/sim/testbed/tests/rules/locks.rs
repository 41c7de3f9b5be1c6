//! Lock order, the holders in a hang, and time under spin locks.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use testbed::native::Cpu;
use testbed::{Report, Rule};

use crate::planted::*;

/// Runs `body` under spin locks, which are taken from first to last.
fn under(cpu: Cpu<'_>, locks: &[u64], body: impl FnOnce() -> Step) -> Step {
    let Some((&first, rest)) = locks.split_first() else { return body() };
    let irql = cpu.call("KeAcquireSpinLockRaiseToDpc", &[first])?;
    under(cpu, rest, body)?;
    cpu.call("KeReleaseSpinLock", &[first, irql]).map(drop)
}

fn play(orders: &[&[usize]]) -> Report {
    let locks = [(); 3].map(|()| zeroed(1));
    run_on(idle().check_lock_order(), |cpu| {
        orders.iter().try_for_each(|order| {
            under(cpu, &Vec::from_iter(order.iter().map(|&index| locks[index])), || Ok(()))
        })
    })
}

#[test]
fn a_circle_of_lock_orders_is_named_although_nothing_deadlocks() {
    assert_clean(play(&[&[0, 1], &[1, 2], &[0, 2], &[0, 1, 2]]));
    assert_broke(play(&[&[0, 1], &[1, 0]]), Rule::LockOrder, "opposite orders");
    let report = play(&[&[0, 1], &[1, 2], &[2, 0]]);
    assert_eq!(report.to_string().matches("earlier").count(), 2, "{report}");
}

#[test]
fn a_lock_in_reused_memory_is_a_new_lock() {
    // Larger than what the pool holds back after a free.
    const SIZE: u64 = 5000;
    let (lasting, mut addresses) = (zeroed(1), Vec::new());
    assert_clean(run_on(idle().check_lock_order(), |cpu| {
        (0..200).try_for_each(|round| {
            let block = cpu.call("ExAllocatePool2", &[NON_PAGED, SIZE, TAG])?;
            let order = if round % 3 == 0 { [lasting, block + 8] } else { [block + 8, lasting] };
            addresses.push((block, round % 3 == 0));
            under(cpu, &order, || Ok(()))?;
            cpu.call("ExFreePool", &[block]).map(drop)
        })
    }));
    assert!(addresses.iter().any(|&(block, order)| addresses.contains(&(block, !order))));
}

#[test]
fn a_hang_names_who_holds_the_lock_and_who_waits() {
    let (machine, lock) = (boot(idle().hang_limit(SHORT)), zeroed(1));
    let ((taken, is_taken), (hung, has_hung)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let system = machine.system();
        scope.spawn(move || {
            system.run(|cpu| {
                under(cpu, &[lock], || {
                    taken.send(()).unwrap();
                    _ = has_hung.recv();
                    Ok(())
                })
            })
        });
        is_taken.recv().unwrap();
        machine.system().run(|cpu| under(cpu, &[lock], || Ok(())));
        drop(hung);
    });
    for verb in ["holds", "awaits"] {
        assert_broke(machine.shutdown(), Rule::Hang, &format!("{verb} the lock at {lock:#x}"));
    }
}

#[test]
fn each_stay_under_spin_locks_is_timed_once_and_only_on_request() {
    let (machine, locks) = (boot(idle()), [zeroed(1), zeroed(1)]);
    let stay = |rounds: u32| {
        machine.system().run(|cpu| {
            under(cpu, &locks, || {
                (0..rounds).for_each(|round| _ = std::hint::black_box(round));
                Ok(())
            })
        });
    };
    stay(0);
    let times = machine.time_spin_locks(|| [0, 5_000_000].into_iter().for_each(stay));
    let [short, long] = times[..] else { panic!("{times:?}") };
    assert!(short < long && long > Duration::from_micros(500), "{times:?}");
}
