//! Memory that the program owns.
#![allow(unsafe_code)]

use std::sync::Arc;

use ibal::{Access, Buffer, CompletionStatus, OwnedBuffer, RegionChange, RemoteAddress, Work};
use lower_hca::Misbehaviour::Refuse;
use system_tests::{ALL_ACCESS, Bed, Node, connect, on_each_adapter, pattern};

#[test]
fn a_vector_is_filled_in_place_and_given_back() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, _far) = connect(&a, &b);
        let (data, empty) = (pattern(1, 10_001), vec![0_u8; 10_004]);
        let address = empty.as_ptr();
        let (from, to) =
            (OwnedBuffer::new(data.clone().into_boxed_slice()), OwnedBuffer::new(empty));
        let source = a.pd.register_buffer(&from, Access::empty()).unwrap();
        let target = b.pd.register_buffer(&to, ALL_ACCESS).unwrap();
        let remote = RemoteAddress::from_bytes(&target.remote(0).to_bytes()).unwrap();
        near.post(Work::write(1, source.segment(..), remote.offset(3))).unwrap();
        a.success(1);

        drop(target);
        let filled = to.into_inner().unwrap();
        assert_eq!((filled.as_ptr(), &filled[3..]), (address, &data[..]));
        near.post(Work::write(2, source.segment(..), remote)).unwrap();
        a.expect(2, CompletionStatus::RemAccessErr);
        assert_eq!(filled[3..], data);
    });
}

#[test]
fn words_take_atomic_operations() {
    let bed = Bed::boot();
    let (a, b) = bed.nodes();
    let (near, _far) = connect(&a, &b);
    let counters = OwnedBuffer::new([5_u64, 40]);
    let region = b.pd.register_buffer(&counters, ALL_ACCESS).unwrap();
    near.post(Work::fetch_add(1, a.memory.segment(..8), region.remote(8), 2)).unwrap();
    a.success(1);
    drop(region);
    assert_eq!(counters.into_inner().unwrap(), [5, 42]);
}

#[test]
fn memory_is_not_given_back_while_anything_can_reach_it() {
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (_near, far) = connect(&a, &b);
        let buffer = OwnedBuffer::new(vec![7_u8; 100]);
        let register = |buffer: &Buffer| b.pd.register_buffer(buffer, ALL_ACCESS).unwrap();

        let clone = Buffer::clone(&buffer);
        let buffer = buffer.into_inner().unwrap_err();
        drop(clone);

        let shared = b.pd.register_shared(&register(&buffer), ALL_ACCESS).unwrap();
        let buffer = buffer.into_inner().unwrap_err();
        drop(shared);

        let window = b.pd.create_mw().unwrap();
        let region = register(&buffer);
        far.bind(1, &window, &region, .., Access::RDMA_WRITE).unwrap();
        b.success(1);
        drop(region);
        let buffer = buffer.into_inner().unwrap_err();
        drop(window);

        let mut region = register(&buffer);
        let buffer = buffer.into_inner().unwrap_err();
        region
            .reregister(RegionChange { buffer: Some(&b.memory), ..RegionChange::default() })
            .unwrap();
        assert_eq!(buffer.into_inner().unwrap(), [7; 100]);
    });
}

#[test]
fn memory_stays_with_an_adapter_that_refuses_to_let_go() {
    let bed = Bed::filter();
    let (Node { adapter, .. }, hca) = (Node::first(bed.instance()), bed.lower().unwrap());
    let (pd, buffer) = (adapter.alloc_pd().unwrap(), OwnedBuffer::new(vec![7_u8; 100]));
    let region = pd.register_buffer(&buffer, ALL_ACCESS).unwrap();
    hca.misbehave(&[Refuse("deregister_mr", ibal::Status::Error)]);
    drop(region);
    let buffer = buffer.into_inner().unwrap_err();
    hca.misbehave(&[]);
    drop(pd);
    assert_eq!(buffer.into_inner().unwrap(), [7; 100]);
}

#[test]
fn a_refused_registration_leaves_the_memory_with_the_program() {
    let bed = Bed::boot();
    let node = Node::first(bed.instance());
    let buffer = OwnedBuffer::new(vec![7_u8; 100]);
    assert!(node.pd.register_buffer(&buffer, Access::RDMA_WRITE).is_err());
    assert_eq!(buffer.into_inner().unwrap(), [7; 100]);
}

#[test]
fn read_only_memory_is_sent_and_received_bytes_are_used_in_place() {
    static GREETING: &[u8] = b"constant data";
    on_each_adapter(|bed| {
        let (a, b) = bed.nodes();
        let (near, far) = connect(&a, &b);
        let owner = Arc::new(());
        // SAFETY: the bytes are static, and neither this test nor the region writes them.
        let constant = unsafe {
            Buffer::from_raw_parts(std::ptr::from_ref(GREETING).cast_mut(), owner.clone())
        };
        let source = a.pd.register_buffer(&constant, Access::empty()).unwrap();
        drop(constant);
        // SAFETY: nothing is posted, and the peer has no key.
        unsafe { b.memory.slice_mut(1..3) }.copy_from_slice(b"> ");
        far.post_recv(1, b.memory.segment(3..)).unwrap();
        near.post(Work::send(2, source.segment(..))).unwrap();
        let length = b.success(1).length as usize;
        // SAFETY: the receive has completed.
        assert_eq!(unsafe { b.memory.slice(1..3 + length) }, b"> constant data");

        a.success(2);
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(source);
        assert_eq!(Arc::strong_count(&owner), 1);
    });
}
