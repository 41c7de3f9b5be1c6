/* Programs on the two libraries. Each stops at its first error, destroys what it has made, and never gets wrong data. */

#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    DEPTH = 4,
    HALF = 2048,
    MINUTE = 60000,
    ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND,
};

static const struct stage {
    __be64 adapter;
    struct in_addr address;
    volatile uint32_t *line;
    bool (*ask)(void *is_hopeless, bool may_be_lost);
    void *is_hopeless;
} *stage;

static jmp_buf stop;
static struct { int (*destroy)(void *); void *object; } made[32];
static int made_count;
static char memory[2 * HALF];

/* What must hold, whatever fails. */
#define CHECK(it) ((it) ? (void)0 : (fprintf(stderr, "programs.c:%d: %s, errno %d\n", __LINE__, #it, errno), abort()))
#define STOP_IF(it) ((it) ? longjmp(stop, __LINE__) : (void)0)
/* A call that may fail, but only with an errno. */
#define TRY(it) (*stage->line = __LINE__, errno = 0, (it) ? (void)0 : (CHECK(errno != 0), STOP_IF(true)))
#define LATER(destroy_, object_) (made[made_count].destroy = (void *)destroy_, made[made_count++].object = object_)
#define MAKE(call, destroy) ({ __typeof__(call) new_; TRY(new_ = call); LATER(destroy, new_); new_; })
#define GIVE_UP_IF_HOPELESS(may_be_lost) STOP_IF(stage->ask(stage->is_hopeless, may_be_lost))

void ibbus_share_errno(int *(*place)(void)) { (void)place; }

/* Gives 0, or the line at which the program has stopped. */
int play(void (*program)(void), const struct stage *given)
{
    static int line;
    stage = given;
    if ((line = setjmp(stop)) == 0)
        program();
    /* A destroy that fails leaves its object, and the next one must work. */
    while (made_count > 0) {
        *stage->line = 1000 + --made_count;
        errno = 0;
        if (made[made_count].destroy(made[made_count].object))
            CHECK(errno != 0 && !made[made_count].destroy(made[made_count].object));
    }
    return line;
}

static int free_list(void *list) { return ibv_free_device_list(list), 0; }
static int free_contexts(void *list) { return rdma_free_devices(list), 0; }
static int destroy_channel(void *channel) { return rdma_destroy_event_channel(channel), 0; }
static int destroy_own_qp(void *id) { return rdma_destroy_qp(id), 0; }

static void await(int fd, bool may_be_lost)
{
    while (poll(&(struct pollfd){fd, POLLIN, 0}, 1, 2) != 1)
        GIVE_UP_IF_HOPELESS(may_be_lost);
}

/* Sleeps on the CQ's channel until there is a completion. */
static struct ibv_wc any_completion(struct ibv_cq *cq, bool may_be_lost)
{
    for (struct ibv_wc wc;;) {
        int count;
        void *context;
        TRY(!ibv_req_notify_cq(cq, 0) && (count = ibv_poll_cq(cq, 1, &wc)) >= 0);
        if (count == 1)
            return wc;
        await(cq->channel->fd, may_be_lost);
        TRY(!ibv_get_cq_event(cq->channel, &cq, &context));
        ibv_ack_cq_events(cq, 1);
    }
}

/* Each request's wr_id is the number of its QP. */
static void succeed(struct ibv_cq *cq, int count, bool may_be_lost)
{
    while (count-- > 0) {
        struct ibv_wc wc = any_completion(cq, may_be_lost);
        STOP_IF(wc.status != IBV_WC_SUCCESS);
        CHECK(wc.qp_num == wc.wr_id);
    }
}

static void post_receive(struct ibv_qp *qp, struct ibv_mr *mr)
{
    struct ibv_sge into = {(uintptr_t)memory + HALF, HALF, mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = qp->qp_num, .sg_list = &into, .num_sge = 1};
    TRY(!ibv_post_recv(qp, &wr, &bad));
}

/* It moves the first half of the memory to the second, or back. */
static void post(struct ibv_qp *qp, struct ibv_mr *mr, enum ibv_wr_opcode opcode, unsigned flags)
{
    struct ibv_sge own = {(uintptr_t)memory, HALF, mr->lkey};
    struct ibv_send_wr *bad, wr = {
        .wr_id = qp->qp_num, .sg_list = &own, .num_sge = 1, .opcode = opcode, .send_flags = flags,
        .wr.rdma = {own.addr + HALF, mr->rkey},
    };
    TRY(!ibv_post_send(qp, &wr, &bad));
}

