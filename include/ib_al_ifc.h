/*
 * GUID_IB_AL_INTERFACE version 19, and the data of a port's child, for 64-bit kernel clients of ibbus.
 *
 * Include <wdm.h> first, and <initguid.h> before that in the one file that is to define the GUIDs.
 * docs/reference/kernel-clients.md has the calling rules.
 */

#ifndef IB_AL_IFC_H
#define IB_AL_IFC_H

#include "ib_addresses.h"
#include "ib_cm.h"
#include "ib_management.h"
#include "ib_storage.h"
#include "ib_verbs.h"

#define AL_INTERFACE_VERSION 19
#define IPOIB_INTERFACE_DATA_VERSION 10

/* The interface-specific data of a query. On a port's child, it asks for an ipoib_ifc_data_t, and on an
 * I/O unit's for an iou_ifc_data_t. */
typedef struct {
    const GUID *type;
    uint16_t size, version;
    void *p_data;
} ib_al_ifc_data_t;

typedef struct {
    ib_net64_t guid;
    uint16_t pkey; /* In host order. */
    boolean_t IsEoib; /* This and the next two are 0. */
    uint64_t UniqueId;
    uint32_t Location;
    char name[17];
} port_guid_pkey_t;

/* Slots for what ibbus lacks. They ignore any arguments, and give IB_UNSUPPORTED or STATUS_NOT_SUPPORTED. */
typedef ib_api_status_t (*ib_pfn_unsupported_t)(void);
typedef NTSTATUS (*ib_pfn_not_supported_t)(void);

typedef struct {
    GUID driver_id; /* That of the adapter's driver. */
    ib_net64_t ca_guid;
    port_guid_pkey_t port_guid;
    uint8_t port_num;
    ib_pfn_not_supported_t ibal_ipoib_ifc[10];
} ipoib_ifc_data_t;

/* A handle, like the others. */
typedef struct _mcast_mgr_request mcast_mgr_request_t;

/* A slot marked D works at up to DISPATCH_LEVEL, unless it is asked to wait. The others work at up to APC_LEVEL, but
 * for the two that open an instance. */
