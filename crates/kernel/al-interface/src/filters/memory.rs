//! The members for regions and windows.

use access_layer::object::Ref;
use access_layer::resource::{Mr, Pd, Range};
use ibal_abi::Be32;
use ibal_abi::raw::{MrCreate, UmvBuf};
use verbs::{Result, Status, WindowType};

use super::adapter::User;
use super::lent::{self, Lent};
use crate::edge::{Edge, Handles};
use crate::foreign::{In, InOut, Out, passive, register_region};
use crate::slots::access;

pub(crate) fn register(
    edge: &Edge,
    h_pd: u64,
    create: In<MrCreate>,
    lkey: Out<Be32>,
    rkey: Out<Be32>,
    h_mr: Out<u64>,
    is_of_process: u32,
) -> Result<()> {
    let address = create.get().map_or(0, |create| create.vaddr);
    register_at(edge, h_pd, create, address, lkey, rkey, h_mr, is_of_process)
}

/// `register_mr_remap`: work requests and peers know the region by `address`.
#[expect(clippy::too_many_arguments, reason = "the member has them")]
pub(crate) fn register_at(
    edge: &Edge,
    h_pd: u64,
    create: In<MrCreate>,
    address: u64,
    lkey: Out<Be32>,
    rkey: Out<Be32>,
    h_mr: Out<u64>,
    is_of_process: u32,
) -> Result<()> {
    // `lend` clears it too, but is not reached without a PD.
    h_mr.write(0);
    let lent = edge.filters.root.lookup::<Lent<Pd>>(h_pd)?;
    let user = User::of(&lent)?;
    let make = |passive, pd: &Ref<Pd>| {
        let create = create.snapshot()?;
        lkey.required().and(rkey.required())?;
        let access = access(create.access_ctrl)?;
        match (&*user, is_of_process != 0) {
            (User::Process(guest), true) => {
                let lock = |start, length, writable| guest.lock(passive, start, length, writable);
                let range = Range { address: create.vaddr, length: create.length };
                pd.register_at(passive, &lock, range, address, access)
            }
            (User::Kernel(_), false) if create.vaddr != 0 => {
                register_region(passive, edge.host, pd, &create, address, access)
            }
            // Nothing would unlock a process's pages at its exit, or keep a process out of the kernel's.
            _ => Err(Status::InvalidParameter),
        }
    };
    edge.filters.lend(h_pd, h_mr, make, |passive, mr| {
        let keys = mr.query(passive)?.0.keys;
        lkey.write(keys.lkey.into());
        rkey.write(keys.rkey.into());
        Ok(())
    })
}

pub(crate) fn deregister(edge: &Edge, h_mr: u64) -> Result<()> {
    match edge.filters.lookup::<Mr>(h_mr)?.deregister(passive()?) {
        // The region has ended with its process.
        Ok(()) | Err(Status::InvalidMrHandle) => lent::destroy::<Mr>(edge, h_mr),
        refused => refused,
    }
}

pub(crate) fn create_window(
    edge: &Edge,
    h_pd: u64,
    rkey: Out<Be32>,
    h_mw: Out<u64>,
    umv: InOut<UmvBuf>,
) -> Result<()> {
    let make = |passive, pd: &Ref<Pd>| {
        rkey.required()?;
        umv.exchange(|_| pd.create_mw(passive, WindowType::Type1, None))
    };
    edge.filters.lend(h_pd, h_mw, make, |passive, mw| {
        mw.rkey(passive, None).map(|key| rkey.write(key.into()))
    })
}
