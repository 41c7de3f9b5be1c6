//! Creating, changing and destroying the objects of the verbs interface.

use std::ptr::{from_ref, null_mut, without_provenance_mut};
use std::sync::LazyLock;

use al_abi::EventHandler;
use ibal_abi::{Be32, raw};
use verbs::{Access, QpType};

use super::callbacks::{self, Reaction, on_completion, on_event};
use super::room::{Room, Vendor};
use super::{Filter, Step, address, work};
use crate::client::DATA_SIZE;
use crate::input::Input;
use crate::peer::Partner;
use crate::seen::{BROADCAST, BROADCAST_LID, Kind, Seen};
use crate::steps::{Link, qp_changes, route};

/// What a handle holds before its creation.
const UNSET: u64 = 0xcdcd_cdcd;

pub const FURNITURE: &[Step] =
    &[open, register_handler, register, create_cq, create_srq, create_av, datagram_qp];

pub const CREATIONS: &[Step] = &[
    |f, i| FURNITURE.iter().try_for_each(|step| step(f, i)),
    allocate_pd,
    register,
    register,
    create_cq,
    create_srq,
    create_av,
    datagram_qp,
    connected_pair,
    |f, i| connected_pair(f, i).and_then(|()| work::send(f, i)),
    |f, i| connected_pair(f, i).and_then(|()| work::send(f, i)),
    |f, i| f.create_qp(QpType::from_raw(i.below(11).into())?, i).map(drop),
    |f, i| {
        let (h_pd, mut rkey) = (f.draw(Kind::Pd, i), Be32::ZERO);
        f.create(Kind::Mw, &[h_pd], |f, _, h_mw| {
            call!(f, verbs.create_mw(h_pd, &mut rkey, h_mw, Vendor::new(i).pointer()))
        })?;
        f.seen.note(Kind::WindowKey, rkey.get().into());
        Some(())
    },
    |f, i| {
        let (h_qp, mgid) = (f.draw(Kind::DatagramQp, i), f.damaged(BROADCAST));
        let mlid = (i.mostly(BROADCAST_LID.into()) as u16).to_be();
        let attached = f.create(Kind::Attachment, &[h_qp], |f, _, h_mcast| {
            call!(f, verbs.attach_mcast(h_qp, &mgid, mlid, h_mcast, Vendor::new(i).pointer()))
        });
        attached.map(drop)
    },
    destroy,
    destroy,
    destroy,
    destroy,
];

pub const CHANGES: &[Step] = &[
    change_qp,
    change_qp,
    change_qp,
    |f, i| {
        let (h_qp, mut attr) = (f.draw(Kind::Qp, i), raw::QpAttr::default());
        call!(f, verbs.query_qp(h_qp, &mut attr, Vendor::new(i).pointer()))
    },
    |f, i| {
        let (h_cq, size) = (f.draw(Kind::Cq, i), i.below(16).into());
        let mut size = i.mostly(size);
        // ndfltr passes the size in place of a pointer to it.
        if i.one_in(4) {
            return call!(
                f,
                verbs.resize_cq(h_cq, without_provenance_mut(size as usize), null_mut())
            );
        }
        call!(f, verbs.resize_cq(h_cq, &mut size, Vendor::new(i).pointer()))
    },
    |f, i| {
        let (max_wr, srq_limit) = (i.below(16).into(), i.below(8).into());
        let mut attr = f.damaged(raw::SrqAttr { max_wr, max_sge: 2, srq_limit });
        let (h_srq, mask) = (f.draw(Kind::Srq, i), i.below(4).into());
        call!(f, verbs.modify_srq(h_srq, &attr, i.mostly(mask), Vendor::new(i).pointer()));
        call!(f, verbs.query_srq(h_srq, &mut attr, Vendor::new(i).pointer()))
    },
    |f, i| {
        let (h_ca, mut size) = (adapter(f, i), 8 * u32::from(i.any::<u16>() % 1024));
        let mut room = Room::new(size);
        call!(f, verbs.rdma_port_get_transport(h_ca, i.below(4)));
        call!(f, verbs.query_ca(h_ca, room.pointer(), &mut size, Vendor::new(i).pointer()))
    },
    |f, i| if i.any() { unregister_handler(f, i) } else { register_handler(f, i) },
];

pub struct Object {
    kind: Kind,
    handle: u64,
    context: u64,
    /// The handles whose destroy takes it along.
    needs: Vec<u64>,
}

impl Filter {
    /// Has `make` fill in a handle, given a context.
    fn create(
        &mut self,
        kind: Kind,
        needs: &[u64],
        make: impl FnOnce(&mut Self, u64, &mut u64) -> Option<()>,
    ) -> Option<u64> {
        let (context, mut handle) = (callbacks::new_context(Reaction::Nothing), UNSET);
        if make(self, context, &mut handle).is_none() {
            // WinVerbs destroys whatever a child's handle then holds.
            assert!(handle == 0 || needs.is_empty(), "a failed creation leaves its handle unset");
            callbacks::forbid(context);
            return None;
        }
        self.objects.push(Object { kind, handle, context, needs: needs.to_vec() });
        Some(self.seen.note(kind, handle))
    }

