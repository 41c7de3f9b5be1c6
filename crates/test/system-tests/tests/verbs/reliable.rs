//! Connected transfers that succeed.

use ibal::{CompletionType, Connection, Endpoint, Mtu, Payload, QpType, Work};
use system_tests::{Bed, MEMORY_SIZE, Node, connect, connect_with, on_each_adapter, pattern};

/// Around each boundary between packets of 256 and of 4,096 bytes.
const SIZES: [usize; 12] = [0, 1, 3, 255, 256, 257, 512, 4095, 4096, 4097, 8192, 50_001];

fn with_mtu(mtu: Mtu) -> impl Fn(Connection) -> Connection {
    move |connection| Connection {
        local: Endpoint { mtu: mtu.min(connection.local.mtu), ..connection.local },
        ..connection
    }
}

/// Checks that a transfer puts `size` bytes from offset 3 of `from` at offset 5 of `to`, and no others.
fn assert_moves(from: &Node, to: &Node, size: usize, transfer: impl FnOnce()) {
    let data = pattern(size as u64, size);
    from.memory.write(3, &data);
    to.memory.write(0, &vec![0; size + 16]);
    transfer();
    assert!(
        to.memory.to_vec(..size + 16) == [&[0; 5], &data[..], &[0; 11]].concat(),
        "{size} bytes"
    );
}

#[test]
fn sends_and_writes_of_every_size_arrive_whole() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        for qp_type in [QpType::ReliableConnected, QpType::UnreliableConnected] {
            for mtu in [Mtu::Bytes256, Mtu::Bytes4096] {
                let (near, far) = (a.qp(qp_type), b.qp(qp_type));
                connect_with((&a, &near), (&b, &far), with_mtu(mtu));
                for size in SIZES {
                    let (from, to) = (a.memory.segment(3..3 + size), b.memory.remote(5));
                    for (work, sent, received, immediate) in [
                        (Work::send(2, from), CompletionType::Send, CompletionType::Recv, None),
                        (
                            Work::send_with_immediate(2, from, 0x0102_0304),
                            CompletionType::Send,
                            CompletionType::Recv,
                            Some(0x0102_0304),
                        ),
                        (
                            Work::write_with_immediate(2, from, to, 0),
                            CompletionType::RdmaWrite,
                            CompletionType::RecvRdmaWrite,
                            Some(0),
                        ),
                    ] {
                        assert_moves(&a, &b, size, || {
                            far.post_recv(1, b.memory.segment(5..)).unwrap();
                            near.post(work).unwrap();
                            assert_eq!(a.success(2).kind, sent);
                            let completion = b.success(1);
                            assert_eq!(
                                (completion.kind, completion.length, completion.immediate),
                                (received, size as u32, immediate)
                            );
                        });
                    }
                }
            }
        }
    });
}

#[test]
fn plain_writes_and_reads_of_every_size_leave_the_peer_unaware() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        for mtu in [Mtu::Bytes256, Mtu::Bytes4096] {
            let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
            connect_with((&a, &near), (&b, &far), with_mtu(mtu));
            far.post_recv(9, &[]).unwrap();
            for size in SIZES {
                assert_moves(&a, &b, size, || {
                    near.post(Work::write(1, a.memory.segment(3..3 + size), b.memory.remote(5)))
                        .unwrap();
                    assert_eq!(a.success(1).kind, CompletionType::RdmaWrite);
                });
                assert_moves(&b, &a, size, || {
                    near.post(Work::read(2, a.memory.segment(5..5 + size), b.memory.remote(3)))
                        .unwrap();
                    let completion = a.success(2);
                    assert_eq!(
                        (completion.kind, completion.length),
                        (CompletionType::RdmaRead, size as u32)
                    );
                });
            }
        }
        b.assert_quiet();
    });
}

#[test]
fn lists_gather_and_scatter_across_packets() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), with_mtu(Mtu::Bytes256));
        let source = pattern(1, 4000);
        a.memory.write(0, &source);
        let message = [&source[3000..3301], &source[10..11], &source[500..1200]].concat();
        far.post_recv(1, &[900..1000, 0..1, 7..7, 2000..4000].map(|range| b.memory.segment(range)))
            .unwrap();
        near.post(Work::send(
            2,
            &[3000..3301, 10..11, 40..40, 500..1200].map(|range| a.memory.segment(range)),
        ))
        .unwrap();
        assert_eq!((a.success(2).wr_id, b.success(1).length), (2, 1002));
        assert_eq!(
            [900..1000, 0..1, 2000..2901].map(|range| b.memory.to_vec(range)).concat(),
            message
        );

        near.post(Work::read(
            3,
            &[9000..9300, 8000..8601].map(|range| a.memory.segment(range)),
            b.memory.remote(2000),
        ))
        .unwrap();
        a.success(3);
        assert_eq!(
            [9000..9300, 8000..8601].map(|range| a.memory.to_vec(range)).concat(),
            message[101..]
        );
    });
}

#[test]
fn inline_data_is_copied_when_it_is_posted() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        // With no receive posted, the send cannot end before its source has changed.
        let mut text = *b"first";
        near.post(Work::send(1, Payload::Inline(&text))).unwrap();
        text.copy_from_slice(b"later");
        near.post(Work::write(2, Payload::Inline(&text), b.memory.remote(5))).unwrap();
        far.post_recv(3, b.memory.segment(..5)).unwrap();
        assert_eq!((a.success(1).wr_id, a.success(2).wr_id, b.success(3).length), (1, 2, 5));
        assert_eq!(b.memory.to_vec(..10), b"firstlater");

        let limit = near.query().unwrap().create.sq_max_inline as usize;
        assert!(near.post(Work::send(4, Payload::Inline(&vec![0; limit + 1]))).is_err());
        assert!(near.post(Work::read(5, Payload::Inline(&text), b.memory.remote(0))).is_err());
    });
}

