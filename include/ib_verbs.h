/* The structures of the verbs and of PnP, for ib_al_ifc.h. */

#ifndef IB_VERBS_H
#define IB_VERBS_H

#include "ib_constants.h"

#pragma pack(push, 1)
typedef union {
    uint8_t raw[16];
    struct {
        ib_net64_t prefix, interface_id;
    } unicast;
} ib_gid_t;

typedef struct {
    ib_net32_t ver_class_flow;
    uint16_t resv1;
    uint8_t resv2, hop_limit;
    ib_gid_t src_gid, dest_gid;
} ib_grh_t;
#pragma pack(pop)

/* Adapters and ports */

typedef struct {
    boolean_t cm, snmp, dev_mgmt, vend, sm, sm_disable, qkey_ctr, pkey_ctr, notice, trap, apm, slmap;
    boolean_t pkey_nvram, mkey_nvram, sysguid, dr_notice, boot_mgmt, capm_notice, reinit, ledinfo;
    boolean_t port_active, ipd, pkey_switch_ext_port, bm, link_rtl, client_reregister;
} ib_port_cap_t;

typedef struct {
    ib_net64_t port_guid;
    uint8_t port_num, mtu;
    uint32_t transport;
    uint64_t max_msg_size;
    ib_net16_t lid;
    uint8_t lmc, active_width;
    uint16_t max_vls;
    ib_net16_t sm_lid;
    uint8_t sm_sl, link_state, init_type_reply, subnet_timeout;
    uint8_t active_speed, phys_state, ext_active_speed, link_encoding;
    ib_port_cap_t cap;
    uint16_t pkey_ctr, qkey_ctr, num_gids, num_pkeys;
    ib_gid_t *p_gid_table;
    ib_net16_t *p_pkey_table;
} ib_port_attr_t;

typedef struct {
    ib_port_cap_t cap;
    uint16_t pkey_ctr, qkey_ctr;
    uint8_t init_type;
    ib_net64_t system_image_guid;
} ib_port_attr_mod_t;

/* The head of a block of `size` bytes, which also holds all that it points to. */
typedef struct {
    ib_net64_t ca_guid;
    uint32_t vend_id;
    uint16_t dev_id, revision;
    uint64_t fw_ver;
    uint32_t size, max_qps, max_wrs, max_sges, max_rd_sges, max_cqs, max_cqes, max_pds, init_regions;
    uint64_t init_region_size;
    uint32_t init_windows;
    uint64_t max_addr_handles;
    uint32_t max_partitions, atomicity;
    uint8_t max_qp_resp_res, max_resp_res, max_qp_init_depth;
    uint32_t max_ipv6_qps, max_ether_qps, max_mcast_grps, max_mcast_qps, max_qps_per_mcast_grp;
    uint32_t max_fmr, max_map_per_fmr, max_srq, max_srq_wrs, max_srq_sges;
    uint32_t bf_reg_size, bf_regs_per_page, max_sq_desc_sz;
    uint8_t local_ack_delay;
    boolean_t bad_pkey_ctr_support, bad_qkey_ctr_support, raw_mcast_support, apm_support, av_port_check;
    boolean_t change_primary_port, modify_wr_depth, modify_srq_depth, current_qp_state_support;
    boolean_t shutdown_port_capability, init_type_support, port_active_event_support;
    boolean_t system_image_guid_support, hw_agents, ipoib_csum;
    ib_net64_t system_image_guid;
    uint32_t num_page_sizes;
    uint8_t num_ports;
    uint32_t *p_page_size;
    ib_port_attr_t *p_port_attr;
} ib_ca_attr_t;

typedef struct {
    uint32_t command, buf_size, buf_info;
    int32_t status;
    void *p_buf;
    uint32_t num_bytes_ret;
} ib_ci_op_t;

/* Events */

typedef struct {
    ib_async_event_t code;
    uint64_t vendor_specific;
    void *context;
    union {
        ib_ca_handle_t h_ca;
        ib_cq_handle_t h_cq;
        ib_qp_handle_t h_qp;
        ib_srq_handle_t h_srq;
    } handle;
    uint8_t port_number;
} ib_async_event_rec_t;