    fn is_live(&self, kind: Kind, handle: u64) -> bool {
        self.objects.iter().any(|it| (it.kind, it.handle) == (kind, handle))
    }

    fn destroy(&mut self, kind: Kind, handle: u64) -> Option<()> {
        let outcome = match kind {
            Kind::Ca => call!(self, verbs.um_close_ca(0, handle)),
            Kind::Pd => call!(self, verbs.deallocate_pd(handle)),
            Kind::Av => call!(self, verbs.destroy_av(handle)),
            Kind::Cq => call!(self, verbs.destroy_cq(handle)),
            Kind::Srq => call!(self, verbs.destroy_srq(handle)),
            Kind::Mr => call!(self, verbs.deregister_mr(handle)),
            Kind::Mw => call!(self, verbs.destroy_mw(handle)),
            Kind::Attachment => call!(self, verbs.detach_mcast(handle)),
            _ => call!(self, verbs.destroy_qp(handle)),
        };
        if self.is_live(kind, handle) {
            assert!(outcome.is_some(), "the destroy of a live object fails");
            // An object comes after all that it needs.
            let mut gone = vec![handle];
            self.objects.retain(|it| {
                let goes = it.handle == handle || it.needs.iter().any(|need| gone.contains(need));
                if goes {
                    gone.push(it.handle);
                    callbacks::forbid(it.context);
                }
                !goes
            });
        }
        outcome
    }

    pub fn close_adapters(&mut self) {
        while let Some(&Object { kind, handle, .. }) = self.objects.first() {
            self.destroy(kind, handle);
        }
    }

    /// Gives the handle and the number.
    pub fn create_qp(&mut self, qp_type: QpType, i: &mut Input) -> Option<(u64, u32)> {
        let (h_pd, h_cq) = (self.draw(Kind::Pd, i), self.draw(Kind::Cq, i));
        let mut create = self.damaged(raw::QpCreate {
            qp_type: qp_type.to_raw(),
            sq_max_inline: 64,
            sq_depth: 16,
            rq_depth: 16,
            sq_sge: 3,
            rq_sge: 3,
            h_sq_cq: h_cq,
            h_rq_cq: h_cq,
            h_srq: if i.one_in(6) { self.draw(Kind::Srq, i) } else { 0 },
            ..Default::default()
        });
        let needs = [h_pd, create.h_sq_cq, create.h_rq_cq, create.h_srq];
        let (mut attr, mut umv) = (raw::QpAttr::default(), Vendor::new(i));
        let h_qp = self.create(Kind::Qp, &needs, |f, context, h_qp| {
            let event = on_event();
            call!(
                f,
                verbs.create_qp(h_pd, context, event, &mut create, &mut attr, h_qp, umv.pointer())
            )
        })?;
        self.seen.note(Kind::QpNumber, attr.num.get().into());
        Some((h_qp, attr.num.get()))
    }

    pub fn modify_qp(&mut self, h_qp: u64, change: raw::QpMod) -> Option<()> {
        let change = self.damaged(change);
        call!(self, verbs.modify_qp(h_qp, &change, null_mut(), null_mut()))
    }

    /// Takes a QP to RTS, and gives it some receives.
    fn bring_up(&mut self, h_qp: u64, qp_type: QpType, link: Link) -> Option<()> {
        link.transitions(qp_type).iter().try_for_each(|it| self.modify_qp(h_qp, it.into()))?;
        // A QP with a shared queue refuses them.
        work::stock(self, h_qp);
        Some(())
    }
}

impl Partner for Filter {
    fn seen(&mut self) -> &mut Seen {
        &mut self.seen
    }

    fn connect(&mut self, qp_type: QpType, link: Link) -> Option<u32> {
        let (h_qp, number) = self.create_qp(qp_type, &mut Input::new(&[]))?;
        self.bring_up(h_qp, qp_type, link).map(|()| number)
    }
}

/// A `p_hca_obj`, or the handle of an open.
fn adapter(f: &Filter, i: &mut Input) -> u64 {
    if i.one_in(4) { f.draw(Kind::Ca, i) } else { f.seen.ports[i.pick(&[0, 0, 0, 2])].node_guid }
}

/// Opens an adapter, and makes a domain.
fn open(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_hca, is_kernel) = (adapter(f, i), i.one_in(3));
    f.create(Kind::Ca, &[], |f, _, h_ca| {
        call!(f, verbs.um_open_ca(h_hca, (!is_kernel).into(), Vendor::new(i).pointer(), h_ca))
    })?;
    f.is_kernel = is_kernel;
    allocate_pd(f, i)
}

fn allocate_pd(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_ca, pd_type) = (f.draw(Kind::Ca, i), i.mostly(0));
    let made = f.create(Kind::Pd, &[h_ca], |f, _, h_pd| {
        call!(f, verbs.allocate_pd(h_ca, pd_type, h_pd, Vendor::new(i).pointer()))
    });
    made.map(drop)
}

