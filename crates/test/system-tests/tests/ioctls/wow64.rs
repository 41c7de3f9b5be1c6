//! Requests of 32-bit programs. Only POST_SEND is laid out differently.

use ibal::{Access, CompletionStatus, QpType, Status};
use ibal_abi::raw;
use ibal_abi::request::*;
use system_tests::posting::{loop_back, piece, post, receive, take};
use system_tests::{Bed, pattern};

/// `ib_send_wr_t` on x86, in 32-bit words: id, two pointers, count, type, options, immediate data, union.
fn narrow(wr_id: u32, wr_type: u32, send_opt: u32, union: &[u32]) -> [u32; 18] {
    let mut words = [0xDEAD_0000; 18];
    words[..8].copy_from_slice(&[wr_id, 0, 0xBAD, 0xBAD, 1, wr_type, send_opt, 7_u32.to_be()]);
    words[8..][..union.len()].copy_from_slice(union);
    words
}

#[test]
fn sends_writes_and_atomics_of_a_32_bit_program_do_what_those_of_a_64_bit_one_do() {
    let bed = Bed::boot();
    let outcomes = [false, true].map(|is_32_bit| {
        let client = bed.client();
        let o = client.objects();
        let access_ctrl = (Access::LOCAL_WRITE | Access::RDMA_WRITE | Access::ATOMIC).bits();
        let mem_create = raw::MrCreate {
            vaddr: o.segment.vaddr,
            length: 4096,
            access_ctrl,
            ..Default::default()
        };
        let rkey = client.verb::<RegMr>(&RegMrIn { h_pd: o.h_pd, mem_create }).unwrap().rkey;
        loop_back(&bed, &client, o.h_qp);
        o.memory.write(0, &pattern(1, 64));
        assert_eq!(
            post::<PostRecv, _>(&client, o.h_qp, &[receive(9, 1)], &[piece(&o, 64, 16)]).0,
            Ok(())
        );

        let remote = |offset| {
            let address = o.segment.vaddr + offset;
            [address as u32, (address >> 32) as u32, rkey.get().to_be(), 0, 0, 5_u32.to_be(), 0, 0]
        };
        let requests =
            [narrow(1, 0, 1, &[]), narrow(2, 1, 0, &remote(80)), narrow(3, 4, 0, &remote(96))];
        let segments = [piece(&o, 0, 16), piece(&o, 16, 16), piece(&o, 104, 8)];
        // On x64, each of the two pointers takes a word more, and so does the end of the union.
        let wide = requests.map(|r| [&r[..3], &[0, r[3], 0], &r[4..], &[0; 2]].concat());
        let wide = wide.map(|words| <[u32; 22]>::try_from(words).unwrap());
        if is_32_bit {
            client.process.become_32_bit();
            assert_eq!(post::<PostSend, _>(&client, o.h_qp, &requests, &segments), (Ok(()), 0));
        } else {
            assert_eq!(post::<PostSend, _>(&client, o.h_qp, &wide, &segments), (Ok(()), 0));
        }
        let mut completions = take(&client, o.h_cq, 4);
        completions.sort_by_key(|done| done.wr_id);
        assert!(completions.iter().all(|done| done.status == CompletionStatus::Success));
        assert_eq!(completions[3].immediate, Some(7));
        let memory = o.memory.read(0, 128);
        assert_eq!(memory[64..96], pattern(1, 32));
        assert_ne!(memory[96..104], [0; 8]);
        (
            Vec::from_iter(completions.iter().map(|done| (done.wr_id, done.kind, done.length))),
            memory,
        )
    });
    assert_eq!(outcomes[0], outcomes[1]);
}

#[test]
fn a_32_bit_program_names_an_address_vector_by_half_of_its_handle() {
    let bed = Bed::boot();
    let client = bed.client();
    client.process.become_32_bit();
    let o = client.objects();
    let created = client.verb::<CreateQp>(&o.qp_request(QpType::UnreliableDatagram)).unwrap();
    loop_back(&bed, &client, created.h_qp);
    let lid = bed.nodes().0.port.attr.lid;
    let attr = raw::AvAttr { port_num: 1, dlid: lid.into(), ..Default::default() };
    client.verb::<ModifyAv>(&ModifyAvIn { h_av: o.h_av, attr, ..Default::default() }).unwrap();
    let send = |handle: u64| {
        let request =
            narrow(1, 0, 1, &[handle as u32, created.attr.num.get().to_be(), 0, 0xBAD, 0]);
        post::<PostSend, _>(&client, created.h_qp, &[request], &[piece(&o, 0, 8)]).0
    };
    assert_eq!(
        post::<PostRecv, _>(&client, created.h_qp, &[receive(2, 1)], &[o.segment]).0,
        Ok(())
    );
    assert_eq!(send(o.h_av), Ok(()));
    let received = take(&client, o.h_cq, 2).into_iter().find(|done| done.wr_id == 2).unwrap();
    assert_eq!((received.length, received.immediate), (40 + 8, Some(7)));

    assert_eq!(client.end::<DestroyAv>(o.h_av), Ok(()));
    for handle in [0, o.h_av, o.h_pd] {
        assert_eq!(send(handle), Err(Status::InvalidAvHandle));
    }
}
