//! `rdma_create_ep` and its kin, which join several calls into one that waits.

use super::address::decode;
use super::binding::{bind, rdma_resolve_addr, rdma_resolve_route};
use super::channel::get;
use super::event::Event;
use super::id::{Id, Stage};
use super::queues::{create_plain_qp, rdma_destroy_qp, rdma_destroy_srq};
use crate::abi::*;
use crate::call::{self, Failure, Result, given};
use crate::os;
use crate::pointer::{Array, Handle, Out};
use crate::verbs::Pd;

/// rdma-core's.
const TIMEOUT_MS: i32 = 2000;

/// For a call that has reported its own failure.
fn checked(outcome: i32) -> Result<()> {
    if outcome == 0 { Ok(()) } else { Err(Failure::quiet(os::errno())) }
}

fn prepare(
    id: Handle<Id>,
    info: &rdma_addrinfo,
    pd: Option<Handle<Pd>>,
    mut init: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let [source, destination] =
        [info.ai_src_addr, info.ai_dst_addr].map(|address| Array::at(address as u64));
    init.iter_mut().for_each(|init| init.qp_type = info.ai_qp_type);
    if info.ai_flags & RAI_PASSIVE != 0 {
        let state = &mut *id.state.lock();
        state.qp_template = init.map(|init| *init);
        id.c.pd.set(pd);
        return bind(&id, state, given(decode(&source)?, "res->ai_src_addr")?);
    }
    checked(rdma_resolve_addr(Some(id), source, destination, TIMEOUT_MS))?;
    checked(rdma_resolve_route(Some(id), TIMEOUT_MS))?;
    init.map_or(Ok(()), |init| create_plain_qp(id, pd, init))
}

pub extern "C" fn rdma_create_ep(
    result: Out<Handle<Id>>,
    info: Option<&rdma_addrinfo>,
    pd: Option<Handle<Pd>>,
    init: Option<&mut ibv_qp_init_attr>,
) -> i32 {
    call::minus_one("rdma_create_ep", || {
        let info = result.places(1).and(given(info, "res"))?;
        let id = Id::create(None, 0, info.ai_port_space, info.ai_qp_type)?;
        prepare(id, info, pd, init).inspect_err(|_| _ = Id::destroy(id))?;
        result.set(id)
    })
}

pub extern "C" fn rdma_destroy_ep(id: Option<Handle<Id>>) {
    rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    _ = call::run("rdma_destroy_ep", || Id::destroy(given(id, "id")?));
}

/// The new ID keeps the request's event until its next call.
pub extern "C-unwind" fn rdma_get_request(
    listen: Option<Handle<Id>>,
    result: Out<Handle<Id>>,
) -> i32 {
    const NAME: &str = "rdma_get_request";
    let check = || {
        let listen = result.places(1).and(given(listen, "listen"))?;
        let state = listen.state.lock();
        state.expect(&[Stage::Listening], "listens")?;
        Ok((
            listen,
            state.qp_template,
            state.own_queue().ok_or_else(|| Failure::invalid("the ID has an event channel"))?,
        ))
    };
    let Ok((listen, template, queue)) = call::run(NAME, check) else { return -1 };
    get(NAME, &queue, |event: Handle<Event>| {
        let id = event.c.id;
        id.c.event.set(event.address());
        let made =
            template.map_or(Ok(()), |mut init| create_plain_qp(id, listen.c.pd.get(), &mut init));
        made.inspect_err(|_| _ = Id::destroy(id))?;
        result.set(id)
    })
}
