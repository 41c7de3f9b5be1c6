//! `WskControlSocket`.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::SeqCst;

use zerocopy::FromBytes;

use super::address::{IP_PKTINFO, IPPROTO_IP};
use super::bind;
use super::completion::{Timing, resources};
use super::socket::{Call, Socket};
use crate::Status;
use crate::flow::{Flow, Ptr, bug_check, require};
use crate::nt::irp::InFlight;
use crate::nt::{Kernel, Thread};

const SET_OPTION: u32 = 0;
const SOL_SOCKET: u32 = 0xFFFF;
const SO_EXCLUSIVEADDRUSE: u32 = !4;
const SO_WSK_EVENT_CALLBACK: u32 = 0x4002;

const EVENT_RECEIVE_FROM: u32 = 0x100;
const EVENT_DISABLE: u32 = 0x8000_0000;
/// `NPI_WSK_INTERFACE_ID`, as it lies in memory.
const WSK_INTERFACE_ID: [u8; 16] =
    *b"\x03\xE8\x27\x22\x8B\x8D\xD4\x11\xAB\xAD\x00\x90\x27\x71\x9E\x09";

pub(super) struct Options {
    pub header_included: bool,
    pub packet_info: bool,
    pub dont_fragment: bool,
    pub exclusive: bool,
    pub multicast_interface: Option<u32>,
    pub multicast_ttl: u8,
    /// Unlike POSIX, Windows looks at the receiving socket's.
    pub multicast_loop: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            header_included: false,
            packet_info: false,
            dont_fragment: false,
            exclusive: false,
            multicast_interface: None,
            multicast_ttl: 1,
            multicast_loop: true,
        }
    }
}

/// The options that the transport keeps, as opposed to WSK.
#[derive(Clone, Copy, PartialEq)]
enum Name {
    HeaderIncluded,
    MulticastInterface,
    MulticastTtl,
    MulticastLoop,
    AddMembership,
    DropMembership,
    DontFragment,
    PacketInfo,
    Exclusive,
}

impl Name {
    fn of(level: u32, code: u32) -> Flow<Self> {
        Ok(match (level, code) {
            (IPPROTO_IP, 2) => Self::HeaderIncluded,
            (IPPROTO_IP, 9) => Self::MulticastInterface,
            (IPPROTO_IP, 10) => Self::MulticastTtl,
            (IPPROTO_IP, 11) => Self::MulticastLoop,
            (IPPROTO_IP, 12) => Self::AddMembership,
            (IPPROTO_IP, 13) => Self::DropMembership,
            (IPPROTO_IP, 14) => Self::DontFragment,
            (IPPROTO_IP, IP_PKTINFO) => Self::PacketInfo,
            (SOL_SOCKET, SO_EXCLUSIVEADDRUSE) => Self::Exclusive,
            _ => bug_check!(Unmodelled, "the testbed has no option {code:#x} at level {level:#x}"),
        })
    }
}

/// An input buffer, which must have exactly the documented size.
pub(super) fn value<T: FromBytes>(input: Ptr, size: usize) -> Flow<T> {
    require(size == size_of::<T>() && !input.is_null(), Status::INVALID_PARAMETER)?;
    input.field(0).read()
}

/// Whether a `WSK_EVENT_CALLBACK_CONTROL` enables the receive callback, or disables it.
pub(super) fn enables_callback(input: Ptr, size: usize) -> Flow<bool> {
    let [interface, mask]: [u64; 2] = value(input, size)?;
    let is_wsk = Ptr::<[u8; 16]>::at(interface).read()? == WSK_INTERFACE_ID;
    let mask = mask as u32;
    require(is_wsk && mask & !EVENT_DISABLE == EVENT_RECEIVE_FROM, Status::INVALID_PARAMETER)?;
    Ok(mask & EVENT_DISABLE == 0)
}

