//! The messages and addresses of ibsim 0.10, as its preload library uses them on x86-64.

use std::io;

use ibal::mad::Mad;
use nix::sys::socket::UnixAddr;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const MAGIC: u32 = 0xdead_beef;
/// The status of a request that comes back unanswered: `ETIMEDOUT`.
pub const NOT_DELIVERED: u32 = 110;

/// The values of [`Control::kind`].
pub mod kind {
    pub const REFUSED: u32 = 0;
    pub const CONNECT: u32 = 1;
    pub const DISCONNECT: u32 = 2;
    pub const VENDOR: u32 = 4;
    pub const NODE_INFO: u32 = 7;
    pub const PORT_INFO: u32 = 8;
    pub const SET_MANAGER: u32 = 9;
    pub const PKEYS: u32 = 10;
}

/// A request on the control socket, or its reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Control {
    pub magic: u32,
    pub slot: u32,
    pub kind: u32,
    pub length: u32,
    pub payload: [u8; 64],
}

/// The payload of [`kind::CONNECT`].
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Connect {
    /// The program's process ID, and in the reply its slot.
    pub id: u32,
    pub qp: u32,
    pub is_manager: u32,
    /// `$SIM_HOST`, padded with zeros.
    pub host: [u8; 32],
}

/// The payload of the reply to [`kind::VENDOR`].
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct Vendor {
    pub vendor: u32,
    pub part: u32,
    pub revision: u32,
    pub padding: u32,
    pub firmware: u64,
}

/// A datagram on a program's data socket.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    pub dlid: U16,
    unused: U16,
    pub slid: U16,
    also_unused: U16,
    pub destination_qp: U32,
    pub source_qp: U32,
    pub status: U32,
    padding: U32,
    pub length: U64,
    pub mad: Mad,
}

/// The abstract address of one of a simulator's sockets. Its closing zero is part of it.
pub fn address(simulator: &str, socket: std::fmt::Arguments<'_>) -> io::Result<UnixAddr> {
    Ok(UnixAddr::new_abstract(format!("{simulator}:{socket}\0").as_bytes())?)
}
