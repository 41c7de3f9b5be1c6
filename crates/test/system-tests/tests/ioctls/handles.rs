//! Handles that are stale, another process's, or of another type.

use ibal::diagnostics::ObjectType;
use ibal::{QpModify, QpType, Status};
use ibal_abi::request::*;
use ibal_abi::{HasStatus, Request, raw};
use system_tests::{Bed, Client, Objects};
use zerocopy::IntoBytes;

/// A use of a handle, where every other argument is valid.
type Use = fn(&Client, &Objects, u64) -> Option<Status>;

macro_rules! verb {
    ($request:ident, |$o:pat_param, $h:ident| { $($field:ident: $value:expr),* }) => {{
        |client, $o, $h| {
            let mut input = <$request as Request>::Input::default();
            $(input.$field = $value;)*
            client.verb::<$request>(&input).err()
        }
    }};
}

fn post<R: Request<Output = PostOut>>(
    client: &Client,
    h_qp: u64,
    request: &[u8],
) -> Option<Status> {
    let output = client
        .call_with::<R>(&[PostSendIn { h_qp, num_wr: 1, num_ds: 0 }.as_bytes(), request].concat())
        .unwrap();
    assert_eq!(output.failed_cnt, 1);
    output.status().err()
}

fn qp_with(
    client: &Client,
    objects: &Objects,
    change: impl FnOnce(&mut CreateQpIn),
) -> Option<Status> {
    let mut input = objects.qp_request(QpType::ReliableConnected);
    change(&mut input);
    client.verb::<CreateQp>(&input).err()
}

fn route() -> raw::AvAttr {
    raw::AvAttr { port_num: 1, dlid: 1.into(), ..Default::default() }
}

fn region(objects: &Objects) -> raw::MrCreate {
    raw::MrCreate { vaddr: objects.memory.address(), length: 64, ..Default::default() }
}

fn binding(objects: &Objects, h_mr: u64) -> raw::BindWr {
    raw::BindWr { h_mr, local_ds: objects.segment, ..Default::default() }
}

/// For each kind in the order of [`handles`], the status of a bad handle and every use of one.
const USES: [(Status, &[Use]); 8] = [
    (
        Status::InvalidCaHandle,
        &[
            verb!(QueryCa, |_, h| { h_ca: h }),
            verb!(ModifyCa, |_, h| { h_ca: h, port_num: 1 }),
            verb!(AllocPd, |_, h| { h_ca: h }),
            verb!(CreateCq, |_, h| { h_ca: h, size: 1 }),
            verb!(CloseCa, |_, h| { h_ca: h }),
        ],
    ),
    (
        Status::InvalidPdHandle,
        &[
            verb!(CreateAv, |_, h| { h_pd: h, attr: route() }),
            verb!(CreateSrq, |_, h| { h_pd: h, srq_attr: raw::SrqAttr { max_wr: 1, max_sge: 1, srq_limit: 0 } }),
            verb!(RegMr, |o, h| { h_pd: h, mem_create: region(o) }),
            verb!(RegShared, |o, h| { h_pd: h, h_mr: o.h_mr, vaddr: o.memory.address() }),
            verb!(ModifyMr, |o, h| { h_pd: h, h_mr: o.h_mr, mem_mod_mask: raw::MR_MOD_PD }),
            verb!(CreateMw, |_, h| { h_pd: h }),
            |client, o, h| qp_with(client, o, |input| input.h_pd = h),
            verb!(DeallocPd, |_, h| { h_pd: h }),
        ],
    ),
    (
        Status::InvalidCqHandle,
        &[
            verb!(QueryCq, |_, h| { h_cq: h }),
            verb!(ModifyCq, |_, h| { h_cq: h, size: 8 }),
            verb!(PeekCq, |_, h| { h_cq: h }),
            verb!(RearmCq, |_, h| { h_cq: h }),
            verb!(RearmNCq, |_, h| { h_cq: h, n_cqes: 1 }),
            |client, o, h| qp_with(client, o, |input| input.qp_create.h_sq_cq = h),
            |client, o, h| qp_with(client, o, |input| input.qp_create.h_rq_cq = h),
            |client, _, h_cq| {
                let input = PollCqIn { h_cq, num_wc: 1, ..Default::default() };
                Status::from_raw(
                    client.send(client.main, PollCq::CODE, input.as_bytes(), 64).unwrap()[0].into(),
                )
            },
            verb!(DestroyCq, |_, h| { h_cq: h }),
        ],
    ),
    (
        Status::InvalidQpHandle,
        &[
            verb!(QueryQp, |_, h| { h_qp: h }),
            verb!(ModifyQp, |_, h| { h_qp: h, modify_attr: (&QpModify::Reset).into() }),
            verb!(AttachMcast, |_, h| { h_qp: h, mgid: [0xFF; 16], mlid: 0xC001.into() }),
            verb!(BindMw, |o, h| { h_qp: h, h_mw: o.h_mw, mw_bind: binding(o, o.h_mr) }),
            |client, _, h| post::<PostSend>(client, h, &[0; 88]),
            |client, _, h| post::<PostRecv>(client, h, &[0; 32]),
            verb!(DestroyQp, |_, h| { h_qp: h }),
        ],
    ),
    (
        Status::InvalidAvHandle,
        &[
            verb!(QueryAv, |_, h| { h_av: h }),
            verb!(ModifyAv, |_, h| { h_av: h, attr: route() }),
            verb!(DestroyAv, |_, h| { h_av: h }),
        ],
    ),
    (
        Status::InvalidSrqHandle,
        &[
            verb!(QuerySrq, |_, h| { h_srq: h }),
            verb!(ModifySrq, |_, h| { h_srq: h, srq_attr_mask: 2 }),
            |client, o, h| qp_with(client, o, |input| input.qp_create.h_srq = h),
            |client, _, h| post::<PostSrqRecv>(client, h, &[0; 32]),
            verb!(DestroySrq, |_, h| { h_srq: h }),
        ],
    ),
    (
        Status::InvalidMrHandle,
        &[
            verb!(QueryMr, |_, h| { h_mr: h }),
            verb!(ModifyMr, |_, h| { h_mr: h, mem_mod_mask: raw::MR_MOD_ACCESS }),
            verb!(RegShared, |o, h| { h_mr: h, h_pd: o.h_pd, vaddr: o.memory.address() }),
            verb!(BindMw, |o, h| { h_qp: o.h_qp, h_mw: o.h_mw, mw_bind: binding(o, h) }),
            verb!(DeregMr, |_, h| { h_mr: h }),
        ],
    ),
    (
        Status::InvalidMwHandle,
        &[
            verb!(QueryMw, |_, h| { h_mw: h }),
            verb!(BindMw, |o, h| { h_qp: o.h_qp, h_mw: h, mw_bind: binding(o, o.h_mr) }),
            verb!(DestroyMw, |_, h| { h_mw: h }),
        ],
    ),
];

