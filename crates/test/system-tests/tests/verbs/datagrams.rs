//! Unreliable datagrams and multicast.

use ibal::{AvAttr, CompletionStatus, Gid, GlobalRoute, Payload, QpModify, QpState, ToRts, Work};
use system_tests::{Node, QKEY, on_each_adapter, pattern};

const GRH_SIZE: usize = 40;
const GROUP: Gid = Gid([0xFF, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x12, 0x34]);
const GROUP_LID: u16 = 0xC123;

fn global_route(from: &Node, dlid: u16, dest_gid: Gid) -> AvAttr {
    let grh = GlobalRoute {
        traffic_class: 0x5A,
        flow_label: 0xB_CDEF,
        hop_limit: 9,
        src_gid: from.port.gids[0],
        dest_gid,
    };
    AvAttr { grh: Some(grh), sl: 3, ..AvAttr::new(from.port.attr.number, dlid) }
}

#[test]
fn a_datagram_arrives_after_room_for_a_route_header_and_names_its_sender() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far, route) = (a.datagram_qp(), b.datagram_qp(), a.route_to(&b));
        for size in [0, 1, a.port.attr.mtu.bytes() as usize] {
            let data = pattern(size as u64, size);
            a.memory.write(0, &data);
            far.post_recv(1, b.memory.segment(..GRH_SIZE + size)).unwrap();
            near.post(Work::send_with_immediate(2, a.memory.segment(..size), 7).to(
                &route,
                far.number(),
                QKEY,
            ))
            .unwrap();
            a.success(2);
            let ibal::WorkCompletion { length, immediate, source, .. } = b.success(1);
            assert_eq!((length as usize, immediate), (GRH_SIZE + size, Some(7)));
            assert_eq!(
                (source.remote_qp, source.remote_lid, source.grh_valid),
                (near.number(), a.port.attr.lid, false)
            );
            assert_eq!(b.memory.to_vec(GRH_SIZE..GRH_SIZE + size), data);
        }
    });
}

#[test]
fn a_modified_route_puts_its_header_in_front_of_the_payload() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far, route) = (a.datagram_qp(), b.datagram_qp(), a.route_to(&a));
        let attr = global_route(&a, b.port.attr.lid, b.port.gids[0]);
        route.modify(&attr).unwrap();
        assert_eq!(route.query().unwrap(), attr);
        far.post_recv(1, b.memory.segment(..)).unwrap();
        near.post(Work::send(2, Payload::Inline(b"ping")).to(&route, far.number(), QKEY)).unwrap();
        let source = b.success(1).source;
        assert_eq!((source.grh_valid, source.remote_sl), (true, 3));
        let bytes = b.memory.to_vec(..44);
        assert_eq!((&bytes[..4], bytes[6], bytes[7]), (&[0x65, 0xAB, 0xCD, 0xEF][..], 0x1B, 9));
        assert_eq!(bytes[8..], [&a.port.gids[0].0[..], &b.port.gids[0].0, b"ping"].concat());
    });
}

#[test]
fn a_wrong_qkey_is_dropped_and_counted() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far, route) = (a.datagram_qp(), b.datagram_qp(), a.route_to(&b));
        far.post_recv(1, b.memory.segment(..)).unwrap();
        near.post(Work::send_with_immediate(2, &[], 2).to(&route, far.number(), QKEY + 1)).unwrap();
        // A Q_Key with its top bit set stands for the sender's own.
        near.post(Work::send_with_immediate(3, &[], 3).to(&route, far.number(), 1 << 31)).unwrap();
        assert_eq!(
            (a.success(2).wr_id, a.success(3).wr_id, b.success(1).immediate),
            (2, 3, Some(3))
        );
        assert_eq!(b.adapter.port(b.port.attr.number).unwrap().attr.qkey_ctr, 1);
    });
}

#[test]
fn a_datagram_that_nobody_can_take_is_dropped() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far, route) = (a.datagram_qp(), b.datagram_qp(), a.route_to(&b));
        let (_peer, connected) = system_tests::connect(&a, &b);
        connected.post_recv(9, b.memory.segment(..)).unwrap();
        for (id, qp) in [(1, far.number()), (2, 0xAB_CDEF), (3, connected.number())] {
            near.post(Work::send(id, &[]).to(&route, qp, QKEY)).unwrap();
            a.success(id);
        }
        b.assert_quiet();
        assert_eq!(
            [&near, &far, &connected].map(|qp| qp.query().unwrap().state),
            [QpState::Rts; 3]
        );
    });
}

#[test]
fn a_datagram_beyond_the_mtu_stops_only_the_send_queue() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far, there, back) =
            (a.datagram_qp(), b.datagram_qp(), a.route_to(&b), b.route_to(&a));
        near.post_recv(1, a.memory.segment(..)).unwrap();
        let too_long = a.memory.segment(..=a.port.attr.mtu.bytes() as usize);
        near.post_all(
            &[Work::send(2, too_long), Work::send(3, &[])]
                .map(|work| work.to(&there, far.number(), QKEY)),
        )
        .unwrap();
        a.expect(2, CompletionStatus::LocalLenErr);
        a.expect(3, CompletionStatus::WrFlushedErr);
        assert_eq!(near.query().unwrap().state, QpState::SqError);

        far.post(Work::send(4, &[]).to(&back, near.number(), QKEY)).unwrap();
        a.success(1);
        near.modify(&QpModify::Rts(ToRts::default())).unwrap();
        near.post(Work::send(5, &[]).to(&there, far.number(), QKEY)).unwrap();
        a.success(5);
    });
}

#[test]
fn a_multicast_reaches_each_attached_queue_pair_once() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (sender, route) =
            (a.datagram_qp(), a.pd.create_av(&global_route(&a, GROUP_LID, GROUP)).unwrap());
        let members = [(); 3].map(|()| b.datagram_qp());
        let mut attachments: Vec<_> =
            members[..2].iter().map(|qp| qp.attach(GROUP, GROUP_LID).unwrap()).collect();
        let reached = |count| {
            for (index, qp) in members.iter().enumerate() {
                qp.post_recv(index as u64, b.memory.segment(index * 100..index * 100 + 100))
                    .unwrap();
            }
            sender
                .post(Work::send(9, Payload::Inline(b"all")).to(&route, 0xFF_FFFF, QKEY))
                .unwrap();
            a.success(9);
            let completions = (0..count)
                .map(|_| b.completion())
                .inspect(|completion| assert!(completion.source.grh_valid));
            let mut ids: Vec<_> = completions.map(|completion| completion.wr_id).collect();
            b.assert_quiet();
            ids.sort_unstable();
            ids
        };
        assert_eq!(reached(2), [0, 1]);
        assert_eq!(b.memory.to_vec(140..143), b"all");
        drop(attachments.remove(0));
        assert_eq!(reached(1), [1]);
    });
}

#[test]
fn only_a_datagram_queue_pair_attaches_and_only_to_a_group() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let qp = a.datagram_qp();
        assert_eq!(
            system_tests::refusal(qp.attach(a.port.gids[0], GROUP_LID)),
            ibal::Status::InvalidGid
        );
        assert_eq!(system_tests::refusal(qp.attach(GROUP, 5)), ibal::Status::InvalidLid);
        assert!(system_tests::connect(&a, &b).0.attach(GROUP, GROUP_LID).is_err());
    });
}
