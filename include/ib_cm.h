/*
 * The structures of the connection manager, for ib_al_ifc.h. Timeouts are exponents: 4.096 us times 2 to that power.
 * Fields marked "unused" are for SIDR or for connections without a listener, neither of which is served.
 */

#ifndef IB_CM_H
#define IB_CM_H

#include "ib_management.h"

typedef struct {
    ib_al_handle_t h_al;
    ib_qp_handle_t h_qp;
    uint32_t cid;
} ib_cm_handle_t;

/* What callbacks are told. Private data has the full size of its field in the message. */

typedef struct {
    const void *context;
    ib_cm_handle_t h_cm_req;
    ib_listen_handle_t h_cm_listen;
    const uint8_t *p_req_pdata;
    ib_qp_type_t qp_type;
    uint8_t resp_res;
    boolean_t flow_ctrl;
    uint8_t rnr_retry_cnt;
    ib_path_rec_t primary_path, alt_path;
    ib_net16_t pkey;
    const void *sidr_context; /* Unused. */
} ib_cm_req_rec_t;

typedef struct {
    const uint8_t *p_rep_pdata;
    ib_qp_type_t qp_type;
    ib_cm_handle_t h_cm_rep;
    const void *qp_context;
    uint8_t resp_res;
    boolean_t flow_ctrl;
    uint8_t apr_status;
    const void *sidr_context; /* Unused, with the rest. */
    uint8_t status;
    ib_net32_t remote_qp, remote_qkey;
    uint8_t class_info[72];
} ib_cm_rep_rec_t;

typedef struct {
    const uint8_t *p_rtu_pdata;
    ib_qp_handle_t h_qp;
    const void *qp_context;
} ib_cm_rtu_rec_t;

typedef struct {
    ib_net16_t rej_status;
    const uint8_t *p_ari;
    uint8_t ari_length;
    const uint8_t *p_rej_pdata;
    ib_qp_handle_t h_qp;
    const void *qp_context;
} ib_cm_rej_rec_t;

typedef struct {
    const uint8_t *p_mra_pdata;
    ib_qp_handle_t h_qp;
    const void *qp_context;
} ib_cm_mra_rec_t;

typedef struct {
    ib_cm_handle_t h_cm_lap;
    ib_path_rec_t alt_path;
    const uint8_t *p_lap_pdata;
    const void *qp_context;
} ib_cm_lap_rec_t;

typedef struct {
    ib_api_status_t cm_status;
    uint8_t apr_status;
    const uint8_t *p_info;
    uint8_t info_length;
    const uint8_t *p_apr_pdata;
    ib_qp_handle_t h_qp;
    const void *qp_context;
} ib_cm_apr_rec_t;

typedef struct {
    ib_cm_handle_t h_cm_dreq;
    const uint8_t *p_dreq_pdata;
    const void *qp_context;
} ib_cm_dreq_rec_t;

typedef struct {
    ib_api_status_t cm_status;
    const uint8_t *p_drep_pdata;
    ib_qp_handle_t h_qp;
    const void *qp_context;
} ib_cm_drep_rec_t;

typedef void (*ib_pfn_cm_req_cb_t)(ib_cm_req_rec_t *record);
typedef void (*ib_pfn_cm_rep_cb_t)(ib_cm_rep_rec_t *record);
typedef void (*ib_pfn_cm_rtu_cb_t)(ib_cm_rtu_rec_t *record);
typedef void (*ib_pfn_cm_rej_cb_t)(ib_cm_rej_rec_t *record);
typedef void (*ib_pfn_cm_mra_cb_t)(ib_cm_mra_rec_t *record);
typedef void (*ib_pfn_cm_lap_cb_t)(ib_cm_lap_rec_t *record);
typedef void (*ib_pfn_cm_apr_cb_t)(ib_cm_apr_rec_t *record);
typedef void (*ib_pfn_cm_dreq_cb_t)(ib_cm_dreq_rec_t *record);
typedef void (*ib_pfn_cm_drep_cb_t)(ib_cm_drep_rec_t *record);

/* What calls are given. */

typedef struct {
    ib_net64_t svc_id;
    ib_net64_t ca_guid;   /* Unused. */
    ib_net64_t port_guid; /* 0 is any. */
    ib_net16_t lid, pkey; /* Unused. */
    const uint8_t *p_compare_buffer;
    uint8_t compare_offset, compare_length;
    ib_pfn_cm_req_cb_t pfn_cm_req_cb;
    ib_qp_type_t qp_type;
    const void *sidr_context; /* Unused. */
} ib_cm_listen_t;

