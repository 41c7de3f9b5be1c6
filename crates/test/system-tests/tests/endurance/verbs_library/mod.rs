//! C programs on libibverbs and librdmacm, in a machine of the test's own.
//!
//! The library is linked into the test. `programs.c` is built with our headers, and each function that it imports is a jump to
//! the library's. A process has the library only once, so each test runs [`alone`].

#![allow(unsafe_code)]

mod behaviour;
mod sweep;
mod usage;

use std::ffi::{CString, c_int, c_void};
use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;
use std::{env, fs, panic, thread};

use ibal::Guid;
use system_tests::{Bed, PATIENCE};

/// The functions of `programs.c` that may fail at any step.
pub const WORKLOADS: [&str; 4] = ["ibv_objects", "ibv_transfers", "cm_connection", "cm_datagrams"];
/// The name of the thread that runs them.
const PROGRAM: &str = "ibv program";
/// Those of the library's own threads.
const THREADS: [&str; 4] = ["ibv completions", "ibv events", "ibv ports", "rdma_cm"];

/// The line of `programs.c` that has last called the library.
static LINE: AtomicU32 = AtomicU32::new(0);

/// Whether to give up a wait. It is told whether that depends on a packet which nothing repeats soon.
type Hopeless<'a> = &'a (dyn Fn(bool) -> bool + Sync);

#[repr(C)]
struct Stage<'a> {
    adapter: u64,
    address: [u8; 4],
    line: &'a AtomicU32,
    ask: extern "C" fn(&Hopeless<'_>, bool) -> bool,
    is_hopeless: &'a Hopeless<'a>,
}

/// Runs the test `name` in a process of its own. The end of its standard error is shown only if it fails.
pub fn alone(name: &str, test: fn()) {
    const VARIABLE: &str = "IBBUS_TEST_IS_ALONE";
    if env::var_os(VARIABLE).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--nocapture", "--quiet"]).env(VARIABLE, "1");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let errors = BufReader::new(child.stderr.take().unwrap());
    let errors = thread::spawn(|| Vec::from_iter(errors.lines().map(Result::unwrap)));
    let mut has_passed = false;
    for line in BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap) {
        has_passed |= line.starts_with("test result: ok. 1 passed");
        println!("{line}");
    }
    let (status, errors) = (child.wait().unwrap(), errors.join().unwrap());
    let last = errors[errors.len().saturating_sub(30)..].join("\n");
    assert!(status.success() && has_passed, "{status}, after:\n{last}");
}

fn is_among(names: &[&str]) -> bool {
    thread::current().name().is_some_and(|name| names.contains(&name))
}

fn runs_the_library() -> bool {
    is_among(&[PROGRAM]) || is_among(&THREADS)
}

/// Builds and loads `programs.c`. The compiler is the one that Rust links with.
fn load_programs() -> *mut c_void {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("verbs-{}", process::id()));
    let jump = |(name, address)| {
        format!(".globl {name}\n.hidden {name}\n{name}: movabs ${address:p}, %r11\njmp *%r11\n")
    };
    let jumps = String::from_iter(ibverbs::offered().into_iter().map(jump));
    fs::create_dir_all(&folder).unwrap();
    // The headers are for Windows.
    for (name, text) in
        [("jumps.s", &*jumps), ("winsock2.h", "#include <netdb.h>"), ("ws2tcpip.h", "")]
    {
        fs::write(folder.join(name), text).unwrap();
    }
    let compiled = Command::new("cc")
        .args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-D_WIN64", "-D_errno=0", "-I."])
        .args(["-shared", "-fPIC", "-Wa,--noexecstack", "-o", "programs.so", "jumps.s", "-I"])
        .arg(sources.join("../../../include"))
        .arg(sources.join("tests/endurance/verbs_library/programs.c"))
        .current_dir(&folder)
        .status();
    assert!(compiled.unwrap().success());
    let path = CString::new(folder.join("programs.so").to_str().unwrap()).unwrap();
    // SAFETY: it has no code that runs at a load.
    let programs = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!programs.is_null(), "programs.c calls what the library does not offer");
    fs::remove_dir_all(folder).unwrap();
    programs
}

pub struct Library {
    programs: usize,
    process: u64,
}

impl Library {
    /// It opens the driver at the first program's first call.
    pub fn load(bed: &Bed) -> Self {
        // As on Windows. Here the library would turn a panic into an errno.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            runs_the_library().then(process::abort);
        }));
        usage::start_counting();
        let process = bed.process();
        ibverbs::run_in(process.clone().into());
        Self { programs: load_programs().expose_provenance(), process: process.id() }
    }

    /// Runs a function of `programs.c`, one at a time. An error is the line at which that has met one, or has given up.
    pub fn play(
        &self,
        name: &str,
        adapter: Guid,
        address: Ipv4Addr,
        is_hopeless: Hopeless<'_>,
    ) -> Result<(), c_int> {
        extern "C" fn ask(is_hopeless: &Hopeless<'_>, may_be_lost: bool) -> bool {
            is_hopeless(may_be_lost)
        }
        let find = |name: &str| {
            let name = CString::new(name).unwrap();
            // SAFETY: the programs stay loaded.
            let found = unsafe { libc::dlsym(self.programs as *mut c_void, name.as_ptr()) };
            assert!(!found.is_null(), "programs.c has no {name:?}");
            found
        };
        let (running, ended) = mpsc::channel::<()>();
        let run = move || {
            type Play = extern "C" fn(*mut c_void, &Stage<'_>) -> c_int;
            // SAFETY: that is its type in `programs.c`.
            let play = unsafe { std::mem::transmute::<*mut c_void, Play>(find("play")) };
            let (adapter, address, _running) = (adapter.get().to_be(), address.octets(), running);
            play(
                find(name),
                &Stage { adapter, address, line: &LINE, ask, is_hopeless: &is_hopeless },
            )
        };
        let line = thread::scope(|scope| {
            let program = thread::Builder::new().name(PROGRAM.into()).spawn_scoped(scope, run);
            if ended.recv_timeout(2 * PATIENCE) == Err(RecvTimeoutError::Timeout) {
                eprintln!("{name} hangs in line {LINE:?}");
                process::abort();
            }
            program.unwrap().join().unwrap()
        });
        if line == 0 { Ok(()) } else { Err(line) }
    }

    /// The same, where nothing disturbs it.
    #[track_caller]
    pub fn succeed(&self, name: &str, adapter: Guid, address: Ipv4Addr) {
        let start = Instant::now();
        let result = self.play(name, adapter, address, &|_| start.elapsed() > PATIENCE);
        assert_eq!(result, Ok(()), "{name} stops at this line of programs.c");
    }
}
