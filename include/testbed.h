/*
 * libtestbed.so: runs ibbus.sys inside the calling process.
 *
 * Calls may come from any thread, and several may block at once. Any readable or writable memory of
 * the process is user memory. Debugger output and violations go to standard error.
 */
#ifndef TESTBED_H
#define TESTBED_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Loads the driver and starts its root device. `parameters` is NULL, or registry DWORDs such as
 * "Name=5;Other=0x10". Returns an NTSTATUS. One driver runs at a time; it can boot again after a
 * shutdown.
 */
int32_t testbed_boot(const char *sys_path, const char *parameters);

/*
 * Opens a device such as "\\\\.\\ibal" as an administrator, for overlapped I/O. All files belong to
 * one process. Returns the handle, which is also what BIND_x takes, or 0 on failure.
 */
uint64_t testbed_open(const char *name);

/*
 * DeviceIoControl. Returns an NTSTATUS, and blocks only its own caller while the request is pended.
 * `returned` may be NULL. A NULL buffer counts as empty, and any other bad pointer gives
 * STATUS_ACCESS_VIOLATION.
 */
int32_t testbed_ioctl(uint64_t file, uint32_t code, const void *in, uint32_t in_len,
                      void *out, uint32_t out_len, uint32_t *returned);

/* CloseHandle. Requests that are pended on the file are cancelled. */
void testbed_close(uint64_t file);

/*
 * Plays "add", "remove", "surprise-remove", "sleep" or "resume" on the root device, and returns an
 * NTSTATUS once the sequence has ended.
 */
int32_t testbed_pnp(const char *event);

/*
 * Ends the process, which releases every blocked ioctl and closes every file, then removes the
 * device and unloads the driver. Returns the number of violations and leaks.
 */
int32_t testbed_shutdown(void);

#ifdef __cplusplus
}
#endif

#endif
