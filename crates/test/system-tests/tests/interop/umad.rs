//! The far end of `umad.c`. It does what Linux's MAD layer would, by the driver's: timeouts, retries and RMPP.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ibal::{CompletionStatus, Error, Interface, MadAddress, MadMode, MadService, OutgoingMad};
use system_tests::{GLANCE, Node};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const ETIMEDOUT: u32 = 110;

/// The start of Linux's `struct ib_user_mad`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    agent: u32,
    status: u32,
    timeout_ms: u32,
    retries: u32,
    length: u32,
    qp: U32,
    qkey: U32,
    lid: U16,
    route: [u8; 26],
}

/// Compiles the library as `path`.
pub fn compile(path: PathBuf) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/interop/umad.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"]);
    assert!(compiler.args([&path, &source]).status().unwrap().success());
    path
}

pub struct Device {
    socket: UnixDatagram,
    service: MadService,
}

impl Device {
    /// The device of `node`'s port, and the socket that its program takes as standard input.
    pub fn open(node: &Node) -> (Self, UnixDatagram) {
        let (socket, theirs) = UnixDatagram::pair().unwrap();
        socket.set_read_timeout(Some(GLANCE)).unwrap();
        let port = node.port.attr.number;
        let service = node.adapter.mad_service(port, Interface::General, MadMode::Default, None);
        (Self { socket, service: service.unwrap() }, theirs)
    }

    /// Carries requests and their responses until the program pauses. Says whether there were any.
    pub fn serve(&self) -> bool {
        let (mut buffer, mut served) = ([0; 1024], false);
        loop {
            match self.socket.recv(&mut buffer) {
                Ok(size) => self.exchange(&buffer[..size]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return served,
                Err(error) => panic!("{error}"),
            }
            served = true;
        }
    }

    fn exchange(&self, message: &[u8]) {
        let (mut header, request) = Header::read_from_prefix(message).unwrap();
        let to = MadAddress { qp: header.qp.get(), ..MadAddress::general(header.lid.get()) };
        let timeout = Duration::from_millis(header.timeout_ms.into());
        let response =
            self.service.call(OutgoingMad::new(request, to).awaiting(timeout, header.retries));
        let bytes = match &response {
            Ok(response) => response.bytes(),
            Err(Error::Mad(CompletionStatus::TimeoutRetryErr)) => request,
            Err(error) => panic!("{error}"),
        };
        header.status = if response.is_ok() { 0 } else { ETIMEDOUT };
        self.socket.send(&[header.as_bytes(), bytes].concat()).unwrap();
    }
}
