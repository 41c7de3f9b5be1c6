//! Misuse that the types rule out, above all blocking and printing at dispatch level.

use std::fs;
use std::path::Path;
use std::process::Command;

const CASES: &str = include_str!("cases.rs");

/// Checks the cases as a package of their own, and returns the diagnostics.
fn diagnostics() -> String {
    let library = Path::new(env!("CARGO_MANIFEST_DIR"));
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compile-fail");
    let manifest = format!(
        "package = {{ name = 'cases', edition = '2024' }}\n\
         dependencies.complib-kmode.path = {library:?}\n\
         [workspace]\n"
    );
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join("src/lib.rs"), CASES).unwrap();
    fs::copy(library.join("../Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let arguments = ["check", "--offline", "--message-format=short", "--target-dir=target"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(package).output();
    String::from_utf8(output.unwrap().stderr).unwrap()
}

#[test]
fn exactly_the_marked_lines_fail_to_compile() {
    let diagnostics = diagnostics();
    for (line, number) in CASES.lines().zip(1..) {
        let place = format!("lib.rs:{number}:");
        let mut errors =
            diagnostics.lines().filter(|line| line.contains(&place) && line.contains(": error"));
        let as_expected = match line.split_once(" //~ ") {
            Some((_, message)) => errors.any(|error| error.contains(message)),
            None => errors.next().is_none(),
        };
        assert!(as_expected, "line {number}: {line}\n{diagnostics}");
    }
}
