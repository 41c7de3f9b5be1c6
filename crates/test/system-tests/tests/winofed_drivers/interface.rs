//! How a driver gets an interface and calls it, and the locks that it holds meanwhile.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ibal_abi::{Plain, raw};
use system_tests::kernel_client::{Table, Word, query};
use testbed::native::{Arguments, Cpu, InterfaceQuery, Stop, System};
use testbed::{DeviceId, Status, UNINITIALIZED};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{CM, Kind, VerbsHead};

const HEADER_SIZE: usize = 32;
const APC_LEVEL: u64 = 1;

/// Calls a member, and gives the result's register.
macro_rules! call {
    ($cpu:expr, $interface:expr, $member:ident($($argument:expr),*)) => {
        $interface.call($cpu, stringify!($member), &[$(system_tests::kernel_client::Word::word($argument)),*])
    };
}

/// Calls a member that returns an `ib_api_status_t`.
macro_rules! ib {
    ($($call:tt)*) => { ibal::Status::result_of(call!($($call)*) as u32) };
}

/// Calls a member that returns an `NTSTATUS`.
macro_rules! nt {
    ($($call:tt)*) => {
        match testbed::Status(call!($($call)*) as i32) {
            testbed::Status::SUCCESS => Ok(()),
            status => Err(status),
        }
    };
}

/// A driver's copy of an interface.
#[derive(Clone)]
pub struct Interface {
    pub words: Arc<[u64; 120]>,
    members: &'static [(&'static str, usize)],
    /// Where the members' offsets count from.
    base: usize,
}

impl Interface {
    /// Asks the stack of `device`, as a filter on top of it does.
    pub fn above(system: &System, device: DeviceId, kind: &Kind) -> Result<Self, Status> {
        Self::ask(system, kind, |cpu, request| cpu.query_device(device, request))
    }

    /// Undoes the reference that ibbus keeps for a CM table, so that an unload can look for leaks.
    pub fn ask(
        system: &System,
        kind: &Kind,
        send: impl FnOnce(Cpu<'_>, &InterfaceQuery) -> Result<Status, Stop>,
    ) -> Result<Self, Status> {
        let interface = Self::only_ask(system, kind, send)?;
        if kind.guid == CM.guid {
            system.run(|cpu| cpu.callback(interface.words[3], &[interface.words[1]])).unwrap();
        }
        Ok(interface)
    }

    pub fn only_ask(
        system: &System,
        kind: &Kind,
        send: impl FnOnce(Cpu<'_>, &InterfaceQuery) -> Result<Status, Stop>,
    ) -> Result<Self, Status> {
        let adjust = |it: &mut InterfaceQuery| {
            (it.guid, it.size, it.version) = (kind.guid, kind.size, kind.version);
        };
        let words = query(system, adjust, send)?.words;
        Ok(Self { words, members: kind.members, base: HEADER_SIZE })
    }

    /// The AL interface or IBAT's, whose layouts other tests compare with the headers.
    pub fn of(table: &Table, members: &'static [(&'static str, usize)]) -> Self {
        Self { words: table.words.clone(), members, base: 0 }
    }

    pub fn size_and_version(&self) -> (u16, u16) {
        (self.words[0] as u16, (self.words[0] >> 16) as u16)
    }

    pub fn head(&self) -> VerbsHead {
        prefix(&self.words.as_bytes()[HEADER_SIZE..])
    }

    pub fn member(&self, name: &str) -> u64 {
        let (_, offset) = self.members.iter().find(|(member, _)| *member == name).expect(name);
        self.words[(self.base + offset) / 8]
    }

    pub fn call(&self, cpu: Cpu<'_>, name: &str, arguments: &[u64]) -> u64 {
        assert_ne!(self.member(name), 0, "{name} is null");
        let result = cpu.callback(self.member(name), arguments);
        result.unwrap_or_else(|_| panic!("the machine has stopped in {name}"))
    }

    pub fn dereference(&self, cpu: Cpu<'_>) {
        cpu.callback(self.words[3], &[self.words[1]]).unwrap();
    }
}

/// A `KSPIN_LOCK`. The testbed stops a callback that comes inside a call made under its lock.
#[derive(Default)]
pub struct SpinLock(AtomicU64);

impl SpinLock {
    pub fn hold<R>(&self, cpu: Cpu<'_>, body: impl FnOnce() -> R) -> R {
        let before = cpu.call("KeAcquireSpinLockRaiseToDpc", &[(&self.0).word()]).unwrap();
        let result = body();
        cpu.call("KeReleaseSpinLock", &[(&self.0).word(), before]).unwrap();
        result
    }
}

/// Since Windows 8 a guarded mutex is a fast mutex, which raises the IRQL.
pub fn under_guarded_mutex<R>(cpu: Cpu<'_>, body: impl FnOnce() -> R) -> R {
    let before = cpu.call("KfRaiseIrql", &[APC_LEVEL]).unwrap();
    let result = body();
    cpu.call("KeLowerIrql", &[before]).unwrap();
    result
}

/// A callback into the driver `owner`, which returns what `body` gives.
pub fn callback<T: Send + Sync + 'static>(
    cpu: Cpu<'_>,
    owner: &Arc<T>,
    body: impl Fn(&Arc<T>, Cpu<'_>, Arguments<'_>) -> u64 + Send + Sync + 'static,
) -> u64 {
    let owner = Arc::downgrade(owner);
    cpu.routine(move |cpu, arguments| {
        Ok(body(&owner.upgrade().expect("a callback into a driver that has gone"), cpu, arguments))
    })
}

/// A variable on the stack that nobody has set.
pub fn unset<T: Plain>() -> T {
    prefix(&vec![UNINITIALIZED; size_of::<T>()])
}

pub fn prefix<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).expect("enough bytes").0
}

/// An `ib_qp_mod_t` on the stack, of which only the state and `member` are set.
pub fn change(req_state: u32, member: &impl Plain) -> raw::QpMod {
    let mut change = raw::QpMod { req_state, ..unset() };
    change.state[..size_of_val(member)].copy_from_slice(member.as_bytes());
    change
}

/// Changes the member of an `ib_qp_mod_t` that its state selects.
pub fn edit<T: Plain>(attributes: &mut raw::QpMod, body: impl FnOnce(&mut T)) {
    let mut member = prefix(&attributes.state);
    body(&mut member);
    attributes.state[..size_of::<T>()].copy_from_slice(member.as_bytes());
}
