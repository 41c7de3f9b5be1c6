//! `bug!`, `bug_on!` and `or_bug`, with assertions and without.

#![forbid(unsafe_code)]

mod cases;

use std::fs;
use std::path::Path;
use std::process::Command;

/// The library decides when it is compiled, so this builds it and the cases again, as a package of their own.
#[test]
fn the_same_holds_in_the_other_kind_of_build() {
    let library = Path::new(env!("CARGO_MANIFEST_DIR"));
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("other-build");
    let manifest = format!(
        "package = {{ name = 'cases', edition = '2024' }}\n\
         dependencies.complib-kmode.path = {library:?}\n\
         profile.dev = {{ debug = false, debug-assertions = {} }}\n\
         [workspace]\n",
        !cfg!(debug_assertions)
    );
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("src/lib.rs"), include_str!("cases.rs")).unwrap();
    fs::copy(library.join("../Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let arguments = ["test", "--offline", "--lib", "--target-dir=target"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(package).output().unwrap();
    let (results, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && results.contains(" 1 passed"), "{results}{errors}");
}