#[expect(clippy::too_many_arguments, reason = "they are the routine's own")]
pub(super) fn control(
    thread: &Thread<'_>,
    object: u64,
    request: u32,
    code: u32,
    level: u32,
    size: usize,
    input: Ptr,
    output_size: u64,
    output: u64,
    returned: u64,
    irp: Ptr,
) -> Flow<Status> {
    let call = Call::begin(thread, object)?;
    if request != SET_OPTION {
        bug_check!(Unmodelled, "the testbed only sets socket options")
    }
    if [output_size, output, returned] != [0; 3] {
        bug_check!(Socket, "setting an option takes no output buffer")
    }
    if (level, code) == (SOL_SOCKET, SO_WSK_EVENT_CALLBACK) {
        return control_callback(thread, &call, enables_callback(input, size), irp);
    }
    let name = Name::of(level, code)?;
    if irp.is_null() {
        bug_check!(Socket, "an option of the transport needs an IRP")
    }
    if name == Name::Exclusive && call.state.read().local.is_some() {
        bug_check!(Socket, "SO_EXCLUSIVEADDRUSE must be set before the bind")
    }
    let (irp, timing) = (InFlight::accept(irp)?, Timing::choose(thread.kernel, false));
    if timing == Timing::Late && !input.is_null() && size <= size_of::<u64>() {
        let bytes = input.0..input.0.saturating_add(size as u64);
        thread.kernel.loans.begin(irp.address(), "an option's value", bytes)?;
    }
    let resources = resources(thread);
    call.perform(thread, irp, timing, move |thread, socket| {
        resources.and_then(|()| set(thread.kernel, socket, name, input, size))
    })
}

/// The interface that an address names. One in 0.0.0.0/8 is an index, and zero names none.
fn interface(kernel: &Kernel, address: [u8; 4]) -> Flow<Option<u32>> {
    let (tables, index) = (kernel.net.tables.read(), u32::from_be_bytes(address));
    let found = match address {
        [0, 0, 0, 0] => return Ok(None),
        [0, ..] => tables.link(index).map(|_| index),
        _ => tables.interface_of(address),
    };
    Ok(Some(found.ok_or(Status::INVALID_ADDRESS_COMPONENT)?))
}

fn set(kernel: &Kernel, socket: &Socket, name: Name, input: Ptr, size: usize) -> Flow {
    let state = &mut *socket.state.write();
    state.check_open()?;
    let flag = || value::<u32>(input, size).map(|word| word != 0);
    let options = &mut state.options;
    match name {
        Name::HeaderIncluded => {
            require(socket.is_raw, Status::INVALID_PARAMETER)?;
            options.header_included = flag()?;
        }
        Name::PacketInfo => options.packet_info = flag()?,
        Name::DontFragment => options.dont_fragment = flag()?,
        Name::Exclusive => options.exclusive = flag()?,
        Name::MulticastLoop => options.multicast_loop = flag()?,
        Name::MulticastTtl => {
            let ttl = u8::try_from(value::<u32>(input, size)?);
            options.multicast_ttl = ttl.map_err(|_| Status::INVALID_PARAMETER)?;
        }
        Name::MulticastInterface => {
            options.multicast_interface = interface(kernel, value(input, size)?)?;
        }
        Name::AddMembership | Name::DropMembership => {
            let [group, on]: [[u8; 4]; 2] = value(input, size)?;
            let on = interface(kernel, on)?;
            let on = on.unwrap_or_else(|| kernel.net.tables.read().default_interface());
            let (membership, joins) = ((Ipv4Addr::from(group), on), name == Name::AddMembership);
            return bind::set_membership(kernel, socket, state, membership, joins);
        }
    }
    if let Some(host) = state.host.as_ref().filter(|_| !socket.is_raw) {
        host.set_header(options.dont_fragment, options.multicast_ttl)?;
    }
    Ok(())
}

fn control_callback(
    thread: &Thread<'_>,
    call: &Call,
    enable: Flow<bool>,
    irp: Ptr,
) -> Flow<Status> {
    let mut state = call.state.write();
    if call.callback.is_static {
        bug_check!(Socket, "a static callback can be neither enabled nor disabled")
    }
    if state.local.is_none() {
        bug_check!(Socket, "SO_WSK_EVENT_CALLBACK must be set after the bind")
    }
    let is_enabling = matches!(enable, Ok(true));
    if is_enabling && (!irp.is_null() || call.callback.routine == 0) {
        bug_check!(Socket, "enabling a callback takes no IRP, and needs a WskReceiveFromEvent")
    }
    let result = state
        .check_open()
        .and(enable)
        .and_then(|enable| resources(thread).map(|()| state.callback_enabled = enable));
    drop(state);
    let must_wait = result.is_ok() && !is_enabling && call.callbacks.load(SeqCst) != 0;
    if irp.is_null() {
        return result.map(|()| if must_wait { Status::EVENT_PENDING } else { Status::SUCCESS });
    }
    let timing = if must_wait { Timing::Late } else { Timing::Inline };
    call.perform(thread, InFlight::accept(irp)?, timing, move |thread, socket| {
        if must_wait { socket.await_callbacks(thread.kernel) } else { result }
    })
}