#[test]
fn atomics_return_the_old_value() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        let (old, counter) = (a.memory.segment(..8), b.memory.remote(64));
        let run = |work, kind| {
            near.post(work).unwrap();
            assert_eq!(a.success(1).kind, kind);
            [a.memory.to_vec(..8), b.memory.to_vec(64..72)]
                .map(|bytes| u64::from_ne_bytes(bytes.try_into().unwrap()))
        };
        assert_eq!(
            run(Work::fetch_add(1, old, counter, 0x1FF), CompletionType::FetchAdd),
            [0, 0x1FF]
        );
        assert_eq!(
            run(Work::compare_swap(1, old, counter, 0x200, 7), CompletionType::CompareSwap),
            [0x1FF, 0x1FF]
        );
        assert_eq!(
            run(Work::compare_swap(1, old, counter, 0x1FF, u64::MAX), CompletionType::CompareSwap),
            [0x1FF, u64::MAX]
        );
        assert_eq!(
            run(Work::fetch_add(1, old, counter, 3), CompletionType::FetchAdd),
            [u64::MAX, 2]
        );
    });
}

#[test]
fn atomics_from_several_threads_lose_no_update() {
    on_each_adapter(|bed| {
        let target = Node::last(bed.instance());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let node = Node::first(bed.instance());
                    let (near, _far) = connect(&node, &target);
                    for id in 0..500 {
                        near.post(Work::fetch_add(
                            id,
                            node.memory.segment(..8),
                            target.memory.remote(0),
                            1,
                        ))
                        .unwrap();
                        node.success(id);
                    }
                });
            }
        });
        assert_eq!(target.memory.to_vec(..8), 2000_u64.to_ne_bytes());
    });
}

#[test]
fn a_fenced_request_sees_what_the_reads_before_it_brought() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        let data = pattern(1, MEMORY_SIZE / 2);
        b.memory.write(0, &data);
        // There are more reads than may be outstanding, so some must wait their turn.
        let piece = data.len() / 16;
        let read = |index| {
            Work::read(
                index as u64,
                a.memory.segment(index * piece..(index + 1) * piece),
                b.memory.remote(index * piece),
            )
        };
        let mut list: Vec<_> = (0..16).map(read).collect();
        list.push(
            Work::write(16, a.memory.segment(..data.len()), b.memory.remote(data.len())).fenced(),
        );
        near.post_all(&list).unwrap();
        for id in 0..=16 {
            a.success(id);
        }
        assert!(b.memory.to_vec(data.len()..) == data);
    });
}

#[test]
fn an_unsignaled_request_completes_in_silence_and_frees_its_slot() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let quiet = a.pd.qp(QpType::ReliableConnected, &a.cq).depth(4, 1);
        let write = |id| Work::write(id, a.memory.segment(..8), b.memory.remote(0));
        for (near, expected) in [(quiet, 4..5), (quiet.signal_all(), 1..5)] {
            let (near, far) = (near.create().unwrap(), b.qp(QpType::ReliableConnected));
            connect_with((&a, &near), (&b, &far), |connection| connection);
            for _ in 0..50 {
                near.post_all(&[
                    write(1).unsignaled(),
                    write(2).unsignaled(),
                    write(3).unsignaled(),
                    write(4),
                ])
                .unwrap();
                assert!(expected.clone().all(|id| a.success(id).wr_id == id));
            }
            a.assert_quiet();
        }
    });
}

#[test]
fn sequence_numbers_wrap_in_the_middle_of_a_message() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let near_the_end = |connection: Connection| {
            let at_end = |endpoint| Endpoint { psn: 0xFF_FFFD, mtu: Mtu::Bytes256, ..endpoint };
            Connection {
                local: at_end(connection.local),
                remote: at_end(connection.remote),
                ..connection
            }
        };
        let (near, far) = (a.qp(QpType::ReliableConnected), b.qp(QpType::ReliableConnected));
        connect_with((&a, &near), (&b, &far), near_the_end);
        assert_moves(&a, &b, 2560, || {
            near.post(Work::write(1, a.memory.segment(3..2563), b.memory.remote(5))).unwrap();
            a.success(1);
        });
        assert_moves(&a, &b, 2560, || {
            far.post(Work::read(2, b.memory.segment(5..2565), a.memory.remote(3))).unwrap();
            b.success(2);
        });
        assert_eq!(
            [&near, &far].map(|qp| qp.query().unwrap()).map(|attr| (attr.sq_psn, attr.rq_psn)),
            [(7, 7); 2]
        );
    });
}

#[test]
fn adapters_share_one_switch() {
    let bed = Bed::with(|config| config.dword("SoftAdapters", 3).dword("SoftPorts", 1));
    let (a, b) = bed.nodes();
    assert_ne!(a.adapter.guid(), b.adapter.guid());
    assert_eq!(b.adapter.query().unwrap().ports.len(), 1);
    let (near, _far) = connect(&a, &b);
    let (from, to) = (
        a.pd.register(8 << 20, ibal::Access::empty()).unwrap(),
        b.pd.register(8 << 20, system_tests::ALL_ACCESS).unwrap(),
    );
    from.write((8 << 20) - 3, b"end");
    near.post(Work::write(1, from.segment(..), to.remote(0))).unwrap();
    a.success(1);
    assert_eq!(to.to_vec((8 << 20) - 3..), b"end");
}
