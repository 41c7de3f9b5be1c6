//! The two programs as users run them, on the driver that `$IBBUS_SYS` names.

#![cfg(not(windows))]

mod commands;
mod input;
mod streams;

use std::process::{Command, Output};

use serde_json::Value;

/// A command line whose first word names the tool.
fn command(line: &str) -> Command {
    let (tool, arguments) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(if tool == "vstat" {
        env!("CARGO_BIN_EXE_vstat")
    } else {
        env!("CARGO_BIN_EXE_ibctl")
    });
    command.args(arguments.split_whitespace()).current_dir(env!("CARGO_TARGET_TMPDIR"));
    command
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

#[track_caller]
fn output(line: &str) -> String {
    let Output { status, stdout, stderr } = command(line).output().unwrap();
    assert!(status.success(), "`{line}` failed: {}", text(stderr));
    text(stdout)
}

/// The lines that a command line prints, each of which must be JSON.
#[track_caller]
fn json_lines(line: &str) -> Vec<Value> {
    parse_lines(&output(line))
}

#[track_caller]
fn parse_lines(printed: &str) -> Vec<Value> {
    let parse = |line: &str| line.parse().unwrap_or_else(|_| panic!("not JSON: {line}"));
    printed.lines().map(parse).collect()
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, message: &str) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = text(stderr);
    assert!(
        status.code() == Some(code) && stderr.contains(message),
        "{command:?} gave {status}: {stderr}"
    );
    text(stdout)
}