typedef struct {
    ib_net64_t svc_id;
    uint32_t flags;
    uint8_t max_cm_retries;
    const ib_path_rec_t *p_primary_path;
    ib_pfn_cm_rep_cb_t pfn_cm_rep_cb;
    const uint8_t *p_req_pdata;
    uint8_t req_length;
    ib_qp_type_t qp_type;
    ib_qp_handle_t h_qp;
    const uint8_t *p_compare_buffer; /* Unused, with the next two. */
    uint8_t compare_offset, compare_length;
    uint8_t resp_res, init_depth, remote_resp_timeout;
    boolean_t flow_ctrl;
    uint8_t local_resp_timeout, rnr_nak_timeout, rnr_retry_cnt, retry_cnt;
    const ib_path_rec_t *p_alt_path;
    ib_pfn_cm_req_cb_t pfn_cm_req_cb; /* Unused. */
    ib_pfn_cm_mra_cb_t pfn_cm_mra_cb;
    ib_pfn_cm_rej_cb_t pfn_cm_rej_cb;
    ib_al_handle_t h_al; /* Unused, with the rest. */
    const void *sidr_context;
    uint32_t timeout_ms;
    ib_net16_t pkey;
} ib_cm_req_t;

/* In this and the next, 0 leaves the QP's rights or depths as they are. */
typedef struct {
    uint32_t flags;
    const uint8_t *p_rep_pdata;
    uint8_t rep_length;
    ib_qp_handle_t h_qp;
    ib_qp_type_t qp_type;
    uint32_t access_ctrl, sq_depth, rq_depth;
    uint8_t init_depth, target_ack_delay, failover_accepted;
    boolean_t flow_ctrl;
    uint8_t rnr_nak_timeout, rnr_retry_cnt;
    ib_pfn_cm_rej_cb_t pfn_cm_rej_cb;
    ib_pfn_cm_mra_cb_t pfn_cm_mra_cb;
    ib_pfn_cm_rtu_cb_t pfn_cm_rtu_cb;
    ib_pfn_cm_lap_cb_t pfn_cm_lap_cb;
    ib_pfn_cm_dreq_cb_t pfn_cm_dreq_cb;
    ib_recv_wr_t *p_recv_wr; /* Posted before the REP is sent. */
    ib_recv_wr_t **pp_recv_failure;
    uint8_t status, class_info[72]; /* Unused. */
} ib_cm_rep_t;

typedef struct {
    uint32_t access_ctrl, sq_depth, rq_depth;
    const uint8_t *p_rtu_pdata;
    uint8_t rtu_length;
    ib_pfn_cm_apr_cb_t pfn_cm_apr_cb;
    ib_pfn_cm_dreq_cb_t pfn_cm_dreq_cb;
} ib_cm_rtu_t;

typedef struct {
    ib_net16_t rej_status;
    const void *p_ari;
    uint8_t ari_length;
    const uint8_t *p_rej_pdata;
    uint8_t rej_length;
} ib_cm_rej_t;

typedef struct {
    uint8_t svc_timeout;
    const uint8_t *p_mra_pdata;
    uint8_t mra_length;
} ib_cm_mra_t;

typedef struct {
    uint32_t flags;
    const uint8_t *p_lap_pdata;
    uint8_t lap_length;
    ib_qp_type_t qp_type;
    ib_qp_handle_t h_qp;
    uint8_t remote_resp_timeout;
    const ib_path_rec_t *p_alt_path;
    ib_pfn_cm_apr_cb_t pfn_cm_apr_cb;
} ib_cm_lap_t;

typedef struct {
    const uint8_t *p_apr_pdata;
    uint8_t apr_length;
    ib_qp_type_t qp_type;
    ib_qp_handle_t h_qp;
    uint8_t apr_status, info_length; /* Status 0 accepts the path. */
    const void *p_info;
} ib_cm_apr_t;

typedef struct {
    uint32_t flags;
    const uint8_t *p_dreq_pdata;
    uint8_t dreq_length;
    ib_qp_type_t qp_type;
    ib_qp_handle_t h_qp;
    ib_pfn_cm_drep_cb_t pfn_cm_drep_cb;
} ib_cm_dreq_t;

typedef struct {
    const uint8_t *p_drep_pdata;
    uint8_t drep_length;
} ib_cm_drep_t;

#endif
