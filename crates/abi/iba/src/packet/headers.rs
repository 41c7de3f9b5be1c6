//! The layout of each header.

use super::{Opcode, Psn};
use crate::Gid;
use crate::wire::{Be16, Be32, Be64, bit_fields, layouts};

layouts! {
    /// The local route header.
    pub struct Lrh: 8 {
        lane_version: u8,
        level_next: u8,
        /// The LID that switches forward by. 0xC000 to 0xFFFE are multicast.
        pub dlid: Be16,
        length: Be16,
        /// The LID of the sending port, path bits included.
        pub slid: Be16,
    }

    /// The global route header.
    pub struct Grh: 40 {
        /// IPVer (6) in the top four bits, then [`Self::traffic_class`] and [`Self::flow_label`].
        pub version_class_flow: Be32,
        /// The bytes that follow, through the invariant CRC.
        pub payload_length: Be16,
        /// NxtHdr: 0x1B when a BTH follows.
        pub next_header: u8,
        /// Each router lowers it. With 0 or 1, the packet stays in its subnet.
        pub hop_limit: u8,
        /// A GID of the sending port.
        pub sgid: Gid,
        /// A GID of the destination port, or a multicast group's.
        pub dgid: Gid,
    }

    /// The base transport header.
    pub struct Bth: 12 {
        /// Decides which headers follow.
        pub opcode: Opcode,
        flags: u8,
        /// The partition in the low 15 bits. The top bit marks a full member.
        pub pkey: Be16,
        destination: Be32,
        sequence: Be32,
    }

    /// The datagram extended transport header.
    pub struct Deth: 8 {
        /// Must equal the receiving QP's Q_Key, or the datagram is dropped.
        pub qkey: Be32,
        source: Be32,
    }

    /// The RDMA extended transport header.
    pub struct Reth: 16 {
        /// The virtual address of the first byte, at the responder.
        pub address: Be64,
        /// The key of the responder's region or window.
        pub rkey: Be32,
        /// DMALen: the bytes of the whole transfer, not of this packet.
        pub length: Be32,
    }

    /// The atomic extended transport header.
    pub struct AtomicEth: 28 {
        /// The virtual address at the responder, a multiple of 8.
        pub address: Be64,
        /// The key of the responder's region or window.
        pub rkey: Be32,
        /// The value that CmpSwap stores or FetchAdd adds.
        pub swap_or_add: Be64,
        /// The value that CmpSwap expects. FetchAdd ignores it.
        pub compare: Be64,
    }

    /// The acknowledge extended transport header.
    pub struct Aeth: 4 {
        word: Be32,
    }
}

impl Lrh {
    pub(super) const NEXT_BTH: u8 = 2;
    pub(super) const NEXT_GRH: u8 = 3;

    /// A header on lane 0. `global` says that a GRH follows.
    #[inline]
    pub fn new(dlid: u16, slid: u16, service_level: u8, global: bool) -> Self {
        let mut lrh = Self { dlid: dlid.into(), slid: slid.into(), ..Self::default() };
        lrh.set_service_level(service_level);
        lrh.set_next_header(if global { Self::NEXT_GRH } else { Self::NEXT_BTH });
        lrh
    }

    /// Whether a GRH follows.
    #[inline]
    pub fn is_global(&self) -> bool {
        self.next_header() == Self::NEXT_GRH
    }

    bit_fields! {
        /// The virtual lane.
        lane, set_lane: u8 = lane_version[7:4];
        /// LVer, which is 0.
        link_version, set_link_version: u8 = lane_version[3:0];
        /// The service level.
        service_level, set_service_level: u8 = level_next[7:4];
        /// The kind of header that follows.
        next_header, set_next_header: u8 = level_next[1:0];
        /// The four-byte words from this header through the invariant CRC.
        packet_words, set_packet_words: u16 = length[10:0];
    }
}

impl Grh {
    pub(super) const IP_VERSION: u8 = 6;
    pub(super) const NEXT_BTH: u8 = 0x1b;

