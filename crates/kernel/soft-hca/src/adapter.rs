//! One adapter: its identity, its ports, and its count of each kind of object.

use core::any::Any;
use core::ops::Deref;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use complib_kmode::Passive;
use complib_kmode::mem::{Arc, Box, Vec, Weak, unsize};
use iba::mad::Mad;
use verbs::{
    Adapter, Atomicity, Attributes, Ca, CaAttr, CaFeatures, Capture, Cq, DatagramSource, EventSink,
    FabricControl, Faults, Guid, OrNoMemory, Pd, PdType, PortModify, PortNumber, Resource, Result,
    Status, Vendor,
};

use crate::TAG;
use crate::fabric::{Subnet, VENDOR_ID};
use crate::limits::*;
use crate::management::{DEVICE_ID, REVISION, manage};
use crate::network::{self, LinkId};
use crate::pd::Domain;
use crate::queue::CqHandle;

/// The kinds of object that an adapter counts. Each indexes [`LIMITS`].
pub mod kind {
    pub const PD: usize = 0;
    pub const AV: usize = 1;
    pub const CQ: usize = 2;
    pub const QP: usize = 3;
    pub const SRQ: usize = 4;
    pub const REGION: usize = 5;
    pub const WINDOW: usize = 6;
    pub const ATTACHMENT: usize = 7;
}

const LIMITS: [u32; 8] =
    [MAX_PDS, MAX_AVS, MAX_CQS, MAX_QPS, MAX_SRQS, MAX_REGIONS, MAX_WINDOWS, MAX_ATTACHMENTS];

/// An acknowledgement is sent at once, but no timeout is shorter than this: 4.096 µs times 2^8.
pub const ACK_DELAY: u8 = 8;

/// A board ID and an `uplink_info_t`, which WinOFED's `vstat` reads from the end of any adapter's attributes.
/// Zeros say that there is no board and no bus.
const BOARD_DATA_SIZE: usize = 64 + 40;

pub struct Hca {
    pub subnet: Arc<Subnet>,
    pub index: u8,
    this: Weak<Hca>,
    /// How many more objects of each kind it can have.
    room: [AtomicU32; LIMITS.len()],
}

/// One object's place under its adapter's limit for objects of `KIND`.
pub struct Claim<const KIND: usize>(Arc<Hca>);

impl<const KIND: usize> Claim<KIND> {
    pub fn new(hca: &Arc<Hca>) -> Result<Self> {
        hca.room
            .get(KIND)
            .and_then(|room| room.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).ok())
            .map(|_| Self(hca.clone()))
            .ok_or(Status::InsufficientResources)
    }
}

impl<const KIND: usize> Deref for Claim<KIND> {
    type Target = Arc<Hca>;

    fn deref(&self) -> &Arc<Hca> {
        &self.0
    }
}

impl<const KIND: usize> Drop for Claim<KIND> {
    fn drop(&mut self) {
        if let Some(room) = self.0.room.get(KIND) {
            room.fetch_add(1, Relaxed);
        }
    }
}

/// An object that belongs to one adapter.
pub trait Owned: Any {
    /// What a caller gets for passing an object of another adapter.
    const FOREIGN: Status;

    fn hca(&self) -> &Hca;
}

impl Hca {
    pub fn new(subnet: Arc<Subnet>, index: u8) -> Result<Arc<Self>> {
        Arc::try_new_cyclic(TAG, |this| Self {
            subnet,
            index,
            this: this.clone(),
            room: LIMITS.map(AtomicU32::new),
        })
        .or_no_memory()
    }

    pub fn link(&self, port: PortNumber) -> Result<LinkId> {
        self.subnet.config.link(self.index, port)
    }

    /// `object` as the `T` of this adapter that it must be.
    pub fn own<'a, T: Owned>(&self, object: &'a dyn Any) -> Result<&'a T> {
        object
            .downcast_ref::<T>()
            .filter(|object| core::ptr::eq(object.hca(), self))
            .ok_or(T::FOREIGN)
    }

    fn attributes(&self) -> CaAttr {
        CaAttr {
            guid: self.guid(),
            system_image_guid: Some(self.guid()),
            vend_id: VENDOR_ID,
            dev_id: DEVICE_ID,
            revision: REVISION,
            fw_ver: 1 << 32,
            max_qps: MAX_QPS,
            max_wrs: MAX_WORK_REQUESTS,
            max_sges: MAX_SEGMENTS,
            max_rd_sges: 0,
            max_cqs: MAX_CQS,
            max_cqes: MAX_CQ_ENTRIES,
            max_pds: MAX_PDS,
            init_regions: MAX_REGIONS,
            init_region_size: u64::MAX,
            init_windows: MAX_WINDOWS,
            max_addr_handles: MAX_AVS.into(),
            max_partitions: MAX_PKEYS as u32,
            atomicity: Atomicity::Global,
            max_qp_resp_res: MAX_READS,
            max_resp_res: u8::MAX,
            max_qp_init_depth: MAX_READS,
            max_ipv6_qps: 0,
            max_ether_qps: 0,
            max_mcast_grps: MAX_ATTACHMENTS,
            max_mcast_qps: MAX_ATTACHMENTS,
            max_qps_per_mcast_grp: MAX_ATTACHMENTS,
            max_fmr: 0,
            max_map_per_fmr: 0,
            max_srq: MAX_SRQS,
            max_srq_wrs: MAX_WORK_REQUESTS,
            max_srq_sges: MAX_SEGMENTS,
            bf_reg_size: 0,
            bf_regs_per_page: 0,
            max_sq_desc_sz: MAX_INLINE,
            local_ack_delay: ACK_DELAY,
            features: CaFeatures::BAD_PKEY_COUNTER
                | CaFeatures::BAD_QKEY_COUNTER
                | CaFeatures::APM
                | CaFeatures::AV_PORT_CHECK
                | CaFeatures::CHANGE_PRIMARY_PORT
                | CaFeatures::MODIFY_SRQ_DEPTH
                | CaFeatures::CURRENT_QP_STATE
                | CaFeatures::PORT_ACTIVE_EVENT
                | CaFeatures::SYSTEM_IMAGE_GUID,
        }
    }
}

