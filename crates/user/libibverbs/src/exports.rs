//! Every symbol of Debian's two libraries, in its version. Programs bind at load, so those that are not offered exist too.
//!
//! Each is a jump to its function, since Rust cannot give a function's own symbol a version.

use crate::call::{self, Failure, Result};
use crate::cm::addrinfo::*;
use crate::cm::binding::*;
use crate::cm::channel::*;
use crate::cm::connection::*;
use crate::cm::devices::*;
use crate::cm::endpoint::*;
use crate::cm::id::*;
use crate::cm::multicast::*;
use crate::cm::queues::*;
use crate::pointer::free;
use crate::verbs::address::*;
use crate::verbs::attributes::*;
use crate::verbs::context::*;
use crate::verbs::cq::*;
use crate::verbs::device::*;
use crate::verbs::memory::*;
use crate::verbs::modify::*;
use crate::verbs::names::*;
use crate::verbs::pd::*;
use crate::verbs::qp::*;
use crate::verbs::srq::*;

macro_rules! export {
    ($version:literal, $name:ident) => {
        export!($version, $name, $name);
    };
    ($version:literal, $name:ident, $function:path) => {
        #[cfg(not(windows))]
        std::arch::global_asm!(
            ".pushsection .text",
            concat!(".globl ibbus_", stringify!($name)),
            concat!(".type ibbus_", stringify!($name), ", @function"),
            concat!("ibbus_", stringify!($name), ": jmp {}"),
            concat!(".symver ibbus_", stringify!($name), ", ", stringify!($name), "@@", $version),
            ".popsection",
            sym $function,
        );
        #[cfg(windows)]
        const _: () = {
            // SAFETY: a jump leaves the arguments and the return address as they are, and no other symbol has the name.
            #[unsafe(naked)]
            #[unsafe(export_name = stringify!($name))]
            extern "C" fn jump() {
                std::arch::naked_asm!("jmp {}", sym $function)
            }
        };
    };
}

macro_rules! address {
    ($function:path $(, $name:ident)?) => {
        $function as *const ()
    };
}

/// `name = function` exports that function under another name.
macro_rules! exports {
    ($($version:literal { $($name:ident $(= $function:path)?),* $(,)? })*) => {
        $($(export!($version, $name $(, $function)?);)*)*

        /// The name and the address of each function that is offered, for tests that link the library into themselves.
        pub fn offered() -> Vec<(&'static str, *const ())> {
            vec![$($((stringify!($name), address!($($function,)? $name)),)*)*]
        }
    };
}

/// Each fails with `EOPNOTSUPP`, in the form that `$report` gives it.
macro_rules! not_offered {
    ($($version:literal $report:ident $result:ty { $($name:ident),* $(,)? })*) => {
        $($(
            extern "C" fn $name() -> $result {
                $report(stringify!($name))
            }
            export!($version, $name);
        )*)*
    };
}

fn refusal() -> Result<()> {
    Err(Failure::not_offered("this call"))
}

fn as_errno(function: &str) -> i32 {
    call::errno(function, refusal)
}

fn as_minus_one(function: &str) -> isize {
    call::minus_one(function, refusal) as isize
}

fn as_null(function: &str) -> usize {
    _ = call::run(function, refusal);
    0
}

extern "C" fn zero() -> i32 {
    0
}

exports! {
    "IBVERBS_1.0" {
        ibv_create_comp_channel, ibv_destroy_comp_channel, ibv_get_sysfs_path, ibv_read_sysfs_file, ibv_rate_to_mult,
        mult_to_ibv_rate,
    }
    "IBVERBS_1.1" {
        ibv_get_device_list, ibv_free_device_list = free, ibv_get_device_name, ibv_get_device_guid, ibv_open_device,
        ibv_close_device, ibv_get_async_event, ibv_ack_async_event, ibv_query_device, ibv_query_port, ibv_query_gid,
        ibv_query_pkey, ibv_alloc_pd, ibv_dealloc_pd, ibv_reg_mr, ibv_rereg_mr, ibv_dereg_mr, ibv_create_cq, ibv_resize_cq,
        ibv_destroy_cq, ibv_get_cq_event, ibv_ack_cq_events, ibv_create_srq, ibv_modify_srq, ibv_query_srq,
        ibv_destroy_srq, ibv_create_qp, ibv_query_qp, ibv_modify_qp, ibv_destroy_qp, ibv_create_ah, ibv_init_ah_from_wc,
        ibv_create_ah_from_wc, ibv_destroy_ah, ibv_attach_mcast, ibv_detach_mcast, ibv_wc_status_str, ibv_event_type_str,
        ibv_node_type_str, ibv_port_state_str, ibv_rate_to_mbps, mbps_to_ibv_rate,
        // See `ibv_is_fork_initialized`.
        ibv_fork_init = zero, ibv_dontfork_range = zero, ibv_dofork_range = zero,
    }
    "IBVERBS_1.5" { ibv_get_pkey_index }
    "IBVERBS_1.6" { ibv_qp_to_qp_ex }
    "IBVERBS_1.7" { ibv_reg_mr_iova = ibv_reg_mr_iova2 }
    "IBVERBS_1.8" { ibv_reg_mr_iova2 }
    "IBVERBS_1.9" { ibv_get_device_index }
    "IBVERBS_1.11" { _ibv_query_gid_ex, _ibv_query_gid_table }
    "IBVERBS_1.13" { ibv_is_fork_initialized }
    // Only a message's last byte has its place in the order.
    "IBVERBS_1.14" { ibv_query_qp_data_in_order = zero }
    // A vendor's library registers when it is loaded, and has no device here. Its log is off, as by default.
    "IBVERBS_PRIVATE_34" { ibv_query_gid_type, verbs_register_driver_34 = zero, __verbs_log = zero }
    "RDMACM_1.0" {
        rdma_create_event_channel, rdma_destroy_event_channel, rdma_get_cm_event, rdma_ack_cm_event, rdma_event_str,
        rdma_create_id, rdma_destroy_id, rdma_migrate_id, rdma_set_option, rdma_get_src_port, rdma_get_dst_port,
        rdma_bind_addr, rdma_listen, rdma_resolve_addr, rdma_resolve_route, rdma_create_qp, rdma_create_qp_ex,
        rdma_destroy_qp, rdma_create_srq, rdma_create_srq_ex, rdma_destroy_srq, rdma_connect, rdma_accept, rdma_reject,
        rdma_notify, rdma_disconnect, rdma_join_multicast, rdma_leave_multicast, rdma_get_devices, rdma_free_devices = free,
        rdma_getaddrinfo, rdma_freeaddrinfo, rdma_create_ep, rdma_destroy_ep, rdma_get_request,
    }
    "RDMACM_1.1" { rdma_join_multicast_ex }
    "RDMACM_1.2" { rdma_establish, rdma_init_qp_attr }
}

