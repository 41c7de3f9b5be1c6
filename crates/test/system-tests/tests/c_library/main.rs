//! `libtestbed.so`, from a C program. The compiler is the one that Rust links with.

use std::path::Path;
use std::process::Command;

use system_tests::driver_path;

#[test]
fn a_c_program_drives_the_driver_through_the_library() {
    let driver = driver_path();
    let library = driver.parent().unwrap().join("../testbed/libtestbed.so").canonicalize();
    let library = library.expect("`cargo xtask build` makes the library");
    let sources = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = system_tests::scratch(env!("CARGO_TARGET_TMPDIR"), "c_library");
    let compiled = Command::new("cc")
        .args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-I"])
        .args([sources.join("../../../include"), sources.join("tests/c_library/program.c")])
        .arg(library)
        .arg("-o")
        .arg(&program)
        .status();
    assert!(compiled.unwrap().success());

    let run = Command::new(program).arg(driver).output().unwrap();
    let errors = String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success(), "{}\n{errors}", run.status);
    assert!(errors.contains("[AL]"), "the debugger's output belongs on standard error");
}
