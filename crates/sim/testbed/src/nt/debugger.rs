//! The kernel debugger: prints and bug checks.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;

use super::{DISPATCH, Thread, format};
use crate::flow::{Flow, Ptr, bug_check};
use crate::host::{Frame, print_error};
use crate::routine::{Routine, routines};
use crate::{Rule, Status};

pub(super) const EXPORTS: &[Routine] = routines! {
    DbgPrint: HIGH => print,
    DbgPrintEx: HIGH => print_for_component,
    KeBugCheckEx: HIGH => bug_check,
};

/// One print carries no more, its terminator included.
pub(super) const MAX_PRINT: usize = 512;
/// Older prints are forgotten.
const MAX_CAPTURED: usize = 1 << 19;
const BITS_PER_BYTE: u32 = 10;
/// The code with which `wdk-panic` passes a file name, its length, a line and a column.
const RUST_PANIC: u32 = u32::from_be_bytes(*b"RPNC");

#[derive(Default)]
pub(crate) struct Debugger {
    /// Held for as long as a print is on the wire.
    line: Mutex<()>,
    captured: Mutex<VecDeque<String>>,
}

impl Debugger {
    pub fn prints(&self) -> Vec<String> {
        self.captured.lock().iter().cloned().collect()
    }
}

fn print_for_component(
    thread: &Thread<'_>,
    _component: u32,
    _level: u32,
    format: Ptr,
    arguments: Frame<'_>,
) -> Flow<Status> {
    print(thread, format, arguments)
}

fn print(thread: &Thread<'_>, format: Ptr, arguments: Frame<'_>) -> Flow<Status> {
    let (config, debugger) = (&thread.kernel.config, &thread.kernel.debugger);
    if thread.irql() >= DISPATCH {
        thread.report(Rule::PrintAtDispatch, format!("a print at IRQL {}", thread.irql()));
    }
    let mut text = format::format(thread, format, arguments)?;
    if text.len() >= MAX_PRINT {
        thread.report(Rule::Parameter, "the text is cut off at 512 bytes");
        text.truncate(MAX_PRINT - 1);
    }

    let _line = debugger.line.lock();
    if let Some(baud) = config.baud {
        let time = Duration::from_secs(1) * (text.len() as u32 * BITS_PER_BYTE) / baud;
        thread.charge_debugger_time(time)?;
        thread.kernel.sleep(time)?;
    }
    let text = String::from_utf8_lossy(&text).into_owned();
    if config.echo {
        print_error(format_args!("{text}"));
    }
    let mut captured = debugger.captured.lock();
    if captured.len() == MAX_CAPTURED {
        captured.pop_front();
    }
    captured.push_back(text);
    Ok(Status::SUCCESS)
}

fn bug_check(_: &Thread<'_>, code: u32, first: u64, second: u64, third: u64, fourth: u64) -> Flow {
    if code == RUST_PANIC {
        let file = Ptr::<u8>::at(first).read_bytes((second as usize).min(MAX_PRINT))?;
        bug_check!(BugCheck, "panic at {}:{third}:{fourth}", String::from_utf8_lossy(&file))
    }
    bug_check!(BugCheck, "{code:#x} ({first:#x}, {second:#x}, {third:#x}, {fourth:#x})")
}
