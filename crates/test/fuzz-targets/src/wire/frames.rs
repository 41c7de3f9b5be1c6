//! Packets that are nearly right for a QP of the victim.

use host_rig::direct::QKEY;
use iba::packet::{
    Aeth, AtomicEth, Bth, Grh, Headers, Lrh, MULTICAST_QP, Nak, Opcode, Operation, Psn, Reth,
    Syndrome, Transport,
};
use verbs::QpType;

use super::link::Addresses;
use super::victim::{PEER_QP, Victim, length};
use crate::input::Input;

const SYNDROMES: [Syndrome; 8] = [
    Syndrome::Ack,
    Syndrome::Ack,
    Syndrome::Ack,
    Syndrome::ReceiverNotReady(1),
    Syndrome::Nak(Nak::Sequence),
    Syndrome::Nak(Nak::InvalidRequest),
    Syndrome::Nak(Nak::RemoteAccess),
    Syndrome::Nak(Nak::RemoteOperation),
];

/// The bytes of a packet for the QP at `index`, in which a few words may then be overwritten. `answer` is the operation
/// and the length of the response that the QP waits for, if the packet is to be that. Also says whether it is for
/// the group.
pub fn build(
    victim: &Victim<'_>,
    index: usize,
    answer: Option<(Operation, u32)>,
    input: &mut Input,
) -> (Vec<u8>, bool) {
    let qp = victim.query(index);
    let (service, operation) = match qp.create.qp_type {
        QpType::ReliableConnected => (Transport::RC, input.below(0x18)),
        QpType::UnreliableConnected => (Transport::UC, input.below(0x0c)),
        _ => (Transport::UD, Operation::SEND_ONLY.0 + input.below(2)),
    };
    let (operation, size) = answer.unwrap_or_else(|| (Operation(operation), length(input)));
    let is_multicast = service == Transport::UD && input.one_in(2);
    let Addresses { victim: own, peer, group } = victim.addresses;
    let (to, number) = if is_multicast { (group, MULTICAST_QP) } else { (own, qp.number) };
    let awaited = if operation.is_response() { qp.sq_psn.wrapping_sub(1) } else { qp.rq_psn };
    let psn = Psn::new(awaited.wrapping_add_signed(input.pick(&[0, 0, 0, 0, 0, 1, -1, -2, -3])));
    let rkey = input.pick(&victim.rkeys);
    // Every region has the same addresses.
    let address = victim.open.region.address + u64::from(input.mostly(0));
    let mut headers = Headers {
        lrh: Lrh::new(to.lid, peer.lid, 0, is_multicast || input.one_in(4)),
        grh: Grh::new(peer.gid, to.gid),
        bth: Bth::new(Opcode::new(service, operation), u16::MAX, number, psn),
        reth: Reth {
            address: address.into(),
            rkey: rkey.into(),
            length: if input.one_in(2) { length(input) } else { size }.into(),
        },
        atomic: AtomicEth {
            address: address.into(),
            rkey: rkey.into(),
            swap_or_add: 1.into(),
            compare: 0.into(),
        },
        aeth: Aeth::new(input.pick(&SYNDROMES), 0),
        ieth: rkey.into(),
        ..Headers::default()
    };
    headers.bth.set_ack_request(input.below(2));
    headers.deth.qkey.set(QKEY);
    headers.deth.set_source_qp(PEER_QP);
    let payload = vec![0xee; if operation.has_payload() { size as usize } else { 0 }];
    headers.set_payload_size(payload.len());

    let (mut bytes, header_bytes) = victim.link.encode(&headers, &payload);
    let keys = victim.rkeys.map(|key| u64::from(key.swap_bytes()));
    for edit in input.edits(&keys) {
        edit.apply(&mut bytes[..header_bytes]);
    }
    // Edits may announce a GRH that does not fit. Then, and now and again, the checksums stay wrong.
    if !input.one_in(32) {
        victim.link.seal(&mut bytes, is_multicast);
    }
    (bytes, is_multicast)
}
