//! Datagram sockets that know which user is at the other end. An abstract address has no permissions, so anyone
//! can send to it, and can take one that is free.

use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use nix::errno::Errno;
use nix::libc::{AF_UNIX, NLM_F_REQUEST, NLMSG_ERROR};
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType,
    SockaddrLike, UnixAddr, UnixCredentials, sockopt,
};
use nix::unistd::Uid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::POLL;

/// Whether the bridge serves this user: its owner, or root, who can become anyone.
pub fn is_served(user: Uid) -> bool {
    user == Uid::current() || user.is_root()
}

/// A datagram that has arrived.
pub struct Datagram {
    pub size: usize,
    pub user: Uid,
    /// The sender's address, if it has one.
    pub sender: Option<UnixAddr>,
}

fn open(family: AddressFamily, protocol: Option<SockProtocol>) -> nix::Result<OwnedFd> {
    socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)
}

/// A socket whose every datagram comes with its sender's credentials.
pub fn bind(address: &UnixAddr) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::from(open(AddressFamily::Unix, None)?);
    socket::setsockopt(&socket, sockopt::PassCred, &true)?;
    socket::bind(socket.as_raw_fd(), address)?;
    socket.set_read_timeout(Some(POLL))?;
    Ok(socket)
}

/// The next datagram, or `None` if there is none for a while.
pub fn receive(socket: &UnixDatagram, bytes: &mut [u8]) -> io::Result<Option<Datagram>> {
    let (mut parts, mut control) = ([IoSliceMut::new(bytes)], nix::cmsg_space!(UnixCredentials));
    let flags = MsgFlags::empty();
    let message = match socket::recvmsg(socket.as_raw_fd(), &mut parts, Some(&mut control), flags) {
        Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
        message => message?,
    };
    // A datagram that passes files has no room for them. It is none of ibsim's, and is dropped.
    Ok(message.cmsgs().into_iter().flatten().find_map(|control| match control {
        ControlMessageOwned::ScmCredentials(credentials) => Some(Datagram {
            size: message.bytes,
            user: credentials.uid().into(),
            sender: message.address.filter(|address: &UnixAddr| address.len() > 0),
        }),
        _ => None,
    }))
}

/// The user whose socket this one is connected to, or `None` once that has been closed.
///
/// `SO_PEERCRED` does not answer for a datagram socket, so this asks as `ss` does: see sock_diag(7).
pub fn peer_user(socket: &UnixDatagram) -> io::Result<Option<Uid>> {
    let own = nix::sys::stat::fstat(socket)?.st_ino as u32;
    let Some(peer) = describe(own, PEER)?.filter(|&peer| peer != 0) else { return Ok(None) };
    Ok(describe(peer, UID)?.map(Uid::from))
}

/// A `UDIAG_SHOW_` flag, and the `UNIX_DIAG_` attribute that it adds to the answer.
type Attribute = (u32, u16);
const PEER: Attribute = (0x04, 2);
const UID: Attribute = (0x40, 7);
const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// `nlmsghdr`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// The header, and `unix_diag_req`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct DiagRequest {
    header: Header,
    family: u8,
    padding: [u8; 3],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

/// An attribute of the Unix socket with this inode, or `None` if there is no such socket or attribute.
fn describe(inode: u32, (show, attribute): Attribute) -> io::Result<Option<u32>> {
    const UNIX_DIAG_MSG_SIZE: usize = 16;
    let header = Header {
        length: size_of::<DiagRequest>() as u32,
        kind: SOCK_DIAG_BY_FAMILY,
        flags: NLM_F_REQUEST as u16,
        ..Default::default()
    };
    let (family, cookie) = (AF_UNIX as u8, [u32::MAX; 2]);
    let request = DiagRequest { header, family, inode, show, cookie, ..Default::default() };
    let netlink = open(AddressFamily::Netlink, Some(SockProtocol::NetlinkSockDiag))?;
    socket::send(netlink.as_raw_fd(), request.as_bytes(), MsgFlags::empty())?;
    let mut answer = [0; 256];
    let size = socket::recv(netlink.as_raw_fd(), &mut answer, MsgFlags::empty())?;

    let (header, body) =
        Header::read_from_prefix(&answer[..size]).or(Err(ErrorKind::InvalidData))?;
    if i32::from(header.kind) == NLMSG_ERROR {
        let (code, _) = i32::read_from_prefix(body).or(Err(ErrorKind::InvalidData))?;
        let error = Errno::from_raw(-code);
        return if error == Errno::ENOENT { Ok(None) } else { Err(error.into()) };
    }
    // With one flag set, every attribute takes eight bytes: its length, its type and its padded value.
    let (attributes, _) = body.get(UNIX_DIAG_MSG_SIZE..).unwrap_or_default().as_chunks::<8>();
    let found = attributes.iter().find(|bytes| bytes[2..4] == attribute.to_ne_bytes());
    Ok(found.and_then(|bytes| u32::read_from_bytes(&bytes[4..]).ok()))
}
