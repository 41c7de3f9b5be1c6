//! The C library, which `include/testbed.h` describes: one machine with one process.

#![allow(unsafe_code, reason = "unmangled names; pointers are only ever used as addresses")]

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::host::{self, guarded, print_error};
use crate::wdf::Ioctl;
use crate::{Account, Config, Handle, IoStatus, Machine, Mode, Pnp, Process, Status};

const MAX_STRING: usize = 1 << 16;

struct Session {
    machine: Machine,
    process: Process,
}

/// Held throughout a boot or a shutdown.
static POWER: Mutex<()> = Mutex::new(());
static SESSION: Mutex<Option<Arc<Session>>> = Mutex::new(None);
/// Changes whenever `SESSION` does.
static GENERATION: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Spares each ioctl a lock and a reference count that all threads would share.
    static CACHED: RefCell<(u64, Option<Process>)> = const { RefCell::new((0, None)) };
}

fn session() -> Option<Arc<Session>> {
    SESSION.lock().clone()
}

fn replace_session(new: Option<Arc<Session>>) -> Option<Arc<Session>> {
    let mut session = SESSION.lock();
    GENERATION.fetch_add(1, Ordering::Release);
    std::mem::replace(&mut session, new)
}

fn with_process<R>(body: impl Fn(&Process) -> R) -> Option<R> {
    let current = || session().map(|session| session.process.clone());
    let cached = CACHED.try_with(|cached| {
        let (generation, mut cached) = (GENERATION.load(Ordering::Acquire), cached.borrow_mut());
        if cached.0 != generation {
            *cached = (generation, current());
        }
        cached.1.as_ref().map(&body)
    });
    cached.unwrap_or_else(|_| current().as_ref().map(body))
}

fn bytes_at(address: u64) -> Result<Vec<u8>, Status> {
    host::install_fault_handler();
    let mut bytes = Vec::new();
    while bytes.len() < MAX_STRING {
        let at = address.wrapping_add(bytes.len() as u64);
        match guarded::probe(at, 1, false).then(|| guarded::read(at)).flatten() {
            None => return Err(Status::ACCESS_VIOLATION),
            Some(0) => return Ok(bytes),
            Some(byte) => bytes.push(byte),
        }
    }
    Err(Status::INVALID_PARAMETER)
}

fn text_at(address: u64) -> Result<String, Status> {
    String::from_utf8(bytes_at(address)?).map_err(|_| Status::INVALID_PARAMETER)
}

/// Adds `Name=5;Other=0x10` to the registry.
fn with_parameters(config: Config, parameters: &str) -> Result<Config, Status> {
    let mut settings = parameters.split(';').map(str::trim).filter(|setting| !setting.is_empty());
    settings.try_fold(config, |config, setting| {
        let parsed = setting.split_once('=').and_then(|(name, value)| {
            let (name, value) = (name.trim(), value.trim().to_ascii_lowercase());
            let (digits, radix) = value.strip_prefix("0x").map_or((&*value, 10), |hex| (hex, 16));
            Some((name, u32::from_str_radix(digits, radix).ok().filter(|_| !name.is_empty())?))
        });
        parsed.map(|(name, value)| config.dword(name, value)).ok_or_else(|| {
            print_error(format_args!("testbed: {setting:?} is not of the form Name=DWORD\n"));
            Status::INVALID_PARAMETER
        })
    })
}

fn boot(path: u64, parameters: u64) -> Result<(), Status> {
    let _power = POWER.lock();
    if session().is_some() {
        return Err(Status::IMAGE_ALREADY_LOADED);
    }
    let parameters = if parameters == 0 { String::new() } else { text_at(parameters)? };
    let config = Config::new(OsString::from_vec(bytes_at(path)?)).echo(true);
    let machine = Machine::boot(&with_parameters(config, &parameters)?).map_err(|error| {
        print_error(format_args!("testbed: {error}\n"));
        error.status()
    })?;
    let process = machine.spawn(Account::Administrator);
    replace_session(Some(Arc::new(Session { machine, process })));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn testbed_boot(sys_path: u64, parameters: u64) -> i32 {
    boot(sys_path, parameters).err().unwrap_or(Status::SUCCESS).0
}

#[unsafe(no_mangle)]
extern "C" fn testbed_open(name: u64) -> u64 {
    let open = |process: &Process| process.open(&text_at(name)?, Mode::Overlapped);
    with_process(open).and_then(Result::ok).map_or(0, |handle| handle.0)
}

#[unsafe(no_mangle)]
extern "C" fn testbed_ioctl(
    file: u64,
    code: u32,
    input: u64,
    input_length: u32,
    output: u64,
    output_length: u32,
    returned: u64,
) -> i32 {
    let report =
        |count: usize| returned == 0 || guarded::write(returned, &(count as u32).to_le_bytes());
    // As in the I/O manager, a null buffer has no length, and all is probed before the driver runs.
    let length = |buffer, length| if buffer == 0 { 0 } else { length as usize };
    let (input_length, output_length) =
        (length(input, input_length), length(output, output_length));
    let outcome = with_process(|process| {
        let usable = guarded::probe(input, input_length, false)
            && guarded::probe(output, output_length, true)
            && (returned == 0 || guarded::probe(returned, size_of::<u32>(), true));
        if !usable {
            return Status::ACCESS_VIOLATION.into();
        }
        process.ioctl_at(Handle(file), Ioctl { code, input, input_length, output_length }, output)
    });
    let outcome = outcome.unwrap_or_else(|| {
        host::install_fault_handler();
        IoStatus::from(Status::INVALID_HANDLE)
    });
    report(outcome.returned);
    outcome.status.0
}

#[unsafe(no_mangle)]
extern "C" fn testbed_close(file: u64) {
    with_process(|process| process.close(Handle(file)));
}

#[unsafe(no_mangle)]
extern "C" fn testbed_pnp(event: u64) -> i32 {
    let event = text_at(event).and_then(|name| match name.as_str() {
        "add" => Ok(Pnp::Add),
        "remove" => Ok(Pnp::Remove),
        "surprise-remove" => Ok(Pnp::SurpriseRemove),
        "sleep" => Ok(Pnp::Sleep),
        "resume" => Ok(Pnp::Resume),
        _ => Err(Status::INVALID_PARAMETER),
    });
    let play =
        |event| session().map_or(Status::NO_SUCH_DEVICE, |session| session.machine.pnp(event));
    event.map_or_else(|status| status, play).0
}

#[unsafe(no_mangle)]
extern "C" fn testbed_shutdown() -> i32 {
    let _power = POWER.lock();
    let report = replace_session(None).map(|session| session.machine.shutdown());
    _ = CACHED.try_with(RefCell::take);
    report.map_or(0, |report| report.violations.len() as i32)
}
