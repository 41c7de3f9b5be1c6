//! Turning a tool's result into a message and an exit code.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Error, Result};

use crate::stop::{INTERRUPTED, Stopped};

/// A fault of the command line that only the driver could find.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Standard error. What cannot be written is dropped, since there is nowhere left to report that.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = io::stderr().write_all(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether something went wrong, and not just that Ctrl-C came or that a reader such as `head` has all it wants.
pub fn is_failure(error: &Error) -> bool {
    !error.is::<Stopped>()
        && error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe)
}

/// Reports a tool's error on standard error, and gives its exit code.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let (message, code) = match result {
        Err(error) if is_failure(&error) => {
            (format!("error: {error:#}\n"), if error.is::<Usage>() { 2 } else { 1 })
        }
        Err(error) if error.downcast_ref() == Some(&Stopped::CtrlC) => {
            (format!("{}\n", Stopped::CtrlC), INTERRUPTED)
        }
        _ => return ExitCode::SUCCESS,
    };
    let _ = Stderr.write_all(message.as_bytes());
    code.into()
}
