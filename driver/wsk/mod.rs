//! The sockets of the RoCE port, from Winsock Kernel.
//!
//! A UDP socket receives. A raw socket sends, since the ICRC covers the IP identification, which only that lets a
//! sender choose. Windows keeps routing, ARP and the firewall.

mod abi;
mod changes;
mod receive;
mod request;
mod sends;
mod socket;

use core::cell::UnsafeCell;
use core::net::Ipv4Addr;
use core::ptr::{null, null_mut};

use complib_kmode::Passive;
use complib_kmode::mem::{AllocError, Arc};
use complib_kmode::sync::{Mutex, Rundown};
use iba::packet::roce::UDP_PORT;
use iba::roce::Condition;
use soft_roce::{Interface, Listener, Network, OpenError, SendError};
use verbs::Status;
use wdk_sys::{STATUS_ACCESS_DENIED, STATUS_ADDRESS_ALREADY_EXISTS, STATUS_SHARING_VIOLATION};
use windows_sys::Win32::NetworkManagement::IpHelper::MIB_UNICASTIPADDRESS_ROW;
use windows_sys::Win32::Networking::WinSock::*;

use self::abi::{ClientDispatch, ClientNpi, ProviderNpi, Registration};
use self::changes::Changes;
use self::request::Request;
use self::sends::{Outlet, Sends};
use self::socket::{Socket, socket_address};
use crate::status::{Failure, Result, check};
use crate::{TAG, ip_helper};

/// The port's thread tries again, and a stop waits for this long at most.
const PROVIDER_WAIT_MS: u32 = 250;
const MULTICAST_TIME_TO_LIVE: u32 = 64;

static CLIENT: ClientNpi = ClientNpi {
    context: 0,
    dispatch: &ClientDispatch { version: abi::VERSION, reserved: 0, client_event: 0 },
};

/// It is always in an `Arc`, so callbacks can have its address.
pub struct Winsock {
    listener: Rundown<Listener>,
    sends: Sends,
    /// Winsock's own, from the start to the stop.
    registration: UnsafeCell<Registration>,
    control: Mutex<Control>,
}

// SAFETY: only Winsock touches the registration.
unsafe impl Sync for Winsock {}

struct Control {
    /// Made in advance, so that a socket can always be closed.
    request: Request,
    changes: Changes,
    is_registered: bool,
    has_provider: bool,
    has_had_provider: bool,
    udp: Option<(Socket, Ipv4Addr)>,
    raw: Option<Socket>,
}

fn because(condition: Condition) -> impl Fn(Failure) -> OpenError {
    move |failure| OpenError {
        condition: if failure.is_shortage() { Condition::NoMemory } else { condition },
        status: failure.code(),
    }
}

/// An `IN_ADDR`.
fn in_addr(address: Ipv4Addr) -> u32 {
    address.to_bits().to_be()
}

impl Winsock {
    #[inline(never)]
    pub fn try_new() -> Result<Arc<Self>, AllocError> {
        let control = Control {
            request: Request::try_new()?,
            changes: Changes::default(),
            is_registered: false,
            has_provider: false,
            has_had_provider: false,
            udp: None,
            raw: None,
        };
        let this = Self {
            listener: Rundown::empty(),
            sends: Sends::try_new()?,
            registration: UnsafeCell::default(),
            control: Mutex::new(control),
        };
        Arc::try_new(TAG, this)
    }

    #[inline]
    fn tell(&self, news: impl FnOnce(&Listener)) {
        self.listener.acquire().inspect(|listener| news(listener));
    }

