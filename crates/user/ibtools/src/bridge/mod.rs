//! Serves the socket protocol of the ibsim simulator, so that Linux programs such as `opensm` and `ibnetdiscover`
//! send their management datagrams through the driver. They reach it through Debian's `libumad2sim.so`.
//! Only the programs of the bridge's own user, and root's, are served.

mod program;
mod protocol;
mod socket;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ibal::Instance;
use nix::sys::socket::{MsgFlags, UnixAddr, sendto};
use nix::unistd::Uid;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use program::Program;
use protocol::{Connect, Control, MAGIC, address, kind};
use socket::Datagram;

/// The library that makes a program use the simulator in place of the kernel.
pub const PRELOAD: &str = "/usr/lib/x86_64-linux-gnu/umad2sim/libumad2sim.so";

/// How many programs may be attached at once.
const MAX_PROGRAMS: u32 = 64;
/// How long a thread waits before it looks whether it is to stop.
const POLL: Duration = Duration::from_millis(20);

/// A thread that repeats a step until it is dropped or the step fails.
struct Task {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Task {
    fn spawn(
        problems: Sender<String>,
        mut step: impl FnMut() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            while !stopped.load(Relaxed) {
                if let Err(error) = step() {
                    return report(&problems, &error);
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(Err(panic)) =
            self.thread.take().map(JoinHandle::join).filter(|_| !std::thread::panicking())
        {
            std::panic::resume_unwind(panic);
        }
    }
}

fn report(problems: &Sender<String>, error: &anyhow::Error) {
    // The bridge is being dropped if nobody listens.
    let _ = problems.send(format!("{error:#}"));
}

/// A running bridge. Dropping it detaches every program.
pub struct Bridge {
    _server: Task,
    problems: Receiver<String>,
}

impl Bridge {
    /// Serves the programs whose `$IBSIM_SOCKNAME` is `name`.
    pub fn start(instance: &Instance, name: &str) -> Result<Self> {
        let socket = address(name, format_args!("ctl")).and_then(|address| socket::bind(&address));
        let socket = socket.with_context(|| format!("cannot serve as the simulator `{name}`"))?;
        let (sender, problems) = mpsc::channel();
        let mut server = Server {
            instance: instance.clone(),
            name: name.into(),
            socket,
            programs: HashMap::new(),
            refused: HashSet::new(),
            problems: sender.clone(),
        };
        Ok(Self { _server: Task::spawn(sender, move || server.step())?, problems })
    }

    /// The next thing that the bridge has refused or failed to do, or `None` if there is none within `timeout`.
    pub fn next_problem(&self, timeout: Duration) -> Option<String> {
        self.problems.recv_timeout(timeout).ok()
    }
}

struct Server {
    instance: Instance,
    name: String,
    socket: UnixDatagram,
    /// By slot.
    programs: HashMap<u32, Program>,
    /// The other users who have tried. Each is reported once.
    refused: HashSet<Uid>,
    problems: Sender<String>,
}

impl Server {
    fn step(&mut self) -> Result<()> {
        let mut control = Control::new_zeroed();
        let received = socket::receive(&self.socket, control.as_mut_bytes())?;
        // A killed program sends no disconnect, and its MAD classes must be free for the next one.
        self.programs.retain(|_, program| program.is_alive());
        let Some(Datagram { size, user, sender }) = received else { return Ok(()) };
        if !socket::is_served(user) {
            control.kind = kind::REFUSED;
            if self.refused.insert(user) {
                let error = anyhow!("user {user} is refused: the bridge serves only its owner");
                report(&self.problems, &error);
            }
        } else if let Err(error) = self.serve(&mut control, size, sender) {
            control.kind = kind::REFUSED;
            report(&self.problems, &error);
        }
        if let Some(sender) = sender {
            // The program may have gone since, or may not be reading.
            let _ = sendto(
                self.socket.as_raw_fd(),
                control.as_bytes(),
                &sender,
                MsgFlags::MSG_DONTWAIT,
            );
        }
        Ok(())
    }

    /// A slot and its data socket. A slot whose address someone else has taken is passed over.
    fn free_slot(&self) -> Result<(u32, UnixDatagram)> {
        for slot in (0..MAX_PROGRAMS).filter(|slot| !self.programs.contains_key(slot)) {
            match socket::bind(&address(&self.name, format_args!("out{slot}"))?) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                bound => return Ok((slot, bound?)),
            }
        }
        bail!("all {MAX_PROGRAMS} slots are taken")
    }

    /// Turns a request into its reply.
    fn serve(
        &mut self,
        control: &mut Control,
        size: usize,
        sender: Option<UnixAddr>,
    ) -> Result<()> {
        if size != size_of::<Control>() || control.magic != MAGIC {
            bail!("a control message is not of ibsim's protocol");
        }
        let reply = match control.kind {
            kind::CONNECT => {
                let (mut connect, _) = Connect::read_from_prefix(&control.payload)
                    .ok()
                    .context("no room for a request")?;
                let (slot, socket) = self.free_slot()?;
                let program = Program::attach(
                    &self.instance,
                    &self.name,
                    socket,
                    &connect,
                    self.problems.clone(),
                );
                self.programs.insert(
                    slot,
                    program.with_context(|| format!("cannot attach process {}", connect.id))?,
                );
                connect.id = slot;
                connect.as_bytes().to_vec()
            }
            kind => {
                let program =
                    self.programs.get_mut(&control.slot).filter(|program| program.owns(sender));
                let program = program.with_context(|| {
                    format!("a request names slot {}, which is not its sender's", control.slot)
                })?;
                if kind == kind::DISCONNECT {
                    self.programs.remove(&control.slot);
                    return Ok(());
                }
                program.serve(kind, &control.payload)?
            }
        };
        control.payload[..reply.len()].copy_from_slice(&reply);
        Ok(())
    }
}
