//! Work requests and completions.

use crate::{Be16, Be32, Be64, layout};

// The bits of `recv_opt`, in a completion and in a MAD element.
pub(crate) const RECV_OPT_IMMEDIATE: u32 = 1 << 0;
pub(crate) const RECV_OPT_FORWARD: u32 = 1 << 1;
pub(crate) const RECV_OPT_GRH_VALID: u32 = 1 << 2;
/// Where the byte of `IB_RECV_OPT_CSUM_MASK` lies.
pub(crate) const RECV_OPT_CHECKSUM_SHIFT: u32 = 8;

layout! {
    /// `ib_local_ds_t`: a piece of registered memory. Programs copy `lkey` unchanged from the
    /// registration's output, so it has the same byte order here.
    pub struct LocalDs[16] {
        0 vaddr: u64,
        8 length: u32,
        12 lkey: Be32,
    }

    /// `ib_send_wr_t` as 64-bit callers lay it out. `target` is a [`SendWrUd`] on a datagram queue
    /// pair, and a [`SendWrRemote`] for RDMA and atomic operations.
    pub struct SendWr[88] {
        0 wr_id: u64,
        8 p_next: u64,
        16 ds_array: u64,
        24 num_ds: u32,
        28 wr_type: u32,
        32 send_opt: u32,
        36 immediate_data: Be32,
        40 target: [u64; 6],
    }

    /// [`SendWr`] as a 32-bit program lays it out. No other structure of a request has unpadded pointers.
    pub struct SendWr32[72] {
        0 wr_id: u64,
        8 p_next: u32,
        12 ds_array: u32,
        16 num_ds: u32,
        20 wr_type: u32,
        24 send_opt: u32,
        28 immediate_data: Be32,
        /// A [`SendWrUd32`], or the start of a [`SendWrRemote`].
        32 target: [u64; 5],
    }

    /// [`SendWrUd`] as a 32-bit program lays it out.
    pub struct SendWrUd32[40] {
        /// The low half of the handle.
        0 h_av: u32,
        4 remote_qp: Be32,
        8 remote_qkey: Be32,
        12 rsvd: u32,
        16 pkey_index: u16,
        18 _pad18: [u8; 22],
    }

    /// [`SendWr::target`] for an unreliable datagram (`dgrm.ud`).
    pub struct SendWrUd[48] {
        0 h_av: u64,
        8 remote_qp: Be32,
        12 remote_qkey: Be32,
        16 rsvd: u64,
        24 pkey_index: u16,
        26 _pad26: [u8; 6],
        32 header: u64,
        40 hlen: u32,
        44 mss: u32,
    }

    /// [`SendWr::target`] for RDMA and atomic operations (`remote_ops`).
    pub struct SendWrRemote[48] {
        0 vaddr: u64,
        8 rkey: Be32,
        12 _pad12: [u8; 4],
        16 atomic1: Be64,
        24 atomic2: Be64,
        32 _pad32: [u8; 16],
    }

    /// `ib_recv_wr_t`.
    pub struct RecvWr[32] {
        0 p_next: u64,
        8 wr_id: u64,
        16 num_ds: u32,
        20 _pad20: [u8; 4],
        24 ds_array: u64,
    }

    /// `ib_bind_wr_t`.
    pub struct BindWr[48] {
        0 wr_id: u64,
        8 send_opt: u32,
        12 _pad12: [u8; 4],
        16 h_mr: u64,
        24 access_ctrl: u32,
        28 current_rkey: Be32,
        32 local_ds: LocalDs,
    }

    /// `ib_wc_t`, with the datagram form of `recv`, which the connected form is a prefix of.
    pub struct Wc[56] {
        0 p_next: u64,
        8 wr_id: u64,
        16 wc_type: u32,
        20 length: u32,
        24 vendor_specific: u64,
        32 status: u32,
        36 recv_opt: u32,
        40 immediate_data: Be32,
        44 remote_qp: Be32,
        48 pkey_index: u16,
        50 remote_lid: Be16,
        52 remote_sl: u8,
        53 path_bits: u8,
        54 _pad54: [u8; 2],
    }
}
