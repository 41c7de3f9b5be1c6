//! A process that sends requests, damages some, and learns from their outputs.

use al_ioctl::Server;
use complib_kmode::host::fail_allocation;
use complib_kmode::mem::Arc;
use host_rig::{Process, Sent};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Plain, Request, ntstatus, raw};
use zerocopy::{FromBytes, IntoBytes};

use crate::Reached;
use crate::input::{Edit, Input};
use crate::seen::{Kind, Port, Seen};
use crate::wait::soon;

pub const DATA_SIZE: u32 = 16 << 10;
const READ_ONLY_SIZE: usize = 4096;
/// The size of each of its mappings, and whether it is writable.
pub const MAPPINGS: [(usize, bool); 3] =
    [(READ_ONLY_SIZE, false), (DATA_SIZE as usize, true), (DATA_SIZE as usize, true)];

/// Gives `None` if one of its requests fails.
pub type Step = fn(&mut Client, &mut Input) -> Option<()>;

/// What happens to one request of a step.
#[derive(Default)]
struct Damage {
    /// How many requests go before it.
    after: u8,
    edits: Vec<Edit>,
    file: Option<u64>,
    input_len: Option<usize>,
    output_len: Option<usize>,
}

pub struct Files {
    pub completions: u64,
    pub misc: u64,
    pub pnp: u64,
    pub sa: u64,
    pub cm: u64,
    pub event: u64,
}

pub struct Client {
    pub process: Process,
    pub files: Files,
    /// The address of the memory that regions are made of.
    pub data: u64,
    /// The address of as much memory for what requests point to.
    pub scratch: u64,
    pub read_only: u64,
    pub seen: Seen,
    pub reached: Reached,
    pub pended: Vec<(u32, &'static str, Sent)>,
    damage: Option<Damage>,
}

impl Client {
    pub fn new(server: &Arc<Server>, ports: &[Port]) -> Self {
        let process = Process::bound(server);
        let files = Files {
            completions: process.open_as::<BindCq>(),
            misc: process.open_as::<BindMisc>(),
            pnp: process.open_as::<BindPnp>(),
            sa: process.open_as::<BindSa>(),
            cm: process.open_as::<BindCm>(),
            event: process.event().0,
        };
        let mut seen = Seen::default();
        seen.ports = ports.to_vec();
        seen.words.extend(ports.iter().map(|port| port.guid.swap_bytes()));
        let [read_only, scratch, data] =
            MAPPINGS.map(|(size, writable)| seen.note(Kind::Address, process.map(size, writable)));
        let (reached, pended, damage) = Default::default();
        Self { process, files, data, scratch, read_only, seen, reached, pended, damage }
    }

    /// Takes one step out of one of `groups`.
    pub fn step(&mut self, input: &mut Input, groups: &[&[Step]]) {
        let group = input.pick(groups);
        let step = input.pick(group);
        let mut damage = Damage { edits: input.edits(&self.seen.words), ..Damage::default() };
        let mut failure = None;
        match input.below(32) {
            22..26 => damage.after = 1 + input.below(8),
            26..29 => failure = Some(fail_allocation(input.below(12).into())),
            29 => damage.file = Some(input.below(10).into()),
            30 => damage.input_len = Some(usize::from(input.byte()) * 4),
            31 => damage.output_len = Some(usize::from(input.byte()) * 4),
            _ => {}
        }
        self.damage = Some(damage);
        step(self, input);
        self.damage = None;
        drop(failure);
        self.collect();
    }

    /// Sends a request of any size, and gives its output if it succeeds at once.
    pub fn send<R: Request>(&mut self, file: u64, input: &[u8], room: usize) -> Option<Vec<u8>> {
        self.ioctl(R::CODE, R::NAME, file, input, room)
    }

    /// Sends a request whose output has no status.
    pub fn call<R: Request>(&mut self, file: u64, input: &R::Input) -> Option<R::Output> {
        let output = self.send::<R>(file, input.as_bytes(), size_of::<R::Output>())?;
        self.reached.insert(R::NAME);
        head(&output)
    }

