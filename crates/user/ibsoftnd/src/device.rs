//! The driver's instance, and an adapter that is open in it.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use iba::Guid;
use iba::verbs::{MAX_INLINE, PdType, PortAttr, Status};
use ibal_abi::request::{CloseCa, DestroyCq};
use ibal_sys::{File, Overlapped, Process};

use crate::abi::status::{DEVICE_REMOVED, INVALID_ADDRESS, INVALID_PARAMETER, NOT_SUPPORTED};
use crate::abi::{AdapterInfo, VERSION_2, adapter_flag};
use crate::call::{Failure, Result, require};
use crate::lock;
use crate::pointer::Place;

/// What a REQ holds behind its IP header.
pub const MAX_CALLER_DATA: usize = 56;
/// What a REJ holds.
pub const MAX_CALLEE_DATA: usize = 148;

pub struct Instance {
    /// `None` for this process.
    process: Option<Process>,
    /// It is opened at its first use, since a client may load the provider before the driver runs.
    file: Mutex<Option<Arc<File>>>,
}

impl Instance {
    pub fn new(process: Option<Process>) -> Arc<Self> {
        Arc::new(Self { process, file: Mutex::default() })
    }

    pub fn file(&self) -> Result<Arc<File>> {
        let mut known = lock(&self.file);
        if let Some(file) = &*known {
            return Ok(file.clone());
        }
        let process = self.process.clone().map_or_else(Process::current, Ok)?;
        Ok(known.insert(Arc::new(File::open(&process)?)).clone())
    }
}

pub struct Device {
    _instance: Arc<Instance>,
    pub file: Arc<File>,
    pub h_ca: u64,
    pub h_pd: u64,
    pub guid: Guid,
    /// The first, since no other has addresses.
    pub port: PortAttr,
    pub info: AdapterInfo,
}

impl Device {
    /// Any GUID but a software adapter's gives `ND_INVALID_PARAMETER`.
    pub fn open(instance: &Arc<Instance>, guid: Guid) -> Result<Self> {
        let file = instance.file()?;
        let h_ca = match file.open_ca(guid, 0) {
            Err(error) if error.status() == Some(Status::InvalidGuid) => Err(INVALID_PARAMETER)?,
            opened => opened?,
        };
        Self::describe(instance, &file, h_ca).inspect_err(|_| _ = file.destroy::<CloseCa>(h_ca))
    }

    fn describe(instance: &Arc<Instance>, file: &Arc<File>, h_ca: u64) -> Result<Self> {
        /// What one memory descriptor list can describe.
        const MAX_REGION: usize = 0xFFFF_F000;
        let attributes = file.query_ca(h_ca)?;
        let (ca, port) = (attributes.ca, attributes.ports.first().ok_or(INVALID_PARAMETER)?.attr);
        // Only a software adapter has rings.
        match file.create_notifying_cq(h_ca, 1) {
            Err(error) if error.status() == Some(Status::Unsupported) => Err(INVALID_PARAMETER)?,
            probe => probe.and_then(|cq| file.destroy::<DestroyCq>(cq.handle))?,
        }
        let info = AdapterInfo {
            info_version: VERSION_2,
            vendor_id: ca.vend_id as u16,
            device_id: ca.dev_id,
            adapter_id: ca.guid.get(),
            max_registration_size: MAX_REGION,
            max_window_size: MAX_REGION,
            max_initiator_sge: ca.max_sges,
            max_receive_sge: ca.max_sges,
            max_read_sge: ca.max_sges,
            max_transfer_length: port.max_msg_size.try_into().unwrap_or(u32::MAX),
            max_inline_data_size: MAX_INLINE as u32,
            max_inbound_read_limit: ca.max_qp_resp_res.into(),
            max_outbound_read_limit: ca.max_qp_init_depth.into(),
            max_receive_queue_depth: ca.max_wrs,
            max_initiator_queue_depth: ca.max_wrs,
            max_shared_receive_queue_depth: ca.max_srq_wrs,
            max_completion_queue_depth: ca.max_cqes,
            // These two are hints. Inline bytes are copied twice, and a large transfer should not be copied at all.
            inline_request_threshold: 64,
            large_request_threshold: 64 << 10,
            max_caller_data: MAX_CALLER_DATA as u32,
            max_callee_data: MAX_CALLEE_DATA as u32,
            adapter_flags: adapter_flag::CQ_RESIZE | adapter_flag::LOOPBACK_CONNECTIONS,
        };
        let (_instance, file, h_pd) =
            (instance.clone(), file.clone(), file.alloc_pd(h_ca, PdType::Normal)?);
        Ok(Self { _instance, file, h_ca, h_pd, guid: ca.guid, port, info })
    }

    pub fn is_removed(&self) -> bool {
        self.file
            .query_ca(self.h_ca)
            .is_err_and(|error| error.status() == Some(Status::InvalidCaHandle))
    }

    /// For a method that would otherwise succeed after the adapter's removal.
    pub fn check_present(&self) -> Result {
        require(!self.is_removed(), DEVICE_REMOVED)
    }

    /// Those that clients are told of.
    pub fn addresses(&self) -> Result<Vec<IpAddr>> {
        let mut addresses = self.file.ip_addresses(Some(self.port.guid))?;
        // These mean nothing without their interface, which the driver does not keep apart.
        addresses.retain(|it| !matches!(it, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        // MS-MPI gives every address to its peers, and on another machine a loopback one would lead back to that.
        if addresses.iter().any(|it| it.is_ipv4() && !it.is_loopback()) {
            addresses.retain(|it| !it.is_loopback());
        }
        Ok(addresses)
    }

    /// Fails unless an object of this adapter can be bound to `address`.
    pub fn check_own(&self, address: IpAddr) -> Result {
        let is_own = address.is_unspecified()
            || self.file.ip_to_port(address)?.is_some_and(|it| it.adapter == self.guid);
        require(is_own, INVALID_ADDRESS)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        _ = self.file.destroy::<CloseCa>(self.h_ca);
    }
}

/// An object whose failures may be due to its adapter's removal.
pub trait OnDevice {
    fn device(&self) -> Option<&Device>;

    /// For a clean-up, which must succeed after a removal. That has left it nothing to do.
    fn excuse(&self, failure: Failure) -> Result {
        if self.device().is_some_and(Device::is_removed) { Ok(()) } else { Err(failure) }
    }
}

/// An object with requests that wait.
pub trait Waitable: OnDevice {
    fn cancel(&self) -> Result;

    fn cancel_requests(&self) -> Result {
        self.cancel().or_else(|failure| self.excuse(failure))
    }

    fn overlapped_result(&self, overlapped: Place<Overlapped>, waits: u32) -> Result {
        overlapped.result(waits != 0)
    }

    /// A request ends on whichever processor has moved the data.
    fn affinity(&self, group: Place<u16>, affinity: Place<usize>) -> Result {
        group.check().and(affinity.check()).and(Err(NOT_SUPPORTED.into()))
    }
}

/// Implements [`OnDevice`] for an object whose field has the device.
macro_rules! on_device {
    ($object:ident$(.$field:ident)+) => {
        impl crate::device::OnDevice for $object {
            #[inline]
            fn device(&self) -> Option<&crate::device::Device> {
                Some(&self$(.$field)+)
            }
        }
    };
}
pub(crate) use on_device;
