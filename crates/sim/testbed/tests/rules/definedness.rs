//! What only valgrind can see. Each test runs itself again under it.

use std::process::Command;
use std::{env, thread};

use testbed::Rule;

use crate::planted::*;

const INSIDE: &str = "TESTBED_INSIDE_VALGRIND";

/// Runs `test` under valgrind, which must report exactly `errors`, in this order.
fn under_valgrind(errors: &[&str], test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let output = Command::new("valgrind")
        .args(["--quiet", "--error-markers=begin,end"])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .output()
        .expect("cannot run valgrind");
    let (results, log) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(results.contains("1 passed"), "{results}{log}");
    let found = Vec::from_iter(log.split("== begin\n").skip(1));
    assert_eq!(found.len(), errors.len(), "{log}");
    assert!(found.iter().zip(errors).all(|(found, error)| found.contains(error)), "{log}");
}

const UNDEFINED: &str = "Uninitialised byte(s) found during client check request";

/// Returns eight bytes of new pool, of which the first `written` have been written.
fn return_pool(written: usize) -> testbed::Report {
    serve(move |io| {
        let block = io.cpu.call("ExAllocatePool2", &[NON_PAGED, 8, TAG])?;
        io.cpu.write(block, &[0_u8; 8][..written])?;
        io.cpu.write(io.buffer()?, &io.cpu.read::<u64>(block)?)?;
        io.cpu.call("ExFreePool", &[block])?;
        io.complete(8)
    })
}

#[test]
#[ignore = "needs valgrind"]
fn pool_that_was_never_written_may_not_be_returned() {
    under_valgrind(&[UNDEFINED], || {
        assert_clean(return_pool(8));
        assert_broke(return_pool(6), Rule::Undefined, "byte 6 of the output");
    });
}

#[test]
#[ignore = "needs valgrind"]
fn both_directions_of_the_buffer_are_checked() {
    under_valgrind(&[UNDEFINED; 2], || {
        let machine = boot(server(|io| io.complete(4)));
        let (process, file) = connect(&machine);
        process.ioctl(file, 0, b"abc", &mut [0; 4]);
        let mut half_defined = [0; 4];
        machine.system().run(|cpu| {
            let block = cpu.call("ExAllocatePool2", &[NON_PAGED, 2, TAG])?;
            half_defined[2..].copy_from_slice(&cpu.read::<[u8; 2]>(block)?);
            cpu.call("ExFreePool", &[block])
        });
        process.ioctl(file, 0, &[&[0; 4], &half_defined[..]].concat(), &mut [0; 4]);
        let details = Vec::from_iter(machine.violations().into_iter().map(|found| found.detail));
        assert_eq!(
            details,
            ["byte 3 of the output of ioctl 0x0", "byte 6 of the input of ioctl 0x0"]
        );
    });
}

#[test]
#[ignore = "needs valgrind"]
fn reading_past_a_block_or_after_its_free_is_an_error() {
    under_valgrind(&["Invalid read of size 1", "Invalid read of size 8"], || {
        run(|cpu| {
            let block = cpu.call("ExAllocatePool2", &[NON_PAGED, 8, TAG])?;
            assert_eq!(cpu.read::<u8>(block + 8)?, 0xFD);
            cpu.call("ExFreePool", &[block])?;
            assert_ne!(cpu.read::<u64>(block)?, 0);
            Ok(())
        });
    });
}