static void transfer(struct ibv_qp *near, struct ibv_qp *far, struct ibv_mr *mr)
{
    memset(memory, memory[0] + 1, HALF);
    post_receive(far, mr);
    post(near, mr, IBV_WR_SEND, 0);
    post(near, mr, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
    succeed(near->send_cq, 2, false);
    CHECK(memcmp(memory, memory + HALF, HALF) == 0);
}

static struct ibv_context *open_adapter(void)
{
    struct ibv_device **device = MAKE(ibv_get_device_list(NULL), free_list);
    while (*device && ibv_get_device_guid(*device) != stage->adapter)
        device++;
    STOP_IF(!*device);
    return MAKE(ibv_open_device(*device), ibv_close_device);
}

static struct ibv_cq *make_cq(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = MAKE(ibv_create_comp_channel(context), ibv_destroy_comp_channel);
    return MAKE(ibv_create_cq(context, 4 * DEPTH, NULL, channel, 0), ibv_destroy_cq);
}

static struct ibv_qp *make_qp(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_RC, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
    };
    return MAKE(ibv_create_qp_ex(pd->context, &init), ibv_destroy_qp);
}

static struct ibv_ah_attr route_to_self(struct ibv_context *context)
{
    struct ibv_port_attr port;
    union ibv_gid gid;
    TRY(!ibv_query_port(context, 1, &port) && !ibv_query_gid(context, 1, 0, &gid));
    return (struct ibv_ah_attr){.grh = {.dgid = gid, .hop_limit = 1}, .dlid = port.lid, .is_global = 1, .port_num = 1};
}

static void connect_qp(struct ibv_qp *qp, struct ibv_qp *peer, struct ibv_ah_attr route)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS, .path_mtu = IBV_MTU_1024, .ah_attr = route,
        .dest_qp_num = peer->qp_num, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 1, .timeout = 15,
        .retry_cnt = 7, .rnr_retry = 7,
    };
    TRY(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    TRY(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    TRY(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                      IBV_QP_MAX_QP_RD_ATOMIC));
}

struct pair {
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_qp *near, *far;
};

static struct pair make_pair(void)
{
    struct ibv_context *context = open_adapter();
    struct ibv_pd *pd = MAKE(ibv_alloc_pd(context), ibv_dealloc_pd);
    struct pair pair = {.cq = make_cq(context)};
    struct ibv_ah_attr route = route_to_self(context);
    pair.mr = MAKE(ibv_reg_mr(pd, memory, sizeof memory, ALL_ACCESS), ibv_dereg_mr);
    pair.near = make_qp(pd, pair.cq, NULL);
    pair.far = make_qp(pd, pair.cq, NULL);
    connect_qp(pair.near, pair.far, route);
    connect_qp(pair.far, pair.near, route);
    return pair;
}

void ibv_objects(void)
{
    struct ibv_context *context = open_adapter();
    struct ibv_pd *pd = MAKE(ibv_alloc_pd(context), ibv_dealloc_pd);
    struct ibv_cq *cq = make_cq(context);
    struct ibv_ah_attr route = route_to_self(context);
    struct ibv_mr *mr = MAKE(ibv_reg_mr(pd, memory, HALF, ALL_ACCESS), ibv_dereg_mr);
    struct ibv_srq_init_attr shared = {.attr = {DEPTH, 1, 0}};
    struct ibv_srq *srq = MAKE(ibv_create_srq(pd, &shared), ibv_destroy_srq);
    struct ibv_qp *qp = make_qp(pd, cq, srq);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    struct ibv_async_event event;
    MAKE(ibv_reg_mr_iova(pd, memory, HALF, (uintptr_t)memory % 4096, ALL_ACCESS), ibv_dereg_mr);
    MAKE(ibv_create_ah(pd, &route), ibv_destroy_ah);
    TRY(!ibv_query_device(context, &(struct ibv_device_attr){0}));
    TRY(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, memory, sizeof memory, 0));
    TRY(!ibv_resize_cq(cq, 1000));
    TRY(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 1000}, IBV_SRQ_MAX_WR));
    TRY(!ibv_post_srq_recv(srq, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){NULL}));
    connect_qp(qp, qp, route);
    TRY(!ibv_modify_qp(qp, &attr, IBV_QP_STATE) && !ibv_query_qp(qp, &attr, 0, &(struct ibv_qp_init_attr){0}));
    do {
        /* The driver loses an event for which it has no memory, and the library says so on standard error. */
        await(context->async_fd, true);
        TRY(!ibv_get_async_event(context, &event));
        ibv_ack_async_event(&event);
    } while (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED);
}