fn register(f: &mut Filter, i: &mut Input) -> Option<()> {
    let create = raw::MrCreate {
        vaddr: f.seen.draw(Kind::Address, i),
        length: i.mostly(DATA_SIZE).into(),
        access_ctrl: i.mostly((Access::all() - Access::NOT_CACHABLE).bits()),
        ..Default::default()
    };
    let (h_pd, create) = (f.draw(Kind::Pd, i), f.damaged(create));
    let (is_user, [mut lkey, mut rkey]) = ((f.is_kernel == i.one_in(16)).into(), [Be32::ZERO; 2]);
    f.create(Kind::Mr, &[h_pd], |f, _, h_mr| {
        if i.one_in(4) {
            let at = if i.any() { create.vaddr } else { i.edge() };
            call!(
                f,
                verbs.register_mr_remap(h_pd, &create, at, &mut lkey, &mut rkey, h_mr, is_user)
            )
        } else {
            call!(f, verbs.register_mr(h_pd, &create, &mut lkey, &mut rkey, h_mr, is_user))
        }
    })?;
    f.seen.note(Kind::Key, lkey.get().into());
    f.seen.note(Kind::RemoteKey, rkey.get().into());
    Some(())
}

fn create_cq(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_ca, size, mut umv) = (f.draw(Kind::Ca, i), i.pick(&[128, 4]), Vendor::new(i));
    let (mut size, event, done) = (i.mostly(size), on_event(), on_completion());
    let h_cq = f.create(Kind::Cq, &[h_ca], |f, context, h_cq| {
        call!(f, verbs.create_cq(h_ca, context, event, done, &mut size, h_cq, umv.pointer()))
    })?;
    call!(f, verbs.enable_cq_notify(h_cq, 0))
}

fn create_srq(f: &mut Filter, i: &mut Input) -> Option<()> {
    let attr = f.damaged(raw::SrqAttr { max_wr: 8, max_sge: 3, srq_limit: 0 });
    let (h_pd, mut umv) = (f.draw(Kind::Pd, i), Vendor::new(i));
    let made = f.create(Kind::Srq, &[h_pd], |f, context, h_srq| {
        call!(f, verbs.create_srq(h_pd, context, on_event(), &attr, h_srq, umv.pointer()))
    });
    made.map(drop)
}

fn create_av(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_pd, attr) = (f.draw(Kind::Pd, i), f.damaged((&route(&f.seen, i)).into()));
    let made = f.create(Kind::Av, &[h_pd], |f, _, h_av| {
        call!(f, verbs.create_av(h_pd, &attr, h_av, Vendor::new(i).pointer()))
    });
    made.map(drop)
}

fn datagram_qp(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (port, (h_qp, _)) = (f.seen.own_port(i), f.create_qp(QpType::UnreliableDatagram, i)?);
    f.seen.note(Kind::DatagramQp, h_qp);
    f.bring_up(h_qp, QpType::UnreliableDatagram, Link::new(port, port, 0))
}

fn connected_pair(f: &mut Filter, i: &mut Input) -> Option<()> {
    let qp_type = i.pick(&[QpType::ReliableConnected, QpType::UnreliableConnected]);
    let (near, far) = (f.seen.ports[0], f.seen.ports[1]);
    let (server, client) = (f.create_qp(qp_type, i)?, f.create_qp(qp_type, i)?);
    f.bring_up(server.0, qp_type, Link::new(far, near, client.1))?;
    f.bring_up(client.0, qp_type, Link::new(near, far, server.1))
}

fn change_qp(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_qp, mut attr) = (f.draw(Kind::Qp, i), raw::QpAttr::default());
    qp_changes(&f.seen, i).iter().try_for_each(|change| {
        let (change, size) = (f.damaged(change.into()), i.below(8).into());
        if i.any() {
            call!(f, verbs.ndi_modify_qp(h_qp, &change, &mut attr, size, Room::new(size).pointer()))
        } else {
            call!(f, verbs.modify_qp(h_qp, &change, &mut attr, Vendor::new(i).pointer()))
        }
    })
}

fn destroy(f: &mut Filter, i: &mut Input) -> Option<()> {
    use Kind::*;
    let kind =
        i.pick(&[Qp, Qp, Qp, Av, Av, Srq, Srq, Mr, Mr, Mw, Mw, Attachment, Attachment, Cq, Pd, Ca]);
    f.destroy(kind, f.draw(kind, i))
}

/// One of the filter's two.
fn handler(i: &mut Input) -> &'static EventHandler {
    static HANDLERS: LazyLock<[EventHandler; 2]> = LazyLock::new(|| {
        [EventHandler { pfn_async_event_cb: on_event().0, ..Default::default() }; 2]
    });
    &HANDLERS[usize::from(i.below(2))]
}

fn register_handler(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_ca, handler) = (adapter(f, i), handler(i));
    callbacks::expect(address(handler));
    call!(f, verbs.register_event_handler(h_ca, from_ref(handler).cast_mut()))
}

fn unregister_handler(f: &mut Filter, i: &mut Input) -> Option<()> {
    let (h_ca, handler) = (adapter(f, i), handler(i));
    call!(f, verbs.unregister_event_handler(h_ca, from_ref(handler).cast_mut()));
    callbacks::forbid(address(handler));
    Some(())
}
