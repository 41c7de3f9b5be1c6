/* The loops of src/bin/containers.rs over OpenSM's component library.
 * Usage: osmcomp list|ascending|random|pool ITEMS ROUNDS OBJECT_BYTES. Prints nanoseconds per item. */

#include <complib/cl_qlist.h>
#include <complib/cl_qmap.h>
#include <complib/cl_qpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BARRIER() __asm__ volatile("" ::: "memory")

static double cpu_nanos(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static uint64_t next_random(void) {
    static uint64_t state = 1;
    state ^= state << 13;
    state ^= state >> 7;
    return state ^= state << 17;
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory)
        abort();
    return memory;
}

static void **make_objects(size_t items, size_t bytes) {
    void **objects = allocate(items, sizeof *objects);
    for (size_t i = 0; i < items; i++)
        objects[i] = memset(allocate(1, bytes), 1, bytes);
    return objects;
}

static double list(size_t items, size_t rounds, size_t bytes) {
    void **objects = make_objects(items, bytes);
    cl_qlist_t *list = allocate(1, sizeof *list);
    cl_qlist_init(list);
    double began = cpu_nanos();
    while (rounds--) {
        for (size_t i = 0; i < items; i++) {
            cl_qlist_insert_tail(list, objects[i]);
            BARRIER();
        }
        for (size_t i = 0; i < items; i++) {
            objects[i] = cl_qlist_remove_head(list);
            BARRIER();
        }
    }
    return cpu_nanos() - began;
}

static double map(size_t items, size_t rounds, size_t bytes, int random) {
    void **objects = make_objects(items, bytes);
    uint64_t *keys = allocate(items, sizeof *keys), *order = allocate(items, sizeof *order);
    cl_qmap_t *map = allocate(1, sizeof *map);
    cl_qmap_init(map);
    double total = 0;
    while (rounds--) {
        for (size_t i = 0; i < items; i++)
            keys[i] = order[i] = random ? next_random() : i;
        for (size_t i = 1; random && i < items; i++) {
            size_t other = next_random() % (i + 1);
            uint64_t key = order[i];
            order[i] = order[other];
            order[other] = key;
        }
        double began = cpu_nanos();
        for (size_t i = 0; i < items; i++)
            if (cl_qmap_insert(map, keys[i], objects[i]) != objects[i])
                abort();
        for (size_t i = 0; i < items; i++)
            if (cl_qmap_get(map, order[i]) == cl_qmap_end(map))
                abort();
        for (size_t i = 0; i < items; i++)
            objects[i] = cl_qmap_remove(map, order[i]);
        total += cpu_nanos() - began;
    }
    return total;
}

static double pool(size_t items, size_t rounds, size_t bytes) {
    void **objects = memset(allocate(items, sizeof *objects), 1, items * sizeof *objects);
    cl_qpool_t *pool = allocate(1, sizeof *pool);
    cl_qpool_construct(pool);
    if (cl_qpool_init(pool, items, items, 0, bytes, NULL, NULL, NULL) != CL_SUCCESS)
        abort();
    double began = cpu_nanos();
    while (rounds--) {
        for (size_t i = 0; i < items; i++) {
            objects[i] = cl_qpool_get(pool);
            BARRIER();
        }
        for (size_t i = 0; i < items; i++) {
            cl_qpool_put(pool, objects[i]);
            BARRIER();
        }
    }
    return cpu_nanos() - began;
}

int main(int argc, char **argv) {
    if (argc != 5)
        return 2;
    size_t items = strtoul(argv[2], NULL, 10), rounds = strtoul(argv[3], NULL, 10);
    size_t bytes = strtoul(argv[4], NULL, 10);
    double nanos = !strcmp(argv[1], "list")   ? list(items, rounds, bytes)
                   : !strcmp(argv[1], "pool") ? pool(items, rounds, bytes)
                                              : map(items, rounds, bytes, !strcmp(argv[1], "random"));
    printf("%f\n", nanos / (double)(items * rounds));
    return 0;
}