void ibv_transfers(void)
{
    struct pair pair = make_pair();
    struct ibv_qp_ex *batch = ibv_qp_to_qp_ex(pair.near);
    struct ibv_mw *window = MAKE(ibv_alloc_mw(pair.mr->pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
    struct ibv_mw_bind bind = {pair.far->qp_num, IBV_SEND_SIGNALED, {pair.mr, (uintptr_t)memory, 8, IBV_ACCESS_REMOTE_READ}};
    transfer(pair.near, pair.far, pair.mr);
    TRY(!ibv_bind_mw(pair.far, window, &bind));
    post_receive(pair.far, pair.mr);
    ibv_wr_start(batch);
    batch->wr_id = pair.near->qp_num;
    batch->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(batch);
    TRY(!ibv_wr_complete(batch));
    succeed(pair.cq, 3, false);
}

/* Gives a copy of the next event, which it has acknowledged. */
static struct rdma_cm_event expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event = NULL, copy;
    while (!event) {
        await(channel->fd, true);
        TRY(!rdma_get_cm_event(channel, &event) || errno == EAGAIN);
    }
    copy = *event;
    CHECK(!rdma_ack_cm_event(event));
    STOP_IF(copy.event != type);
    return copy;
}

/* If the driver cannot take the request, it is the client that gets an event. */
static struct rdma_cm_id *next_request(struct rdma_cm_id *listener, struct rdma_cm_id *client)
{
    struct pollfd both[] = {{listener->channel->fd, POLLIN, 0}, {client->channel->fd, POLLIN, 0}};
    for (struct rdma_cm_event *event; poll(both, 2, 2), !both[1].revents;) {
        TRY(!rdma_get_cm_event(listener->channel, &event) || (event = NULL, errno == EAGAIN));
        if (event) {
            struct rdma_cm_id *id = event->id;
            CHECK(!rdma_ack_cm_event(event));
            STOP_IF(id == listener);
            return LATER(rdma_destroy_id, id), id;
        }
        GIVE_UP_IF_HOPELESS(true);
    }
    longjmp(stop, __LINE__);
}

/* With a channel of its own. */
static struct rdma_cm_id *make_id(enum rdma_port_space space)
{
    struct rdma_event_channel *channel = MAKE(rdma_create_event_channel(), destroy_channel);
    struct rdma_cm_id *id;
    CHECK(!fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    TRY(!rdma_create_id(channel, &id, NULL, space));
    LATER(rdma_destroy_id, id);
    CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){15}, 1));
    return id;
}

#define AT(ip, port) ((struct sockaddr *)&(struct sockaddr_in){.sin_family = AF_INET, .sin_port = port, .sin_addr = ip})

static struct rdma_cm_id *listening(enum rdma_port_space space)
{
    struct rdma_cm_id *id = make_id(space);
    TRY(!rdma_bind_addr(id, AT(stage->address, 0)));
    TRY(!rdma_listen(id, 1));
    return id;
}

static struct rdma_cm_id *resolved(enum rdma_port_space space, __be16 port)
{
    struct rdma_cm_id *id = make_id(space);
    TRY(!rdma_resolve_addr(id, NULL, AT(stage->address, port), MINUTE));
    expect(id->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    TRY(!rdma_resolve_route(id, MINUTE));
    expect(id->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

/* Without a CQ, the library makes two. */
static void add_qp(struct rdma_cm_id *id, struct ibv_cq *cq)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .qp_type = id->qp_type};
    TRY(!rdma_create_qp(id, NULL, &init));
    LATER(destroy_own_qp, id);
}

struct ends {
    struct rdma_cm_id *client, *server;
    struct ibv_mr *mr;
};

static struct ends establish(struct rdma_conn_param *answer)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    struct ends ends = {.client = resolved(RDMA_PS_TCP, rdma_get_src_port(listener))};
    struct ibv_cq *cq = make_cq(ends.client->verbs);
    ends.mr = MAKE(ibv_reg_mr(ends.client->pd, memory, sizeof memory, ALL_ACCESS), ibv_dereg_mr);
    add_qp(ends.client, cq);
    TRY(!rdma_connect(ends.client, NULL));
    ends.server = next_request(listener, ends.client);
    add_qp(ends.server, cq);
    TRY(!rdma_accept(ends.server, answer));
    expect(ends.client->channel, RDMA_CM_EVENT_ESTABLISHED);
    expect(ends.server->channel, RDMA_CM_EVENT_ESTABLISHED);
    return ends;
}

void cm_connection(void)
{
    struct ends ends = establish(NULL);
    transfer(ends.client->qp, ends.server->qp, ends.mr);
    TRY(!rdma_disconnect(ends.client));
    expect(ends.server->channel, RDMA_CM_EVENT_DISCONNECTED);
    TRY(!rdma_disconnect(ends.server));
    expect(ends.client->channel, RDMA_CM_EVENT_DISCONNECTED);
}