typedef struct {
    uint32_t pnp_event;
    ib_pnp_handle_t h_pnp, h_ioc_event;
    void *pnp_context;
    void *context; /* The client's, for this GUID. It starts as NULL, and a callback that succeeds may change it. */
    ib_net64_t guid, ca_guid;
} ib_pnp_rec_t;

/* What an ib_pnp_rec_t is the head of, by its class. After a removal the pointers are NULL. */
typedef struct {
    ib_pnp_rec_t pnp_rec;
    ib_ca_attr_t *p_ca_attr;
} ib_pnp_ca_rec_t;

typedef struct {
    ib_pnp_rec_t pnp_rec;
    ib_ca_attr_t *p_ca_attr;
    ib_port_attr_t *p_port_attr;
} ib_pnp_port_rec_t;

typedef void (*ib_pfn_destroy_cb_t)(void *context);
typedef void (*ib_pfn_event_cb_t)(ib_async_event_rec_t *record);
typedef void (*ib_pfn_comp_cb_t)(ib_cq_handle_t cq, void *context);
typedef ib_api_status_t (*ib_pfn_pnp_cb_t)(ib_pnp_rec_t *record);

typedef struct {
    uint32_t pnp_class;
    const void *pnp_context;
    ib_pfn_pnp_cb_t pfn_pnp_cb;
} ib_pnp_req_t;

/* Address vectors and queues */

typedef struct {
    uint8_t port_num, sl;
    ib_net16_t dlid;
    boolean_t grh_valid;
    ib_grh_t grh;
    uint8_t static_rate, path_bits;
    struct {
        uint8_t path_mtu, local_ack_timeout, seq_err_retry_cnt, rnr_retry_cnt;
    } conn;
} ib_av_attr_t;

/* Exactly one of the callback and the event is given. */
typedef struct {
    uint32_t size;
    ib_pfn_comp_cb_t pfn_comp_cb;
    KEVENT *h_wait_obj;
} ib_cq_create_t;

typedef struct {
    uint32_t max_wr, max_sge, srq_limit;
} ib_srq_attr_t;

typedef struct {
    ib_qp_type_t qp_type;
    uint32_t sq_max_inline, sq_depth, rq_depth, sq_sge, rq_sge;
    ib_cq_handle_t h_sq_cq, h_rq_cq;
    ib_srq_handle_t h_srq;
    boolean_t sq_signaled;
} ib_qp_create_t;

typedef struct {
    ib_pd_handle_t h_pd;
    ib_qp_type_t qp_type;
    uint32_t access_ctrl;
    uint16_t pkey_index;
    uint32_t sq_max_inline, sq_depth, rq_depth, sq_sge, rq_sge;
    uint8_t init_depth, resp_res;
    ib_cq_handle_t h_sq_cq, h_rq_cq;
    ib_srq_handle_t h_srq;
    boolean_t sq_signaled;
    ib_qp_state_t state;
    ib_net32_t num, dest_num, qkey, sq_psn, rq_psn;
    uint8_t primary_port, alternate_port;
    ib_av_attr_t primary_av, alternate_av;
    ib_apm_state_t apm_state;
} ib_qp_attr_t;

typedef struct {
    uint8_t primary_port;
    ib_net32_t qkey;
    uint16_t pkey_index;
    uint32_t access_ctrl;
} ib_qp_mod_init_t;

/* In this and the next, the fields after `opts` count only if it has their IB_MOD_QP_ bit. */
typedef struct {
    ib_net32_t rq_psn, dest_qp;
    ib_av_attr_t primary_av;
    uint8_t resp_res, rnr_nak_timeout;
    uint32_t opts;
    ib_av_attr_t alternate_av;
    ib_net32_t qkey;
    uint16_t pkey_index;
    uint32_t access_ctrl, sq_depth, rq_depth;
} ib_qp_mod_rtr_t;

