//! `ibctl run`: a program on a machine of its own, whose RoCE port is on the host's sockets.
//!
//! The program boots that machine itself: see [`ibal_sys::hosted`].

#[allow(unsafe_code)]
mod child;
mod libraries;
mod log;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::{Arc, Weak};
use std::thread;

use anyhow::{Context, Result, ensure};
use ibal_sys::hosted::{Notices, Reservation, Value};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use self::child::{Child, Signals};
use self::log::Log;
use crate::exit::{Stderr, Usage};
use crate::{DriverOptions, parse};

/// What shells give for a program that cannot be run, and for one that is not there.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Only the loader knows which libraries a program has got, and those that it starts.
const UNUSED: &str = "note: the program has not opened ibbus. A verbs program gets other libraries under \
    sudo, with a set-user-ID bit, file capabilities or DT_RPATH, or if it is linked statically";

#[derive(clap::Args)]
#[group(id = "run")]
pub struct Options {
    /// The RoCE port's IPv4 address: any 127.x.y.z, or another of the host's [default: the first free one from
    /// 127.0.0.1 on]
    #[arg(long, value_parser = parse::address)]
    address: Option<Ipv4Addr>,
    /// Have the software adapters search for bugs in the program
    #[arg(long)]
    strict: bool,
    /// Write the RoCE port's packets to a pcap file
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

/// Runs the program, and gives its exit code. No other thread may exist yet.
pub fn run(options: &Options, driver: &DriverOptions) -> Result<ExitCode> {
    let is_streamed = options.capture.as_deref() == Some(Path::new("-"));
    ensure!(
        !is_streamed,
        Usage("standard output is the program's; name a file to capture to".into())
    );
    let signals = Signals::catch().context("cannot catch signals")?;
    let reservation = options.address.map_or_else(Reservation::first_free, Reservation::of)?;
    let mut plan = driver.plan_for_program(reservation.address())?;
    plan.values.extend(options.strict.then(|| ("SoftStrict".into(), Value::Number(1))));
    plan.capture = options.capture.is_some();
    let (name, arguments) = options.program.split_first().context("no program is named")?;
    let mut command = Command::new(name);
    plan.export(command.args(arguments)).map_err(|error| Usage(error.to_string()))?;
    let log = Log::new(options.capture.as_deref())?;
    // Only the loader will know whether the program, or one that it starts, wants them.
    if let Err(reason) = libraries::offer(&mut command) {
        writeln!(Stderr, "warning: {reason:#}")?;
    }

    let mut child = match Child::spawn(command, signals) {
        Ok(child) => child,
        Err(error) => {
            writeln!(Stderr, "error: cannot run {}: {error}", name.display())?;
            let is_missing = error.kind() == ErrorKind::NotFound;
            return Ok(if is_missing { NOT_FOUND } else { NOT_EXECUTABLE }.into());
        }
    };
    let mut has_booted = false;
    let code = thread::scope(|scope| {
        let mut machines = Vec::<Weak<Notices>>::new();
        let code = supervise(&mut child, &reservation, |notices| {
            has_booted = true;
            let (notices, log) = (Arc::new(notices), &log);
            machines.retain(|machine| machine.strong_count() > 0);
            machines.push(Arc::downgrade(&notices));
            Ok(thread::Builder::new().spawn_scoped(scope, move || log.take(&notices)).map(drop)?)
        });
        // A process that the program has left behind may hold its end open for ever.
        machines.iter().filter_map(Weak::upgrade).for_each(|machine| machine.cut_off());
        code
    })?;
    if !has_booted {
        writeln!(Stderr, "{UNUSED}")?;
    }
    match log.finish() {
        Err(error) => {
            writeln!(Stderr, "error: {error:#}")?;
            Ok(code.max(1).into())
        }
        Ok(()) => Ok(code.into()),
    }
}

/// Hands on each machine that boots, until the program has ended.
fn supervise(
    child: &mut Child,
    reservation: &Reservation,
    mut booted: impl FnMut(Notices) -> Result<()>,
) -> Result<u8> {
    loop {
        let code = child.attend()?;
        while let Some(notices) = reservation.next_machine()? {
            booted(notices)?;
        }
        if let Some(code) = code {
            return Ok(code);
        }
        let sources = [child.as_fd(), reservation.as_fd()];
        match poll(&mut sources.map(|it| PollFd::new(it, PollFlags::POLLIN)), PollTimeout::NONE) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