void cm_datagrams(void)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_UDP), *client = resolved(RDMA_PS_UDP, rdma_get_src_port(listener));
    struct ibv_mr *mr = MAKE(rdma_reg_msgs(client, memory, sizeof memory), ibv_dereg_mr);
    add_qp(client, NULL);
    TRY(!rdma_connect(client, NULL));
    struct rdma_cm_id *server = next_request(listener, client);
    add_qp(server, make_cq(server->verbs));
    post_receive(server->qp, mr);
    TRY(!rdma_accept(server, NULL));
    struct rdma_ud_param service = expect(client->channel, RDMA_CM_EVENT_ESTABLISHED).param.ud;
    struct ibv_ah *ah = MAKE(ibv_create_ah(client->pd, &service.ah_attr), ibv_destroy_ah);
    TRY(!rdma_post_ud_send(client, NULL, memory, 8, mr, 0, ah, service.qp_num));
    succeed(server->qp->recv_cq, 1, true);
    TRY(!rdma_join_multicast(client, AT((struct in_addr){htonl(0xef000009)}, 0), NULL));
    expect(client->channel, RDMA_CM_EVENT_MULTICAST_JOIN);
}

/* Has the library make all that it keeps until the program ends, and takes the events that wait there. */
void start(void)
{
    for (struct ibv_context **context = MAKE(rdma_get_devices(NULL), free_contexts); *context; context++)
        while (poll(&(struct pollfd){(*context)->async_fd, POLLIN, 0}, 1, 0) == 1)
            CHECK(!ibv_get_async_event(*context, &(struct ibv_async_event){0}));
    listening(RDMA_PS_TCP);
}

void keep_everything(void)
{
    struct ibv_context *context = open_adapter();
    for (int count = 0; count < 50; count++, made_count = 0)
        make_cq(context);
}

/* Also where a request is unsignaled, refused or flushed. */
void name_qps(void)
{
    struct pair pair = make_pair();
    struct ibv_recv_wr *bad, list[DEPTH + 1];
    transfer(pair.near, pair.far, pair.mr);
    for (int index = 0; index <= DEPTH; index++)
        list[index] = (struct ibv_recv_wr){.wr_id = index, .next = index < DEPTH ? &list[index + 1] : NULL};
    CHECK(ibv_post_recv(pair.far, list, &bad) == ENOMEM && bad == &list[DEPTH]);
    TRY(!ibv_modify_qp(pair.far, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    for (uint64_t index = 0; index < DEPTH; index++) {
        struct ibv_wc wc = any_completion(pair.cq, false);
        CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == index && wc.qp_num == pair.far->qp_num);
    }
    post(pair.far, pair.mr, IBV_WR_SEND, 0);
    struct ibv_wc wc = any_completion(pair.cq, false);
    CHECK(wc.status == IBV_WC_WR_FLUSH_ERR && wc.wr_id == pair.far->qp_num && wc.qp_num == pair.far->qp_num);
}

void serve_no_reads(void)
{
    struct ends ends = establish(&(struct rdma_conn_param){0});
    post(ends.client->qp, ends.mr, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED);
    succeed(ends.client->qp->send_cq, 1, false);
    post(ends.client->qp, ends.mr, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
    CHECK(any_completion(ends.client->qp->send_cq, false).status != IBV_WC_SUCCESS);
}

void serve_two_reads(void)
{
    struct ends ends = establish(&(struct rdma_conn_param){.responder_resources = 2});
    struct ibv_qp_attr client, server;
    TRY(!ibv_query_qp(ends.client->qp, &client, 0, &(struct ibv_qp_init_attr){0}));
    TRY(!ibv_query_qp(ends.server->qp, &server, 0, &(struct ibv_qp_init_attr){0}));
    CHECK(client.max_rd_atomic == 2 && server.max_dest_rd_atomic == 2);
    transfer(ends.client->qp, ends.server->qp, ends.mr);
}

void listen_in_vain(void)
{
    struct rdma_cm_id *id = make_id(RDMA_PS_TCP);
    CHECK(!rdma_bind_addr(id, AT(stage->address, 0)) && rdma_listen(id, 1) == -1 && errno == EADDRNOTAVAIL);
}

void resolve_too_briefly(void)
{
    struct rdma_cm_id *id = make_id(RDMA_PS_TCP);
    TRY(!rdma_resolve_addr(id, NULL, AT(stage->address, 1), 1));
    CHECK(expect(id->channel, RDMA_CM_EVENT_ADDR_ERROR).status == -ETIMEDOUT);
}

void resolve_patiently(void)
{
    resolved(RDMA_PS_TCP, 1);
}