not_offered! {
    "IBVERBS_1.0" as_errno i32 { ibv_copy_path_rec_from_kern, ibv_copy_path_rec_to_kern, ibv_copy_qp_attr_from_kern }
    "IBVERBS_1.1" as_errno i32 { ibv_copy_ah_attr_from_kern, ibv_resolve_eth_l2_from_gid }
    "IBVERBS_1.10" as_errno i32 { ibv_query_ece, ibv_set_ece, ibv_unimport_mr, ibv_unimport_pd }
    "IBVERBS_1.10" as_null usize { ibv_import_device, ibv_import_mr, ibv_import_pd }
    "IBVERBS_1.12" as_null usize { ibv_reg_dmabuf_mr }
    "IBVERBS_1.13" as_null usize { ibv_import_dm, ibv_unimport_dm }
    "RDMACM_1.3" as_minus_one isize { rdma_get_remote_ece, rdma_set_local_ece, rdma_reject_ece }
}

// rsockets, and what vendors' libraries import.
#[cfg(not(windows))]
not_offered! {
    "RDMACM_1.0" as_minus_one isize {
        raccept, rbind, rclose, rconnect, rfcntl, rgetpeername, rgetsockname, rgetsockopt, riomap, riounmap, riowrite,
        rlisten, rpoll, rread, rreadv, rrecv, rrecvfrom, rrecvmsg, rselect, rsend, rsendmsg, rsendto, rsetsockopt,
        rshutdown, rsocket, rwrite, rwritev,
    }
    "IBVERBS_PRIVATE_34" as_null usize { _verbs_init_and_alloc_context, verbs_open_device }
    "IBVERBS_PRIVATE_34" as_minus_one isize { ibv_read_ibdev_sysfs_file }
    "IBVERBS_PRIVATE_34" as_errno i32 {
        __ioctl_final_num_attrs, execute_ioctl, ibv_cmd_advise_mr, ibv_cmd_alloc_dm, ibv_cmd_alloc_mw,
        ibv_cmd_alloc_pd, ibv_cmd_attach_mcast, ibv_cmd_close_xrcd, ibv_cmd_create_ah, ibv_cmd_create_counters,
        ibv_cmd_create_cq, ibv_cmd_create_cq_ex, ibv_cmd_create_flow, ibv_cmd_create_flow_action_esp, ibv_cmd_create_qp,
        ibv_cmd_create_qp_ex, ibv_cmd_create_qp_ex2, ibv_cmd_create_rwq_ind_table, ibv_cmd_create_srq,
        ibv_cmd_create_srq_ex, ibv_cmd_create_wq, ibv_cmd_dealloc_mw, ibv_cmd_dealloc_pd, ibv_cmd_dereg_mr,
        ibv_cmd_destroy_ah, ibv_cmd_destroy_counters, ibv_cmd_destroy_cq, ibv_cmd_destroy_flow,
        ibv_cmd_destroy_flow_action, ibv_cmd_destroy_qp, ibv_cmd_destroy_rwq_ind_table, ibv_cmd_destroy_srq,
        ibv_cmd_destroy_wq, ibv_cmd_detach_mcast, ibv_cmd_free_dm, ibv_cmd_get_context, ibv_cmd_modify_cq,
        ibv_cmd_modify_flow_action_esp, ibv_cmd_modify_qp, ibv_cmd_modify_qp_ex, ibv_cmd_modify_srq, ibv_cmd_modify_wq,
        ibv_cmd_open_qp, ibv_cmd_open_xrcd, ibv_cmd_poll_cq, ibv_cmd_post_recv, ibv_cmd_post_send,
        ibv_cmd_post_srq_recv, ibv_cmd_query_context, ibv_cmd_query_device_any, ibv_cmd_query_mr, ibv_cmd_query_port,
        ibv_cmd_query_qp, ibv_cmd_query_srq, ibv_cmd_read_counters, ibv_cmd_reg_dm_mr, ibv_cmd_reg_dmabuf_mr,
        ibv_cmd_reg_mr, ibv_cmd_req_notify_cq, ibv_cmd_rereg_mr, ibv_cmd_resize_cq, verbs_init_cq, verbs_set_ops,
        verbs_uninit_context,
    }
}

// Their one variable.
#[cfg(not(windows))]
std::arch::global_asm!(
    ".pushsection .bss",
    ".globl ibbus_disassociate",
    ".type ibbus_disassociate, @object",
    ".size ibbus_disassociate, 1",
    "ibbus_disassociate: .zero 1",
    ".symver ibbus_disassociate, verbs_allow_disassociate_destroy@@IBVERBS_PRIVATE_34",
    ".popsection",
);
