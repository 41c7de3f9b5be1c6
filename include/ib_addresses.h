/*
 * The lookup of IP addresses, for ib_al_ifc.h and ibat_ifc.h. docs/reference/addresses.md has the rules and the statuses.
 *
 * A MAC is its bytes in the order of the wire, then zeros, read as a little-endian number. A function marked D works at
 * up to DISPATCH_LEVEL. The others need PASSIVE_LEVEL.
 */

#ifndef IB_ADDRESSES_H
#define IB_ADDRESSES_H

#include "ib_management.h"

union _SOCKADDR_INET; /* In <ws2ipdef.h>. */

/* A checked number, which is never 0. */
typedef struct ibat_interface *IBAT_ROUTING_CONTEXT;

typedef struct {
    ib_net64_t CaGuid;
    ib_net64_t PortGuid;
    ib_net16_t PKey;
    uint8_t PortNum;
} IBAT_PORT_RECORD;

/* Follows STATUS_PENDING once, at DISPATCH_LEVEL. path is null after a failure, and lasts only for the call. */
typedef void FN_IBAT_QUERY_PATH_CALLBACK(void *context, NTSTATUS status, ib_path_rec_t *path);

/* For the driver of a network interface. */
typedef NTSTATUS FN_IBAT_REGISTER(uint64_t mac, uint64_t luid, const GUID *driver, const IBAT_PORT_RECORD *port,
    BOOLEAN is_roce, IBAT_ROUTING_CONTEXT *routing); /* D */
typedef void FN_IBAT_DEREGISTER(IBAT_ROUTING_CONTEXT routing); /* D, but it awaits callbacks only below that. */
typedef NTSTATUS FN_IBAT_UPDATE_REGISTRATION(uint64_t mac, uint64_t luid); /* D */
typedef NTSTATUS FN_IBAT_UPDATE_ROUTE(IBAT_ROUTING_CONTEXT routing, uint64_t remote_mac, const ib_gid_t *gid); /* D */
typedef void FN_IBAT_CLEAR_ALL_ROUTES(IBAT_ROUTING_CONTEXT routing); /* D */

/* A query fills path only if it returns STATUS_SUCCESS. After a cancel that does, its callback is not called. */
typedef NTSTATUS FN_IBAT_QUERY_PATH(IBAT_ROUTING_CONTEXT routing, uint64_t remote_mac,
    FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context, ib_path_rec_t *path); /* D */
typedef NTSTATUS FN_IBAT_CANCEL_QUERY(IBAT_ROUTING_CONTEXT routing, uint64_t remote_mac,
    FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context); /* D */
typedef NTSTATUS FN_IBAT_QUERY_PATH_BY_PHYSICAL_ADDRESS(uint64_t local_mac, uint64_t remote_mac,
    FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context, ib_path_rec_t *path); /* D */
typedef NTSTATUS FN_IBAT_CANCEL_QUERY_BY_PHYSICAL_ADDRESS(uint64_t local_mac, uint64_t remote_mac,
    FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context); /* D */
typedef NTSTATUS FN_IBAT_QUERY_PATH_BY_IP_ADDRESS(const union _SOCKADDR_INET *local, const union _SOCKADDR_INET *remote,
    FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context, ib_path_rec_t *path);
typedef NTSTATUS FN_IBAT_CANCEL_QUERY_BY_IP_ADDRESS(const union _SOCKADDR_INET *local,
    const union _SOCKADDR_INET *remote, FN_IBAT_QUERY_PATH_CALLBACK *callback, void *context); /* D */

/*
 * A null driver, and a GUID or P_Key of 0, select any. count is the room in list, and becomes the number of addresses.
 * A null list gives STATUS_BUFFER_OVERFLOW, and one that is too short STATUS_MORE_ENTRIES.
 */
typedef NTSTATUS FN_IBAT_GET_IP_LIST(const GUID *driver, ib_net64_t ca_guid, ib_net64_t port_guid, ib_net16_t pkey,
    ULONG *count, union _SOCKADDR_INET *list);
typedef NTSTATUS FN_IBAT_IP_TO_PORT(const union _SOCKADDR_INET *address, const GUID *driver, IBAT_PORT_RECORD *port);
typedef NTSTATUS FN_IBAT_MAC_TO_PORT(uint64_t mac, const GUID *driver, IBAT_PORT_RECORD *port); /* D */
typedef NTSTATUS FN_IBAT_RESOLVE_PHYSICAL_ADDRESS(const union _SOCKADDR_INET *local, const union _SOCKADDR_INET *remote,
    uint64_t *local_mac, uint64_t *remote_mac);

#endif