typedef struct {
    INTERFACE wdm;
    ib_pfn_destroy_cb_t sync_destroy; /* A value: as destroy_cb, it makes the call wait. */
    ib_api_status_t (*open_ca)(ib_al_handle_t al, ib_net64_t ca_guid, ib_pfn_event_cb_t event_cb, const void *context,
        ib_ca_handle_t *ca);
    ib_api_status_t (*query_ca)(ib_ca_handle_t ca, ib_ca_attr_t *attr, uint32_t *size);
    ib_api_status_t (*modify_ca)(ib_ca_handle_t ca, uint8_t port, uint32_t mask, const ib_port_attr_mod_t *values);
    DEVICE_OBJECT *(*get_dev)(ib_ca_handle_t ca);
    ib_api_status_t (*close_ca)(ib_ca_handle_t ca, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*alloc_pd)(ib_ca_handle_t ca, ib_pd_type_t type, const void *context, ib_pd_handle_t *pd);
    ib_api_status_t (*dealloc_pd)(ib_pd_handle_t pd, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*create_av)(ib_pd_handle_t pd, const ib_av_attr_t *attr, ib_av_handle_t *av); /* D */
    ib_api_status_t (*query_av)(ib_av_handle_t av, ib_av_attr_t *attr, ib_pd_handle_t *pd); /* D */
    ib_api_status_t (*modify_av)(ib_av_handle_t av, const ib_av_attr_t *attr); /* D */
    ib_api_status_t (*destroy_av)(ib_av_handle_t av); /* D */
    ib_api_status_t (*create_qp)(ib_pd_handle_t pd, ib_qp_create_t *create, const void *context,
        ib_pfn_event_cb_t event_cb, ib_qp_handle_t *qp);
    ib_api_status_t (*get_spl_qp)(ib_pd_handle_t pd, ib_net64_t port_guid, ib_qp_create_t *create,
        const void *context, ib_pfn_event_cb_t event_cb, ib_pool_key_t *key, ib_qp_handle_t *qp);
    ib_api_status_t (*query_qp)(ib_qp_handle_t qp, ib_qp_attr_t *attr);
    ib_api_status_t (*modify_qp)(ib_qp_handle_t qp, const ib_qp_mod_t *change);
    ib_api_status_t (*destroy_qp)(ib_qp_handle_t qp, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*create_cq)(ib_ca_handle_t ca, ib_cq_create_t *create, const void *context,
        ib_pfn_event_cb_t event_cb, ib_cq_handle_t *cq);
    ib_api_status_t (*modify_cq)(ib_cq_handle_t cq, uint32_t *size);
    ib_api_status_t (*query_cq)(ib_cq_handle_t cq, uint32_t *size);
    ib_api_status_t (*destroy_cq)(ib_cq_handle_t cq, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*reg_mem)(ib_pd_handle_t pd, const ib_mr_create_t *create, ib_net32_t *lkey, ib_net32_t *rkey,
        ib_mr_handle_t *mr);
    ib_api_status_t (*reg_phys)(ib_pd_handle_t pd, const ib_phys_create_t *create, uint64_t *vaddr, ib_net32_t *lkey,
        ib_net32_t *rkey, ib_mr_handle_t *mr);
    ib_api_status_t (*query_mr)(ib_mr_handle_t mr, ib_mr_attr_t *attr);
    ib_api_status_t (*rereg_mem)(ib_mr_handle_t mr, uint32_t mask, const ib_mr_create_t *create, ib_net32_t *lkey,
        ib_net32_t *rkey, ib_pd_handle_t pd);
    ib_pfn_unsupported_t create_shmid;
    ib_api_status_t (*reg_shmid)(ib_pd_handle_t pd, const uint8_t shmid[64], const ib_mr_create_t *create,
        uint64_t *vaddr, ib_net32_t *lkey, ib_net32_t *rkey, ib_mr_handle_t *mr);
    ib_api_status_t (*dereg_mr)(ib_mr_handle_t mr);
    ib_api_status_t (*create_mw)(ib_pd_handle_t pd, ib_net32_t *rkey, ib_mw_handle_t *mw);
    ib_api_status_t (*query_mw)(ib_mw_handle_t mw, ib_pd_handle_t *pd, ib_net32_t *rkey);
    ib_api_status_t (*bind_mw)(ib_mw_handle_t mw, ib_qp_handle_t qp, ib_bind_wr_t *request, ib_net32_t *rkey); /* D */
    ib_api_status_t (*destroy_mw)(ib_mw_handle_t mw);
    ib_api_status_t (*post_send)(ib_qp_handle_t qp, ib_send_wr_t *list, ib_send_wr_t **failed); /* D */
    ib_api_status_t (*post_recv)(ib_qp_handle_t qp, ib_recv_wr_t *list, ib_recv_wr_t **failed); /* D */
    ib_api_status_t (*send_mad)(ib_mad_svc_handle_t mad_svc, ib_mad_element_t *list,
        ib_mad_element_t **failed); /* D */
    ib_api_status_t (*cancel_mad)(ib_mad_svc_handle_t mad_svc, ib_mad_element_t *element); /* D */
    ib_api_status_t (*poll_cq)(ib_cq_handle_t cq, ib_wc_t **free_list, ib_wc_t **done_list); /* D */
    ib_api_status_t (*rearm_cq)(ib_cq_handle_t cq, boolean_t solicited); /* D */
    ib_api_status_t (*join_mcast)(ib_qp_handle_t qp, const ib_mcast_req_t *request, ib_mcast_handle_t *mcast); /* D */
    ib_api_status_t (*join_mcast_no_qp)(const ib_mcast_req_t *request, ib_mcast_handle_t *mcast); /* D */
    ib_api_status_t (*leave_mcast)(ib_mcast_handle_t mcast, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*local_mad)(ib_ca_handle_t ca, uint8_t port, const void *request, void *response);
    ib_api_status_t (*cm_listen)(ib_al_handle_t al, const ib_cm_listen_t *request, const void *context,
        ib_listen_handle_t *listen); /* D */
    ib_api_status_t (*cm_cancel)(ib_listen_handle_t listen, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*cm_req)(const ib_cm_req_t *req);
    ib_api_status_t (*cm_rep)(ib_cm_handle_t cm, const ib_cm_rep_t *rep);
    ib_api_status_t (*cm_rtu)(ib_cm_handle_t cm, const ib_cm_rtu_t *rtu);
    ib_api_status_t (*cm_rej)(ib_cm_handle_t cm, const ib_cm_rej_t *rej); /* D */
    ib_api_status_t (*cm_mra)(ib_cm_handle_t cm, const ib_cm_mra_t *mra); /* D */
    ib_api_status_t (*cm_lap)(const ib_cm_lap_t *lap); /* D */
    ib_api_status_t (*cm_apr)(ib_cm_handle_t cm, const ib_cm_apr_t *apr);
    ib_api_status_t (*force_apm)(ib_qp_handle_t qp);
    ib_api_status_t (*cm_dreq)(const ib_cm_dreq_t *dreq); /* D */
    ib_api_status_t (*cm_drep)(ib_cm_handle_t cm, const ib_cm_drep_t *drep); /* D */
    ib_pfn_unsupported_t cm_handoff;
    ib_api_status_t (*create_ioc)(ib_ca_handle_t ca, const ib_ioc_profile_t *profile, ib_ioc_handle_t *ioc);
    ib_api_status_t (*destroy_ioc)(ib_ioc_handle_t ioc);
    ib_api_status_t (*reg_ioc)(ib_ioc_handle_t ioc);
    ib_api_status_t (*add_svc_entry)(ib_ioc_handle_t ioc, const ib_svc_entry_t *entry, ib_svc_handle_t *svc);
    ib_api_status_t (*remove_svc_entry)(ib_svc_handle_t svc);
    ib_api_status_t (*get_ca_guids)(ib_al_handle_t al, ib_net64_t *guids, uint64_t *count);
    ib_api_status_t (*get_ca_by_gid)(ib_al_handle_t al, const ib_gid_t *gid, ib_net64_t *ca_guid);
    ib_api_status_t (*get_port_by_gid)(ib_al_handle_t al, const ib_gid_t *gid, ib_net64_t *port_guid);
    ib_api_status_t (*create_mad_pool)(ib_al_handle_t al, size_t least, size_t most, size_t grow_size,
        ib_pool_handle_t *pool); /* D */
    ib_api_status_t (*destroy_mad_pool)(ib_pool_handle_t pool); /* D */
    ib_api_status_t (*reg_mad_pool)(ib_pool_handle_t pool, ib_pd_handle_t pd, ib_pool_key_t *key); /* D */
    ib_api_status_t (*dereg_mad_pool)(ib_pool_key_t key); /* D */
    ib_api_status_t (*get_mad)(const char *file, int32_t line, ib_pool_key_t key, size_t size,
        ib_mad_element_t **element); /* D */
    ib_api_status_t (*put_mad)(const char *file, int32_t line, const ib_mad_element_t *list); /* D */
    ib_api_status_t (*init_dgrm_svc)(ib_qp_handle_t qp, const ib_dgrm_info_t *info);
    ib_api_status_t (*reg_mad_svc)(ib_qp_handle_t qp, const ib_mad_svc_t *request,
        ib_mad_svc_handle_t *mad_svc); /* D */
    ib_api_status_t (*reg_svc)(ib_al_handle_t al, const ib_reg_svc_req_t *request,
        ib_reg_svc_handle_t *reg_svc); /* D */
    ib_api_status_t (*dereg_svc)(ib_reg_svc_handle_t reg_svc, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*query)(ib_al_handle_t al, const ib_query_req_t *request, ib_query_handle_t *query); /* D */
    void (*cancel_query)(ib_al_handle_t al, ib_query_handle_t query); /* D */
    ib_api_status_t (*reg_pnp)(ib_al_handle_t al, const ib_pnp_req_t *request, ib_pnp_handle_t *pnp);
    ib_api_status_t (*dereg_pnp)(ib_pnp_handle_t pnp, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_pfn_unsupported_t subscribe;
    ib_pfn_unsupported_t unsubscribe;
    ib_pfn_unsupported_t reject_ioc;
    ib_api_status_t (*ci_call)(ib_ca_handle_t ca, const void **handles, uint32_t handle_count, ib_ci_op_t *operation);
    ib_api_status_t (*open_al)(ib_al_handle_t *al);
    ib_api_status_t (*close_al)(ib_al_handle_t al);
    const char *(*get_err_str)(ib_api_status_t status); /* D */
    const char *(*get_wc_status_str)(ib_wc_status_t status); /* D */
    ib_api_status_t (*create_mlnx_fmr)(ib_pd_handle_t pd, const mlnx_fmr_create_t *create, mlnx_fmr_handle_t *fmr);
    ib_api_status_t (*map_phys_mlnx_fmr)(mlnx_fmr_handle_t fmr, const uint64_t *pages, int count, uint64_t *vaddr,
        ib_net32_t *lkey, ib_net32_t *rkey); /* D */
    ib_api_status_t (*unmap_mlnx_fmr)(mlnx_fmr_handle_t fmr);
    ib_api_status_t (*destroy_mlnx_fmr)(mlnx_fmr_handle_t fmr);
    ib_api_status_t (*create_mlnx_fmr_pool)(ib_pd_handle_t pd, const mlnx_fmr_pool_create_t *create,
        mlnx_fmr_pool_handle_t *pool);
    ib_api_status_t (*destroy_mlnx_fmr_pool)(mlnx_fmr_pool_handle_t pool); /* D */
    ib_api_status_t (*map_phys_mlnx_fmr_pool)(mlnx_fmr_pool_handle_t pool, const uint64_t *pages, int count,
        uint64_t *vaddr, ib_net32_t *lkey, ib_net32_t *rkey, mlnx_fmr_pool_el_t *element); /* D */
    ib_api_status_t (*unmap_mlnx_fmr_pool)(mlnx_fmr_pool_el_t element); /* D */
    ib_api_status_t (*flush_mlnx_fmr_pool)(mlnx_fmr_pool_handle_t pool);
    ib_api_status_t (*create_srq)(ib_pd_handle_t pd, const ib_srq_attr_t *attr, const void *context,
        ib_pfn_event_cb_t event_cb, ib_srq_handle_t *srq);
    ib_api_status_t (*query_srq)(ib_srq_handle_t srq, ib_srq_attr_t *attr);
    ib_api_status_t (*modify_srq)(ib_srq_handle_t srq, const ib_srq_attr_t *attr, uint32_t mask);
    ib_api_status_t (*destroy_srq)(ib_srq_handle_t srq, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*post_srq_recv)(ib_srq_handle_t srq, ib_recv_wr_t *list, ib_recv_wr_t **failed); /* D */
    ib_net64_t ca_guid;
    NTSTATUS (*to_ntstatus)(ib_api_status_t status); /* D */
    FN_IBAT_REGISTER *ibat_register; /* D */
    FN_IBAT_DEREGISTER *ibat_deregister; /* D */
    FN_IBAT_UPDATE_REGISTRATION *ibat_update_reg; /* D */
    FN_IBAT_UPDATE_ROUTE *ibat_update_route; /* D */
    FN_IBAT_CLEAR_ALL_ROUTES *ibat_clear_all_routes; /* D */
    FN_IBAT_QUERY_PATH *ibat_query_path; /* D */
    FN_IBAT_CANCEL_QUERY *ibat_cancel_query; /* D */
    void (*ib_ref_al_obj)(void *handle); /* D */
    void (*ib_deref_al_obj)(void *handle); /* D */
    ib_api_status_t (*mcast_mgr_join_mcast)(const ib_mcast_req_t *request, mcast_mgr_request_t **join); /* D */
    ib_api_status_t (*mcast_mgr_leave_mcast)(mcast_mgr_request_t *join, ib_pfn_destroy_cb_t destroy_cb); /* D */
    ib_api_status_t (*mcast_mgr_cancel_join)(mcast_mgr_request_t *join, boolean_t *connected);
    void (*mcast_mgr_request_add_ref)(mcast_mgr_request_t *join, const char *file, uint32_t line); /* D */
    void (*mcast_mgr_request_release)(mcast_mgr_request_t *join, const char *file, uint32_t line); /* D */
    ib_api_status_t (*open_al_trk)(const wchar_t *tag, ib_al_handle_t *al);
} ib_al_ifc_t;

#endif

DEFINE_GUID(GUID_IB_AL_INTERFACE, 0x96234e89, 0x496f, 0x4dfb, 0xaa, 0x90, 0xfc, 0xe8, 0x2b, 0xce, 0xc8, 0xa8);
DEFINE_GUID(GUID_IPOIB_INTERFACE_DATA, 0xb40ddb48, 0x5710, 0x487a, 0xb8, 0x12, 0x6d, 0xaf, 0x56, 0xc7, 0xf4, 0x23);
DEFINE_GUID(GUID_IOU_INTERFACE_DATA, 0xc78f0228, 0xe564, 0x4d46, 0x8a, 0x4b, 0x29, 0x50, 0x30, 0x41, 0x4c, 0x1a);
DEFINE_GUID(GUID_BUS_TYPE_IBA, 0x5a9649f4, 0x0101, 0x4a7c, 0x83, 0x37, 0x79, 0x6c, 0x48, 0x08, 0x2d, 0xa2);
