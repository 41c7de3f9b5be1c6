//! A machine that cannot build for Windows is told what it lacks.

#![cfg(unix)]

use xshell::{Shell, cmd};

/// A compiler with no library for any target.
const RUSTC: &str = r#"#!/bin/sh
if [ "$1" = --print ]; then echo "$HOME"; else printf 'host: any\nrelease: 1.0.0\n'; fi
"#;

#[test]
fn a_build_with_no_way_to_get_the_windows_library_fails_with_one_message() {
    let sh = Shell::new().unwrap();
    let home = sh.create_temp_dir().unwrap();
    sh.change_dir(home.path());
    sh.write_file("rustc", RUSTC).unwrap();
    cmd!(sh, "chmod +x rustc").run().unwrap();

    let xtask = env!("CARGO_BIN_EXE_xtask");
    let build = cmd!(sh, "{xtask} build").env_clear().ignore_status();
    let output = build.env("HOME", home.path()).env("PATH", home.path()).output().unwrap();

    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    assert_eq!(message.matches("error:").count(), 1, "{message}");
    assert!(message.contains("`rustup target add x86_64-pc-windows-msvc`"), "{message}");
}