    fn capture(&self, _: Passive, control: &mut Control) -> Result<ProviderNpi> {
        let mut provider = ProviderNpi { client: null_mut(), dispatch: null() };
        // SAFETY: the client is registered, and this is passive level.
        check(unsafe {
            abi::WskCaptureProviderNPI(self.registration.get(), PROVIDER_WAIT_MS, &raw mut provider)
        })?;
        control.has_provider = true;
        if !core::mem::replace(&mut control.has_had_provider, true) {
            let bypass = abi::TDI_BEHAVIOR_BYPASS_TDI;
            // SAFETY: the provider is captured, and the client has never had a socket. An old TDI filter would slow every
            // packet, but if this fails the sockets still work.
            _ = unsafe {
                ((*provider.dispatch).control_client)(
                    provider.client,
                    abi::TDI_BEHAVIOR,
                    size_of_val(&bypass),
                    (&raw const bypass).cast(),
                    0,
                    null_mut(),
                    null_mut(),
                    null_mut(),
                )
            };
        }
        Ok(provider)
    }

    fn open_udp(
        &self,
        passive: Passive,
        Control { request, udp, .. }: &mut Control,
        provider: &ProviderNpi,
        address: Ipv4Addr,
    ) -> Result<Socket, OpenError> {
        let failed = because(Condition::SocketFailed);
        let events = Some((&receive::EVENTS, (&raw const *self).cast()));
        // SAFETY: `close` ends the socket before the provider is released, and `stop` comes after that.
        unsafe {
            let socket = Socket::new(passive, request, provider, (SOCK_DGRAM, IPPROTO_UDP), events);
            let (socket, _) = *udp.insert((socket.map_err(&failed)?, address));
            // Otherwise any program could bind the same address, and take the port's packets.
            socket
                .set(passive, request, (SOL_SOCKET, SO_EXCLUSIVEADDRUSE), 1_u32)
                .map_err(&failed)?;
            socket.bind(passive, request, socket_address(address, UDP_PORT)).map_err(
                |failure| {
                    let in_use = [
                        STATUS_ADDRESS_ALREADY_EXISTS,
                        STATUS_SHARING_VIOLATION,
                        STATUS_ACCESS_DENIED,
                    ];
                    if in_use.contains(&failure.0) {
                        because(Condition::AddressInUse)(failure)
                    } else {
                        failed(failure)
                    }
                },
            )?;
            for (option, value) in [
                (IP_PKTINFO, 1),
                (IP_DONTFRAGMENT, 1),
                (IP_MULTICAST_IF, in_addr(address)),
                (IP_MULTICAST_TTL, MULTICAST_TIME_TO_LIVE),
                // The port's own members of a group get its packets in memory.
                (IP_MULTICAST_LOOP, 0),
            ] {
                socket.set(passive, request, (IPPROTO_IP, option), value).map_err(&failed)?;
            }
            socket.start_receiving(passive).map_err(failed).map(|()| socket)
        }
    }

    fn open_raw(
        passive: Passive,
        Control { request, raw, .. }: &mut Control,
        provider: &ProviderNpi,
        address: Ipv4Addr,
    ) -> Result<Socket> {
        // SAFETY: `close` ends the socket before the provider is released.
        unsafe {
            let socket = Socket::new(passive, request, provider, (SOCK_RAW, IPPROTO_RAW), None)?;
            *raw = Some(socket);
            socket.bind(passive, request, socket_address(address, 0))?;
            socket.set(passive, request, (IPPROTO_IP, IP_HDRINCL), 1_u32)?;
            socket.set(passive, request, (IPPROTO_IP, IP_MULTICAST_IF), in_addr(address))?;
            Ok(socket)
        }
    }

    fn try_open(
        &self,
        passive: Passive,
        address: Ipv4Addr,
        udp_send: bool,
    ) -> Result<(), OpenError> {
        let control = &mut *self.control.lock(passive);
        let provider = self.capture(passive, control).map_err(because(Condition::NoWinsock))?;
        let raw = (!udp_send).then(|| Self::open_raw(passive, control, &provider, address));
        let raw = raw.transpose().map_err(because(Condition::NoRawSocket))?;
        let udp = self.open_udp(passive, control, &provider, address)?;
        self.sends.open(Outlet { socket: raw.unwrap_or(udp), is_raw: raw.is_some() });
        Ok(())
    }
}

