//! Memory regions and windows.

use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use iba::verbs::{Access, BindRequest, MrAttr, MrKeys, RemoteAddress, Segment, SendFlags};
use ibal_abi::raw;
use ibal_abi::request::{
    self, BindMw, CreateMw, DeregMr, DestroyMw, ModifyMr, QueryMr, QueryMw, RegMr, RegShared,
};

use crate::object::Object;
use crate::session::failed;
use crate::{Buffer, ProtectionDomain, QueuePair, Result, lock};

/// A [`Buffer`] that an adapter may use. Its pages stay locked until it is dropped.
///
/// A work request that is still outstanding then completes with a protection error.
pub struct MemoryRegion {
    object: Arc<Object>,
    buffer: Buffer,
    /// The address by which work requests and peers name the first byte.
    base: u64,
    keys: MrKeys,
}

/// What [`MemoryRegion::reregister`] changes.
#[derive(Clone, Copy, Default)]
pub struct RegionChange<'a> {
    /// Other memory.
    pub buffer: Option<&'a Buffer>,
    /// Another protection domain of the same adapter.
    pub pd: Option<&'a ProtectionDomain>,
    /// Other rights.
    pub access: Option<Access>,
}

fn describe(buffer: &Buffer, access: Access) -> raw::MrCreate {
    raw::MrCreate {
        vaddr: buffer.address(),
        length: buffer.len() as u64,
        access_ctrl: access.bits(),
        ..Default::default()
    }
}

impl ProtectionDomain {
    /// Allocates `length` zero bytes and registers them.
    pub fn register(&self, length: usize, access: Access) -> Result<MemoryRegion> {
        self.register_buffer(&Buffer::new(length)?, access)
    }

    /// Registers a buffer, which may be registered elsewhere too.
    pub fn register_buffer(&self, buffer: &Buffer, access: Access) -> Result<MemoryRegion> {
        let input =
            request::RegMrIn { h_pd: self.object.handle, mem_create: describe(buffer, access) };
        let output = self.object.file().verb::<RegMr>(&input)?;
        Ok(self.region(
            output.h_mr,
            buffer,
            buffer.address(),
            MrKeys { lkey: output.lkey.get(), rkey: output.rkey.get() },
        ))
    }

    /// Registers the pages that `source` has locked, with other rights.
    pub fn register_shared(&self, source: &MemoryRegion, access: Access) -> Result<MemoryRegion> {
        let output = self.object.file().verb::<RegShared>(&request::RegSharedIn {
            h_mr: self.object.handle_of(&source.object)?,
            h_pd: self.object.handle,
            access_ctrl: access.bits(),
            vaddr: source.base,
            ..Default::default()
        })?;
        let keys = MrKeys { lkey: output.lkey.get(), rkey: output.rkey.get() };
        Ok(self.region(output.h_new_mr, &source.buffer, output.vaddr, keys))
    }

    fn region(&self, handle: u64, buffer: &Buffer, base: u64, keys: MrKeys) -> MemoryRegion {
        let object = self.object.child::<DeregMr>(handle, vec![buffer.dependency()]);
        MemoryRegion { object, buffer: buffer.clone(), base, keys }
    }

    /// Makes a memory window, not yet bound.
    pub fn create_mw(&self) -> Result<MemoryWindow> {
        let input = request::CreateMwIn { h_pd: self.object.handle, ..Default::default() };
        let handle = self.object.file().verb::<CreateMw>(&input)?.h_mw;
        Ok(MemoryWindow { object: self.object.child::<DestroyMw>(handle, Vec::new()) })
    }
}

impl Deref for MemoryRegion {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl MemoryRegion {
    /// The keys.
    pub fn keys(&self) -> MrKeys {
        self.keys
    }

    /// A range of the region, for a work request.
    ///
    /// # Panics
    ///
    /// If the range lies outside the region, or has 4 GiB or more.
    #[track_caller]
    pub fn segment(&self, range: impl RangeBounds<usize>) -> Segment {
        let range = self.buffer.checked(range);
        let length = range.len().try_into().expect("a segment must be shorter than 4 GiB");
        Segment { address: self.base + range.start as u64, length, lkey: self.keys.lkey }
    }

    /// What a peer needs to reach the region from `offset` on.
    ///
    /// # Panics
    ///
    /// If the offset lies outside the region.
    #[track_caller]
    pub fn remote(&self, offset: usize) -> RemoteAddress {
        RemoteAddress { address: self.segment(offset..offset).address, rkey: self.keys.rkey }
    }

    /// The attributes, as the adapter has them.
    pub fn query(&self) -> Result<MrAttr> {
        let output =
            self.object.file().verb::<QueryMr>(&request::QueryMrIn { h_mr: self.object.handle })?;
        MrAttr::try_from(&output.attr).map_err(failed::<QueryMr>)
    }

    /// Registers the region anew, under new keys.
    pub fn reregister(&mut self, change: RegionChange<'_>) -> Result<()> {
        let buffer = change.buffer.unwrap_or(&self.buffer);
        let access = change.access.map_or_else(|| self.query().map(|attr| attr.access), Ok)?;
        let input = request::ModifyMrIn {
            h_mr: self.object.handle,
            mem_mod_mask: change.buffer.map_or(0, |_| raw::MR_MOD_ADDR)
                | change.pd.map_or(0, |_| raw::MR_MOD_PD)
                | change.access.map_or(0, |_| raw::MR_MOD_ACCESS),
            mem_create: describe(buffer, access),
            h_pd: change.pd.map_or(Ok(0), |pd| self.object.handle_of(&pd.object))?,
            ..Default::default()
        };
        let output = self.object.file().verb::<ModifyMr>(&input)?;
        self.keys = MrKeys { lkey: output.lkey.get(), rkey: output.rkey.get() };
        let mut links = lock(&self.object.links);
        if let Some(pd) = change.pd {
            links.parent = Some(pd.object.clone());
        }
        if let Some(buffer) = change.buffer {
            links.uses = vec![buffer.dependency()];
            (self.buffer, self.base) = (buffer.clone(), buffer.address());
        }
        Ok(())
    }
}

/// A key that gives a peer part of a region, and can be moved or revoked without registering again.
pub struct MemoryWindow {
    object: Arc<Object>,
}

impl MemoryWindow {
    /// The present key.
    pub fn rkey(&self) -> Result<u32> {
        let input = request::QueryMwIn { h_mw: self.object.handle, ..Default::default() };
        Ok(self.object.file().verb::<QueryMw>(&input)?.rkey.get())
    }
}

impl QueuePair {
    /// Posts a request that binds `window` to a range of `region`, which needs [`Access::MW_BIND`].
    ///
    /// The result is what a peer needs once the request has completed. The window's old key stops working,
    /// and an empty range leaves it unbound.
    #[track_caller]
    pub fn bind(
        &self,
        wr_id: u64,
        window: &MemoryWindow,
        region: &MemoryRegion,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<RemoteAddress> {
        let segment = region.segment(range);
        let bind = BindRequest {
            wr_id,
            flags: SendFlags::SIGNALED,
            access,
            current_rkey: window.rkey()?,
            segment,
        };
        let output = self.object.file().verb::<BindMw>(&request::BindMwIn {
            h_mw: self.object.handle_of(&window.object)?,
            h_qp: self.object.handle,
            mw_bind: raw::BindWr { h_mr: self.object.handle_of(&region.object)?, ..(&bind).into() },
        })?;
        lock(&window.object.links).uses =
            if segment.length == 0 { Vec::new() } else { vec![region.object.clone()] };
        Ok(RemoteAddress { address: segment.address, rkey: output.r_key.get() })
    }
}