    /// Sends a verb, and gives its output if the verb succeeds.
    pub fn verb<R: Request<Output: HasStatus>>(&mut self, input: &R::Input) -> Option<R::Output> {
        self.long_verb::<R>(input.as_bytes(), 0)
    }

    /// Sends a verb whose input may be longer than its structure, with `more` room in its output.
    pub fn long_verb<R: Request<Output: HasStatus>>(
        &mut self,
        input: &[u8],
        more: usize,
    ) -> Option<R::Output> {
        let output = self.send::<R>(Process::MAIN, input, size_of::<R::Output>() + more)?;
        let output = head::<R::Output>(&output).filter(|output| output.status().is_ok())?;
        self.reached.insert(R::NAME);
        Some(output)
    }

    pub fn read<T: Plain>(&self, address: u64) -> T {
        head(&self.process.read(address, size_of::<T>())).unwrap_or_default()
    }

    fn ioctl(
        &mut self,
        code: u32,
        name: &'static str,
        file: u64,
        input: &[u8],
        room: usize,
    ) -> Option<Vec<u8>> {
        let damage = self.damage.take_if(|damage| damage.after == 0).unwrap_or_default();
        self.damage.iter_mut().for_each(|later| later.after -= 1);
        let mut input = input.to_vec();
        damage.edits.iter().for_each(|edit| edit.apply(&mut input));
        input.resize(damage.input_len.unwrap_or(input.len()), 0);
        let (file, room) = (damage.file.unwrap_or(file), damage.output_len.unwrap_or(room));
        let sent = self.process.ioctl(file, code, &input, room);
        let Some((status, output)) = sent.outcome() else {
            self.pended.push((code, name, sent));
            return None;
        };
        self.learn(code, &output);
        (status == ntstatus::SUCCESS).then_some(output)
    }

    /// The output of the newest `R` that waits, if it succeeds soon.
    pub fn finish<R: Request>(&self) -> Option<Vec<u8>> {
        let (_, _, sent) = self.pended.iter().rfind(|(code, ..)| *code == R::CODE)?;
        let (status, output) = soon(|| sent.outcome())?;
        (status == ntstatus::SUCCESS).then_some(output)
    }

    /// Learns from the pended requests that have ended.
    pub fn collect(&mut self) {
        for (code, name, sent) in std::mem::take(&mut self.pended) {
            match sent.outcome() {
                None => self.pended.push((code, name, sent)),
                Some((ntstatus::SUCCESS, output)) => {
                    self.reached.insert(name);
                    self.learn(code, &output);
                }
                Some(_) => {}
            }
        }
    }

    /// Notes the handles that may come at once or later.
    fn learn(&mut self, code: u32, output: &[u8]) -> Option<u64> {
        let (kind, handle) = match code {
            SendSaReq::CODE => (Kind::Message, head::<SendSaReqOut>(output)?.h_resp),
            RegPnp::CODE | RearmPnp::CODE => (Kind::PnpEvent, head::<PnpEventOut>(output)?.evt_hdl),
            GetMiscCbInfo::CODE => {
                let record = head::<GetMiscCbInfoOut>(output)
                    .filter(|record| record.rec_type == MiscRecordType::MadRecv.to_raw())?;
                (Kind::Message, record.record::<raw::MadRecvRec>().h_mad)
            }
            _ => return None,
        };
        Some(self.seen.note(kind, handle))
    }

    /// Exits with everything open, and goes on as a new process that remembers the old one's values.
    pub fn restart(&mut self, server: &Arc<Server>) {
        let mut old = std::mem::replace(self, Self::new(server, &self.seen.ports));
        self.seen = std::mem::take(&mut old.seen);
        self.reached = old.exit();
    }

    /// Exits with everything open. The rig checks that no page stays locked.
    pub fn exit(self) -> Reached {
        let unwritable = self.process.read(self.read_only, READ_ONLY_SIZE);
        assert!(unwritable == [0; READ_ONLY_SIZE], "read-only memory has changed");
        drop(self.process);
        for (_, name, sent) in self.pended {
            host_rig::eventually(name, || sent.outcome().is_some());
        }
        self.reached
    }
}

fn head<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).map(|(value, _)| value).ok()
}