impl Adapter for Hca {
    fn guid(&self) -> Guid {
        self.subnet.config.guid(Some(self.index), 0)
    }

    fn attach(&self, _: Passive, events: Arc<dyn EventSink>) -> Result<()> {
        self.subnet.sink(self.index).ok_or(Status::InvalidCaHandle)?.attach(events)
    }

    fn detach(&self, passive: Passive) {
        if let Some(sink) = self.subnet.sink(self.index) {
            sink.detach(passive);
        }
    }

    fn query(&self, passive: Passive, _: Vendor<'_>) -> Result<Attributes> {
        let mut ports = Vec::new(TAG);
        manage(&self.subnet, passive, |agents| {
            (1..=self.subnet.config.ports).filter_map(PortNumber::new).try_for_each(|port| {
                ports
                    .try_push(agents.describe(self.link(port)?, port).or_no_memory()?)
                    .or_no_memory()
            })
        })?;
        let page_sizes = Vec::try_from_slice(TAG, &[4096]).or_no_memory()?;
        let vendor_data = Vec::try_filled(TAG, BOARD_DATA_SIZE, 0).or_no_memory()?;
        Ok(Attributes { ca: self.attributes(), page_sizes, ports, vendor_data })
    }

    fn modify_port(&self, passive: Passive, port: PortNumber, change: &PortModify) -> Result<()> {
        let link = self.link(port)?;
        manage(&self.subnet, passive, |agents| agents.modify_port(link, change));
        Ok(())
    }

    fn open(&self, _: Passive, _: Vendor<'_>) -> Result<Box<dyn Ca>> {
        let client = Client(self.this.upgrade().ok_or(Status::InvalidCaHandle)?);
        Ok(unsize!(Box::try_new(TAG, client).or_no_memory()? => dyn Ca))
    }

    fn local_mad(
        &self,
        passive: Passive,
        port: PortNumber,
        source: Option<&DatagramSource>,
        request: &[u8; 256],
        response: &mut [u8; 256],
    ) -> Result<bool> {
        let link = self.link(port)?;
        *response = *request;
        let mad: &mut Mad = zerocopy::transmute_mut!(response);
        Ok(manage(&self.subnet, passive, |agents| {
            agents.answer_for_adapter(link, mad, source.is_none())
        }))
    }

    fn fabric(&self) -> Option<&dyn FabricControl> {
        Some(self)
    }
}

impl FabricControl for Hca {
    fn set_link(&self, passive: Passive, port: PortNumber, up: bool) -> Result<()> {
        let link = self.link(port)?;
        manage(&self.subnet, passive, |agents| agents.plug(link, up));
        Ok(())
    }

    fn set_faults(&self, _: Passive, faults: Faults) -> Result<()> {
        self.subnet.injector.set(faults)
    }

    fn capture(&self, _: Passive) -> Result<Box<dyn Capture>> {
        network::start_capture(&self.subnet)
    }
}

struct Client(Arc<Hca>);

impl Resource for Client {
    fn destroy(&self, _: Passive) {}
}

impl Ca for Client {
    fn alloc_pd(&self, _: Passive, _: PdType, _: Vendor<'_>) -> Result<Box<dyn Pd>> {
        Ok(unsize!(Box::try_new(TAG, Domain::new(&self.0)?).or_no_memory()? => dyn Pd))
    }

    fn create_cq(
        &self,
        _: Passive,
        size: u32,
        events: Arc<dyn EventSink>,
        _: Vendor<'_>,
    ) -> Result<Box<dyn Cq>> {
        Ok(
            unsize!(Box::try_new(TAG, CqHandle::new(&self.0, size, events)?).or_no_memory()? => dyn Cq),
        )
    }
}