fn handles(o: &Objects) -> [u64; 8] {
    [o.h_ca, o.h_pd, o.h_cq, o.h_qp, o.h_av, o.h_srq, o.h_mr, o.h_mw]
}

/// Checks that every use of each kind refuses the handles that `bad` gives for that kind, and changes nothing.
fn assert_refused(bed: &Bed, client: &Client, objects: &Objects, bad: impl Fn(usize) -> Vec<u64>) {
    let observer = bed.instance();
    let before = observer.objects().unwrap().len();
    for (kind, (status, uses)) in USES.iter().enumerate() {
        for handle in bad(kind) {
            for (index, attempt) in uses.iter().enumerate() {
                assert_eq!(
                    attempt(client, objects, handle),
                    Some(*status),
                    "use {index} of {handle:#x}"
                );
            }
        }
    }
    assert_eq!(observer.objects().unwrap().len(), before);
}

#[test]
fn a_handle_of_another_type_is_refused() {
    let bed = Bed::boot();
    let client = bed.client();
    let objects = client.objects();
    let all = handles(&objects);
    assert_refused(&bed, &client, &objects, |kind| {
        all.into_iter().filter(|&handle| handle != all[kind]).collect()
    });
    assert_eq!(client.end::<DetachMcast>(objects.h_qp), Err(Status::InvalidMcastHandle));
}

#[test]
fn a_stale_handle_never_reaches_the_object_that_took_its_slot() {
    let bed = Bed::boot();
    let client = bed.client();
    let mut stale = Vec::new();
    for _ in 0..4 {
        stale.push(handles(&client.objects()));
        assert_eq!(client.end::<CloseCa>(stale.last().unwrap()[0]), Ok(()));
    }
    let objects = client.objects();
    assert_refused(&bed, &client, &objects, |kind| stale.iter().map(|set| set[kind]).collect());
}

#[test]
fn a_made_up_handle_is_refused() {
    let bed = Bed::boot();
    let client = bed.client();
    let objects = client.objects();
    let near_misses = |kind: usize| {
        (0..64).step_by(3).map(|bit| handles(&objects)[kind] ^ 1 << bit).chain([u64::MAX]).collect()
    };
    assert_refused(&bed, &client, &objects, near_misses);
}

#[test]
fn a_handle_of_another_process_reaches_nothing_there() {
    let bed = Bed::boot();
    let (owner, stranger) = (bed.client(), bed.client());
    let own = stranger.objects();
    // Two processes may be given the same numbers, so these are ones that the stranger has not been given.
    let foreign = [owner.objects(), owner.objects()].map(|objects| handles(&objects))[1];
    assert_refused(&bed, &stranger, &own, |kind| vec![foreign[kind]]);
    assert_eq!(stranger.end::<CloseCa>(own.h_ca), Ok(()));
    assert_eq!(bed.count(ObjectType::Qp), 2);
}

#[test]
fn one_of_many_threads_destroys_an_object_while_the_others_use_it() {
    let bed = Bed::boot();
    let client = bed.client();
    for _ in 0..30 {
        let objects = client.objects();
        // The first file runs one request at a time, and the others do not.
        let use_then_destroy = || {
            let created = client
                .start::<CreateQp>(client.sa, &objects.qp_request(QpType::UnreliableDatagram));
            created.finish().unwrap();
            client
                .start::<DeallocPd>(client.sa, &DeallocPdIn { h_pd: objects.h_pd })
                .finish()
                .unwrap()
                .status()
        };
        let results = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(use_then_destroy)).map(|thread| thread.join().unwrap())
        });
        assert!(results.contains(&Ok(())), "{results:?}");
        assert!(
            results.iter().all(|result| matches!(result, Ok(()) | Err(Status::InvalidPdHandle))),
            "{results:?}"
        );
    }
    assert_eq!(bed.count(ObjectType::Qp), 0);
}