impl Network for Winsock {
    fn start(&self, passive: Passive, listener: Listener) -> verbs::Result<()> {
        self.listener.fill(listener).or(Err(Status::InvalidState))?;
        let control = &mut *self.control.lock(passive);
        // SAFETY: this is passive level, and `stop` follows.
        let mut register = || unsafe {
            check(abi::WskRegister(&raw const CLIENT, self.registration.get()))?;
            control.is_registered = true;
            control.changes.watch(passive, self)
        };
        register().or(Err(Status::InsufficientResources))
    }

    fn stop(&self, passive: Passive) {
        let control = &mut *self.control.lock(passive);
        control.changes.cancel(passive);
        if core::mem::take(&mut control.is_registered) {
            // SAFETY: this is passive level. It waits for nothing, since no socket is open and no provider captured.
            unsafe { abi::WskDeregister(self.registration.get()) };
        }
        self.listener.take(passive);
    }

    fn interface(&self, passive: Passive, address: Ipv4Addr) -> Result<Interface, OpenError> {
        let has_address = |row: &&MIB_UNICASTIPADDRESS_ROW| {
            // SAFETY: the table has only IPv4 addresses.
            let is_ours = unsafe { row.Address.Ipv4.sin_addr.S_un.S_addr } == in_addr(address);
            is_ours && [IpDadStatePreferred, IpDadStateDeprecated].contains(&row.DadState)
        };
        let found = ip_helper::with_addresses(passive, AF_INET, |rows| {
            rows.iter().find(has_address).map(|row| (row.InterfaceLuid, row.OnLinkPrefixLength))
        });
        let (luid, length) =
            found.map_err(because(Condition::NoAddress))?.ok_or(Condition::NoAddress)?;
        let row = ip_helper::interface(passive, luid).map_err(because(Condition::NoAddress))?;
        // SAFETY: a LUID is 64 bits, whichever way it is read.
        let id = unsafe { luid.Value };
        // 255 stands for a length that is not valid.
        Ok(Interface {
            id,
            prefix_length: length.min(32),
            mtu: row.NlMtu,
            is_connected: row.Connected,
        })
    }

    fn open(&self, passive: Passive, address: Ipv4Addr, udp_send: bool) -> Result<(), OpenError> {
        self.try_open(passive, address, udp_send).inspect_err(|_| self.close(passive))
    }

    fn close(&self, passive: Passive) {
        let Control { request, udp, raw, has_provider, .. } = &mut *self.control.lock(passive);
        self.sends.close(passive, || {
            for socket in udp.take().map(|(socket, _)| socket).into_iter().chain(raw.take()) {
                // SAFETY: no send is calling it, and every other call holds the mutex.
                unsafe { socket.close(passive, request) };
            }
        });
        if core::mem::take(has_provider) {
            // SAFETY: it was captured once, and its sockets are closed.
            unsafe { abi::WskReleaseProviderNPI(self.registration.get()) };
        }
    }

    fn set_member(&self, passive: Passive, group: Ipv4Addr, is_member: bool) -> Result<(), u32> {
        let Control { request, udp, .. } = &mut *self.control.lock(passive);
        let Some((socket, address)) = *udp else { return Ok(()) };
        let option = if is_member { IP_ADD_MEMBERSHIP } else { IP_DROP_MEMBERSHIP };
        let ip_mreq = [in_addr(group), in_addr(address)];
        // SAFETY: the mutex keeps the socket open.
        unsafe { socket.set(passive, request, (IPPROTO_IP, option), ip_mreq) }
            .map_err(Failure::code)
    }

    fn send(
        &self,
        to: Ipv4Addr,
        length: usize,
        build: &dyn Fn(&mut [u8]) -> Option<()>,
    ) -> Result<(), SendError> {
        self.send_packet(to, length, build)
    }
}
