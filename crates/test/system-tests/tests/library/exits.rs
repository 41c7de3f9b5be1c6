//! A program that outlives one of its processes, as only the testbed allows.

use ibal::{Access, Instance, OwnedBuffer, QpType};
use system_tests::{Bed, Node};

#[test]
fn the_objects_of_a_killed_process_give_back_their_memory() {
    let bed = Bed::boot();
    let process = bed.process();
    let node = Node::first(Instance::open_in(&process).unwrap());
    let buffer = OwnedBuffer::new(vec![0_u8; 4096]);
    let region = node.pd.register_buffer(&buffer, Access::LOCAL_WRITE).unwrap();
    let qp = node.qp(QpType::UnreliableDatagram);
    process.exit();
    drop((node, qp, region));
    assert!(buffer.into_inner().is_ok());
}
