/* Uses libtestbed.so as a program in any language would, well and badly. */
#include <assert.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#include "testbed.h"

#define ACCESS_VIOLATION ((int32_t)0xC0000005)
#define INVALID_HANDLE ((int32_t)0xC0000008)
#define INVALID_PARAMETER ((int32_t)0xC000000D)

enum {
    GET_COMP_CB_INFO = 0x003B0004,
    BIND = 0x003B000C,
    BIND_CQ = 0x003B0020,
    GET_VENDOR_LIBCFG = 0x003B0030,
    PAGE = 4096,
};

static const char DEVICE[] = "\\\\.\\ibal";

struct client {
    uint64_t main, callbacks;
    pthread_t waiter;
    int32_t status;
};

static void *wait_for_a_callback(void *argument)
{
    struct client *client = argument;
    uint64_t context;
    client->status =
        testbed_ioctl(client->callbacks, GET_COMP_CB_INFO, NULL, 0, &context, sizeof context, NULL);
    return NULL;
}

/* Binds two files, and leaves a thread blocked on the second. */
static void connect_client(struct client *client)
{
    const uint32_t version = 13;
    uint32_t returned = 99;
    client->main = testbed_open(DEVICE);
    client->callbacks = testbed_open(DEVICE);
    assert(client->main != 0 && client->callbacks != 0);
    assert(testbed_ioctl(client->main, BIND, &version, 4, NULL, 0, &returned) == 0 && returned == 0);
    assert(testbed_ioctl(client->main, BIND_CQ, &client->callbacks, 8, NULL, 0, NULL) == 0);
    client->status = 0;
    assert(pthread_create(&client->waiter, NULL, wait_for_a_callback, client) == 0);
    usleep(20000);
}

/* The request is cancelled, unless the host was too busy to start the thread in time. */
static void expect_release(struct client *client)
{
    assert(pthread_join(client->waiter, NULL) == 0);
    assert(client->status < 0);
}

static void bad_pointers_give_a_status(uint64_t file)
{
    char *pages = mmap(NULL, 2 * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *read_only = pages, *unmapped = pages + PAGE, out[36];
    const uint64_t guid = 0;
    uint32_t returned;
    assert(pages != MAP_FAILED && mprotect(unmapped, PAGE, PROT_NONE) == 0);

    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, read_only, 8, out, 36, &returned) == 0);
    assert(returned == 36);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, unmapped, 8, out, 36, NULL) == ACCESS_VIOLATION);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, unmapped - 4, 8, out, 36, NULL) == ACCESS_VIOLATION);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, &guid, 8, read_only, 36, NULL) == ACCESS_VIOLATION);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, &guid, 8, out, 36, (uint32_t *)read_only) == ACCESS_VIOLATION);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, NULL, 8, out, 36, NULL) == INVALID_PARAMETER);
    assert(testbed_ioctl(file, GET_VENDOR_LIBCFG, &guid, 8, NULL, 36, NULL) == INVALID_PARAMETER);
    assert(testbed_ioctl(~file, GET_VENDOR_LIBCFG, &guid, 8, out, 36, NULL) == INVALID_HANDLE);
    assert(testbed_open(NULL) == 0 && testbed_open(unmapped) == 0 && testbed_open("\\\\.\\none") == 0);
    assert(testbed_pnp(NULL) == ACCESS_VIOLATION && testbed_pnp("nap") == INVALID_PARAMETER);
}

static void devices_come_and_go(void)
{
    assert(testbed_pnp("sleep") == 0 && testbed_pnp("sleep") < 0 && testbed_pnp("resume") == 0);
    assert(testbed_pnp("remove") == 0 && testbed_open(DEVICE) == 0 && testbed_pnp("remove") < 0);
    assert(testbed_pnp("add") == 0 && testbed_pnp("surprise-remove") == 0 && testbed_pnp("add") == 0);
}

int main(int count, char **arguments)
{
    assert(count == 2);
    alarm(120);
    assert(testbed_open(DEVICE) == 0 && testbed_pnp("add") < 0 && testbed_shutdown() == 0);
    assert(testbed_ioctl(4, BIND, NULL, 0, NULL, 0, NULL) == INVALID_HANDLE);
    assert(testbed_boot(NULL, NULL) < 0 && testbed_boot("missing.sys", NULL) < 0);
    assert(testbed_boot(arguments[1], "IbalDebugLevel=five") == INVALID_PARAMETER);

    for (int boot = 0; boot < 2; boot++) {
        struct client first, second;
        assert(testbed_boot(arguments[1], boot ? NULL : " IbalDebugLevel = 5; ibaldebugflags=0XFFFF;") == 0);
        assert(testbed_boot(arguments[1], NULL) < 0);
        devices_come_and_go();
        connect_client(&first);
        connect_client(&second);
        bad_pointers_give_a_status(first.main);
        testbed_close(first.callbacks);
        testbed_close(first.callbacks);
        expect_release(&first);
        assert(testbed_shutdown() == 0);
        expect_release(&second);
    }
    return 0;
}
