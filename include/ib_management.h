/* The structures of MAD services and subnet administration, for ib_al_ifc.h. */

#ifndef IB_MANAGEMENT_H
#define IB_MANAGEMENT_H

#include "ib_verbs.h"

/* Wire formats, from chapters 13 and 15 of the InfiniBand specification */

/* Unlike the others, it is aligned to 8. That decides where it lies in ib_cm_req_rec_t. */
typedef struct {
    ib_net64_t service_id;
    ib_gid_t dgid, sgid;
    ib_net16_t dlid, slid;
    ib_net32_t hop_flow_raw;
    uint8_t tclass, num_path;
    ib_net16_t pkey, qos_class_sl;
    uint8_t mtu, rate, pkt_life, preference, resv2[6];
} ib_path_rec_t;

#pragma pack(push, 1)
typedef struct {
    uint8_t base_ver, mgmt_class, class_ver, method;
    ib_net16_t status, class_spec;
    ib_net64_t trans_id;
    ib_net16_t attr_id, resv;
    ib_net32_t attr_mod;
} ib_mad_t;

typedef struct {
    ib_gid_t mgid, port_gid;
    ib_net32_t qkey;
    ib_net16_t mlid;
    uint8_t mtu, tclass;
    ib_net16_t pkey;
    uint8_t rate, pkt_life;
    ib_net32_t sl_flow_hop;
    uint8_t scope_state, proxy_join, reserved[2], pad[4];
} ib_member_rec_t;

typedef struct {
    ib_net64_t service_id;
    ib_gid_t service_gid;
    ib_net16_t service_pkey, resv;
    ib_net32_t service_lease;
    uint8_t service_key[16], service_name[64], service_data8[16];
    ib_net16_t service_data16[8];
    ib_net32_t service_data32[4];
    ib_net64_t service_data64[2];
} ib_service_record_t;
#pragma pack(pop)

/* MAD services */

/* Only get_mad and the callbacks make these. The client leaves p_mad_buf as it is. */
typedef struct ib_mad_element {
    struct ib_mad_element *p_next;
    const void *context1, *context2;
    ib_mad_t *p_mad_buf;
    uint32_t size, immediate_data;
    ib_net32_t remote_qp;
    ib_av_handle_t h_av; /* If NULL, remote_lid and the fields after it give the route. */
    uint32_t send_opt;
    ib_net32_t remote_qkey; /* 0x80010000 in all that is received. */
    boolean_t resp_expected;
    uint32_t timeout_ms, retry_cnt;
    uint8_t rmpp_version;
    ib_wc_status_t status;
    boolean_t grh_valid;
    ib_grh_t *p_grh;
    uint32_t recv_opt;
    ib_net16_t remote_lid;
    uint8_t remote_sl;
    uint16_t pkey_index;
    uint8_t path_bits;
    void *send_context1, *send_context2; /* In a response, the contexts of its request. */
} ib_mad_element_t;

typedef void (*ib_pfn_mad_comp_cb_t)(ib_mad_svc_handle_t service, void *context, ib_mad_element_t *element);

typedef struct {
    void *mad_svc_context;
    ib_pfn_mad_comp_cb_t pfn_mad_send_cb, pfn_mad_recv_cb;
    boolean_t support_unsol;
    uint8_t mgmt_class, mgmt_version;
    boolean_t method_array[128];
    ib_mad_svc_type_t svc_type;
} ib_mad_svc_t;

/* Queries */

typedef struct {
    uint8_t method;
    ib_net16_t attr_id;
    uint32_t attr_size;
    ib_net64_t comp_mask;
    void *p_attr;
} ib_user_query_t;

typedef struct {
    const void *query_context;
    ib_api_status_t status;
    ib_query_type_t query_type;
    uint32_t result_cnt;
    ib_mad_element_t *p_result_mad; /* Unless NULL, the client's to put back. The records begin at byte 56. */
} ib_query_rec_t;

typedef struct {
    ib_query_type_t query_type;
    /* An ib_user_query_t, or the name, ID, GUID or LID that the type names. For a path, source then destination. */
    const void *p_query_input;
    ib_net64_t port_guid;
    uint32_t timeout_ms, retry_cnt, flags;
    const void *query_context;
    void (*pfn_query_cb)(ib_query_rec_t *record);
} ib_query_req_t;

/* Service records */

typedef struct {
    const void *svc_context;
    ib_reg_svc_handle_t h_reg_svc; /* NULL after a failure. */
    ib_api_status_t req_status;
    ib_net16_t resp_status;
    ib_service_record_t svc_rec;
} ib_reg_svc_rec_t;

typedef struct {
    ib_service_record_t svc_rec;
    ib_net64_t port_guid;
    uint32_t timeout_ms, retry_cnt, flags;
    const void *svc_context;
    ib_net64_t svc_data_mask; /* The component mask. If it names only data, the other components are added. */
    void (*pfn_reg_svc_cb)(ib_reg_svc_rec_t *record);
} ib_reg_svc_req_t;

/* Multicast */

typedef struct {
    const void *mcast_context;
    ib_api_status_t status;
    ib_net16_t error_status;
    ib_mcast_handle_t h_mcast; /* NULL after a failure. */
    ib_member_rec_t *p_member_rec;
} ib_mcast_rec_t;

typedef struct {
    boolean_t create;
    ib_member_rec_t member_rec;
    const void *mcast_context;
    void (*pfn_mcast_cb)(ib_mcast_rec_t *record);
    uint32_t timeout_ms, retry_cnt, flags;
    ib_net64_t port_guid;
    uint16_t pkey_index;
} ib_mcast_req_t;

#endif
