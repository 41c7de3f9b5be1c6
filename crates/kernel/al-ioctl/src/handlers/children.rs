//! Partition children, which belong to the bus.

use complib_kmode::Passive;
use complib_kmode::mem::Arc;
use ibal_abi::ntstatus;
use ibal_abi::request::PkeyArray;

use crate::shape::{Reply, done};
use crate::{Buffers, Bus, File, NtStatus};

fn bus(file: &File) -> Result<Arc<dyn Bus>, NtStatus> {
    file.server.bus.with(|bus| bus.clone()).ok_or(ntstatus::DEVICE_NOT_READY)
}

pub(crate) fn create(passive: Passive, file: &File, input: &PkeyArray, _: Buffers<'_>) -> Reply {
    bus(file)?.create_children(passive, input)?;
    done(0)
}

pub(crate) fn remove(passive: Passive, file: &File, input: &PkeyArray, _: Buffers<'_>) -> Reply {
    bus(file)?.remove_children(passive, input)?;
    done(0)
}
