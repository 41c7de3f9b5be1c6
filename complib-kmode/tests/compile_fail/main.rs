//! Misuse that the types rule out, above all blocking and printing at dispatch level.

use std::process::Command;

const CASES: &str = "tests/compile_fail/cases.rs";

/// Type-checks one crate, and returns the diagnostics.
fn check(name: &str, root: &str) -> String {
    let out = env!("CARGO_TARGET_TMPDIR");
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "--error-format=short"]);
    rustc.args(["-Awarnings", "--crate-name", name, "--out-dir", out, "-L", out, root]);
    if root == CASES {
        rustc.args(["--extern", "complib_kmode"]);
    }
    String::from_utf8(rustc.output().unwrap().stderr).unwrap()
}

#[test]
fn exactly_the_marked_lines_fail_to_compile() {
    assert_eq!(check("complib_kmode", "src/lib.rs"), "");
    let diagnostics = check("cases", CASES);
    for (line, number) in include_str!("cases.rs").lines().zip(1..) {
        let place = format!("{CASES}:{number}:");
        let errors: Vec<_> =
            diagnostics.lines().filter(|error| error.starts_with(&place)).collect();
        let as_expected = match line.split_once(" //~ ") {
            Some((_, message)) => errors.iter().any(|error| error.contains(message)),
            None => errors.is_empty(),
        };
        assert!(as_expected, "line {number}: {line}\n{diagnostics}");
    }
}
