//! Checks that the lines marked `//~` fail to compile with that message, and that no other does.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Checks `cases` as a package of its own, and returns the diagnostics.
fn diagnostics(cases: &str, dependencies: &[&str]) -> String {
    let tested = Path::new(env!("CARGO_MANIFEST_DIR"));
    let lock = tested.ancestors().map(|folder| folder.join("Cargo.lock")).find(|it| it.exists());
    let package = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(concat!("compile-fail/", env!("CARGO_PKG_NAME")));
    let mut manifest = String::from("package = { name = 'cases', edition = '2024' }\n");
    for dependency in dependencies {
        let path = tested.join(dependency).canonicalize().unwrap();
        manifest += &format!("dependencies.{:?}.path = {path:?}\n", path.file_name().unwrap());
    }
    fs::create_dir_all(package.join("src")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest + "[workspace]\n").unwrap();
    fs::write(package.join("src/lib.rs"), cases).unwrap();
    fs::copy(lock.unwrap(), package.join("Cargo.lock")).unwrap();
    let arguments = ["check", "--offline", "--message-format=short", "--target-dir=../target"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(package).output();
    String::from_utf8(output.unwrap().stderr).unwrap()
}

/// `dependencies` are the folders of crates, relative to the tested one.
pub fn check(cases: &str, dependencies: &[&str]) {
    let diagnostics = diagnostics(cases, dependencies);
    for (line, number) in cases.lines().zip(1..) {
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
