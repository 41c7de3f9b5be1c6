//! The lookup of IP addresses: through the library, WinOFED's ioctls, the slots and `GUID_IBAT_INTERFACE`.

#[macro_use]
extern crate system_tests;

mod interface;
mod ioctls;
mod library;
mod neighbours;
mod races;
mod slots;

use std::net::IpAddr;

use iba::mad::sa::PathRecord;
use ibal::{Gid, PortNumber};
use ibal_abi::Request;
use ibal_abi::request::{IBAT_DEVICE_PATH, IBAT_VERSION, IbatQueryPath, IbatQueryPathIn};
use system_tests::ipoib::*;
use system_tests::{Bed, PATIENCE};
use testbed::{Handle, Mode, Pending, Process};
use zerocopy::{FromBytes, IntoBytes};

/// A machine with the address [`LOCAL`] and the neighbour [`REMOTE`].
fn boot() -> Bed {
    let bed = Bed::with(with_network);
    add_neighbour(&bed, REMOTE, REMOTE_MAC);
    bed
}

/// What the subnet administrator says of the path from the first port.
fn administrators_path(bed: &Bed, to: Gid) -> PathRecord {
    let adapter = bed.instance().first_adapter().unwrap();
    adapter.subnet_administrator(PortNumber::FIRST).unwrap().path_to(to).unwrap().unwrap()
}

/// A process with one unbound file.
struct Program {
    process: Process,
    file: Handle,
}

impl Program {
    fn open(process: Process, mode: Mode) -> Self {
        Self { file: process.open(IBAT_DEVICE_PATH, mode).unwrap(), process }
    }

    fn send<R: Request>(&self, input: &[u8], room: usize) -> Result<Vec<u8>, i32> {
        finish(&self.process.start_ioctl(self.file, R::CODE, input, room))
    }

    fn start(&self, local: impl Into<IpAddr>, remote: impl Into<IpAddr>) -> Pending {
        let (local, remote) = (local.into().into(), remote.into().into());
        let input = IbatQueryPathIn { version: IBAT_VERSION, local, remote };
        self.process.start_ioctl(self.file, IbatQueryPath::CODE, input.as_bytes(), 64)
    }
}

#[track_caller]
fn finish(request: &Pending) -> Result<Vec<u8>, i32> {
    let done = request.wait_timeout(PATIENCE).expect("the request does not end");
    assert_eq!(system_tests::leak_in(&[], &done.output), None);
    if done.status.is_success() { Ok(done.output) } else { Err(done.status.0) }
}

#[track_caller]
fn path_of(request: &Pending) -> Result<PathRecord, i32> {
    finish(request).map(|bytes| PathRecord::read_from_bytes(&bytes).unwrap())
}