    /// A header that a BTH follows, with traffic class, flow label and hop limit 0.
    pub fn new(sgid: Gid, dgid: Gid) -> Self {
        let mut grh = Self { next_header: Self::NEXT_BTH, sgid, dgid, ..Self::default() };
        grh.set_ip_version(Self::IP_VERSION);
        grh
    }

    bit_fields! {
        /// IPVer, which is 6.
        ip_version, set_ip_version: u8 = version_class_flow[31:28];
        /// The traffic class.
        traffic_class, set_traffic_class: u8 = version_class_flow[27:20];
        /// The flow label.
        flow_label, set_flow_label: u32 = version_class_flow[19:0];
    }
}

impl Bth {
    /// A header with every flag clear.
    #[inline]
    pub fn new(opcode: Opcode, pkey: u16, destination_qp: u32, psn: Psn) -> Self {
        let mut bth =
            Self { opcode, pkey: pkey.into(), sequence: psn.get().into(), ..Self::default() };
        bth.set_destination_qp(destination_qp);
        bth
    }

    /// The packet sequence number.
    #[inline]
    pub fn psn(&self) -> Psn {
        Psn::new(self.sequence.get())
    }

    /// Replaces the packet sequence number.
    #[inline]
    pub fn set_psn(&mut self, psn: Psn) {
        self.sequence.set(self.sequence.get() & 0xff00_0000 | psn.get());
    }

    bit_fields! {
        /// 1 asks for a solicited event at the responder.
        solicited, set_solicited: u8 = flags[7:7];
        /// 1 says that the sender is in the Migrated state.
        migrated, set_migrated: u8 = flags[6:6];
        /// The bytes that pad the payload to a multiple of four.
        pad_count, set_pad_count: u8 = flags[5:4];
        /// TVer, which is 0.
        transport_version, set_transport_version: u8 = flags[3:0];
        /// The byte that the invariant CRC leaves out.
        variant_bits, set_variant_bits: u8 = destination[31:24];
        /// The QP that the packet is for.
        destination_qp, set_destination_qp: u32 = destination[23:0];
        /// 1 asks the responder to acknowledge this packet.
        ack_request, set_ack_request: u8 = sequence[31:31];
    }
}

impl Deth {
    bit_fields! {
        /// The QP that sent the datagram.
        source_qp, set_source_qp: u32 = source[23:0];
    }
}

/// What an acknowledgement says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Success, with no credit count.
    Ack,
    /// No receive was posted. Holds the five-bit code of the time to wait.
    ReceiverNotReady(u8),
    /// The request with this packet's PSN was not carried out.
    Nak(Nak),
}

/// Why a responder refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// A PSN was skipped. The requester sends again from the one that the NAK names.
    Sequence = 0,
    /// The opcode, length or alignment is not one that the responder's QP accepts.
    InvalidRequest = 1,
    /// The R_Key does not grant this access to this range.
    RemoteAccess = 2,
    /// The responder failed for a cause of its own, such as a bad receive buffer.
    RemoteOperation = 3,
}

impl Aeth {
    /// An acknowledgement from a responder that has finished `msn` requests.
    #[inline]
    pub fn new(syndrome: Syndrome, msn: u32) -> Self {
        let code = match syndrome {
            Syndrome::Ack => 0x1f,
            Syndrome::ReceiverNotReady(timer) => 0x20 | (timer & 0x1f),
            Syndrome::Nak(nak) => 0x60 | nak as u8,
        };
        Self { word: Be32::new(u32::from(code) << 24 | (msn & 0x00ff_ffff)) }
    }

    /// `None` for a reserved code.
    #[inline]
    pub fn syndrome(&self) -> Option<Syndrome> {
        match (self.word.get() >> 24) as u8 {
            0x00..=0x1f => Some(Syndrome::Ack),
            code @ 0x20..=0x3f => Some(Syndrome::ReceiverNotReady(code & 0x1f)),
            0x60 => Some(Syndrome::Nak(Nak::Sequence)),
            0x61 => Some(Syndrome::Nak(Nak::InvalidRequest)),
            0x62 => Some(Syndrome::Nak(Nak::RemoteAccess)),
            0x63 => Some(Syndrome::Nak(Nak::RemoteOperation)),
            _ => None,
        }
    }
}
