//! The boot and the end of a program's machine.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, OnceLock};

use iba::Guid;
use iba::roce::Condition;
use ibal_abi::request::QueryRoce;
use testbed::net::{Impairments, Interface};
use testbed::{Account, Machine, Report};

use super::Plan;
use super::reporter::Reporter;
use crate::channel::Service;
use crate::{Error, File, Process, Result, attach, lock, os};

static HOSTED: OnceLock<Hosted> = OnceLock::new();

/// This process's machine. It outlasts the program's files, so that the address and what has been set on the port do.
pub struct Hosted {
    machine: Arc<Machine>,
    program: testbed::Process,
    address: Ipv4Addr,
    /// A forked child has the machine's memory, but none of its threads.
    host_process: u32,
    reporter: Option<Arc<Mutex<Reporter>>>,
}

fn second_program(address: Ipv4Addr) -> Error {
    Error::Machine(format!(
        "another program is the machine on {address}; start each with its own `ibctl run`, or \
         inspect that one with `ibctl --attach {address}`"
    ))
}

/// The RoCE adapter, if its port is up.
fn roce_adapter(file: &File, address: Ipv4Addr) -> Result<Guid> {
    let port = file.verb::<QueryRoce>(&())?;
    let reason = match (Guid::new(port.ca_guid.get()), Condition::from_raw(port.condition)) {
        (Some(adapter), Some(Condition::Up)) => return Ok(adapter),
        (Some(_), Some(condition)) => condition.name(),
        _ => "the driver has not taken its settings",
    };
    Err(Error::Machine(format!("the RoCE port on {address} is down: {reason}")))
}

impl Hosted {
    /// The machine, which is booted from `plan` if this is the first call to succeed.
    pub fn get_or_boot(plan: impl FnOnce() -> Result<Plan>) -> Result<&'static Self> {
        let _one_at_a_time = os::exit::running();
        match HOSTED.get() {
            Some(hosted) if hosted.host_process == std::process::id() => Ok(hosted),
            Some(hosted) => Err(second_program(hosted.address)),
            None => Self::boot(&plan()?).map(|hosted| HOSTED.get_or_init(|| hosted)),
        }
    }

    /// The machine, if this process has booted one.
    pub(crate) fn get() -> Option<&'static Self> {
        HOSTED.get().filter(|hosted| hosted.host_process == std::process::id())
    }

    fn boot(plan: &Plan) -> Result<Self> {
        let address = plan.address.ok_or(Error::InvalidArgument("the plan has no address"))?;
        testbed::make_room_for_signal_handlers();
        let failed = |cause| Error::Machine(format!("cannot be the machine on {address}: {cause}"));
        let listener = Service::Machine.listen(address).map_err(|cause| match cause.kind() {
            ErrorKind::AddrInUse => second_program(address),
            _ => failed(cause),
        })?;
        let run = match Service::Run.connect(address) {
            Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => None,
            run => Some(run.map_err(failed)?),
        };
        // The port hears nothing until a capture has begun, so that this misses no packet.
        let deaf = Impairments { loss: 1.0, ..Default::default() };
        let interface = Interface::host(address).map_err(failed)?.impairments(deaf);
        let machine = Arc::new(plan.boot_on(address, interface)?);

        let program = machine.spawn(Account::Administrator);
        let file = File::open(&machine.spawn(Account::Administrator).into())?;
        let adapter = roce_adapter(&file, address)?;
        let capture = plan.capture.then_some((file, adapter));
        let reporter = run.map(|run| Reporter::start(run, &machine, capture)).transpose()?;
        attach::serve(listener, machine.clone()).map_err(failed)?;
        machine.network().impair(Impairments::default());
        Ok(Self { machine, program, address, host_process: std::process::id(), reporter })
    }

    /// The testbed's machine.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub(crate) fn program(&self) -> Process {
        self.program.clone().into()
    }

    /// Ends the program's process, completes the capture and unloads the driver. The program's exit does this too.
    pub fn shutdown(&self) -> Report {
        let report = || self.reporter.iter().for_each(|reporter| lock(reporter).report());
        // The exit makes packets of its own, since it ends the program's connections.
        self.program.exit();
        self.reporter.iter().for_each(|reporter| lock(reporter).end_capture());
        report();
        let outcome = self.machine.shutdown();
        report();
        outcome
    }
}