typedef struct {
    ib_net32_t sq_psn;
    uint8_t retry_cnt, rnr_retry_cnt, local_ack_timeout, init_depth;
    uint32_t opts;
    uint8_t rnr_nak_timeout;
    ib_qp_state_t current_state;
    ib_net32_t qkey;
    uint32_t access_ctrl;
    uint8_t resp_res;
    ib_av_attr_t primary_av, alternate_av;
    uint32_t sq_depth, rq_depth;
    ib_apm_state_t apm_state;
    uint8_t primary_port;
    uint16_t pkey_index;
} ib_qp_mod_rts_t;

typedef struct {
    boolean_t sqd_event;
} ib_qp_mod_sqd_t;

typedef struct {
    ib_qp_state_t req_state;
    union {
        ib_qp_mod_init_t init;
        ib_qp_mod_rtr_t rtr;
        ib_qp_mod_rts_t rts;
        ib_qp_mod_sqd_t sqd;
    } state;
} ib_qp_mod_t;

typedef struct {
    ib_net64_t port_guid;
    ib_net32_t qkey;
    uint16_t pkey_index;
} ib_dgrm_info_t;

/* Memory */

typedef struct {
    void *vaddr;
    uint64_t length;
    uint32_t access_ctrl;
} ib_mr_create_t;

typedef struct {
    uint64_t base_addr, size;
} ib_phys_range_t;

typedef struct {
    uint64_t length;
    uint32_t num_ranges;
    ib_phys_range_t *range_array;
    uint32_t buf_offset, hca_page_size, access_ctrl;
} ib_phys_create_t;

typedef struct {
    ib_pd_handle_t h_pd;
    uint64_t local_lb, local_ub, remote_lb, remote_ub;
    uint32_t access_ctrl;
    ib_net32_t lkey, rkey;
} ib_mr_attr_t;

/* Work requests and completions */

typedef struct {
    uint64_t vaddr;
    uint32_t length;
    ib_net32_t lkey;
} ib_local_ds_t;

typedef struct {
    ib_av_handle_t h_av;
    ib_net32_t remote_qp, remote_qkey;
    void *rsvd;
    uint16_t pkey_index;
    void *header; /* This and the rest are for large sends, which only a real adapter takes. */
    int hlen, mss;
} ib_send_ud_t;

typedef struct ib_send_wr {
    uint64_t wr_id;
    struct ib_send_wr *p_next;
    ib_local_ds_t *ds_array;
    uint32_t num_ds;
    ib_wr_type_t wr_type;
    uint32_t send_opt;
    ib_net32_t immediate_data;
    union {
        union {
            ib_send_ud_t ud;
        } dgrm;
        struct {
            uint64_t vaddr;
            ib_net32_t rkey;
            ib_net64_t atomic1, atomic2;
        } remote_ops;
    };
} ib_send_wr_t;

typedef struct ib_recv_wr {
    struct ib_recv_wr *p_next;
    uint64_t wr_id;
    uint32_t num_ds;
    ib_local_ds_t *ds_array;
} ib_recv_wr_t;

typedef struct {
    uint64_t wr_id;
    uint32_t send_opt;
    ib_mr_handle_t h_mr;
    uint32_t access_ctrl;
    ib_net32_t current_rkey;
    ib_local_ds_t local_ds;
} ib_bind_wr_t;

typedef struct ib_wc {
    struct ib_wc *p_next;
    uint64_t wr_id;
    ib_wc_type_t wc_type;
    uint32_t length;
    uint64_t vendor_specific;
    ib_wc_status_t status;
    union {
        struct {
            uint32_t recv_opt;
            ib_net32_t immediate_data;
        } conn;
        struct {
            uint32_t recv_opt;
            ib_net32_t immediate_data, remote_qp;
            uint16_t pkey_index;
            ib_net16_t remote_lid;
            uint8_t remote_sl, path_bits;
        } ud;
    } recv;
} ib_wc_t;

#endif
