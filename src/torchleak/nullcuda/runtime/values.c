/* Small values that the program has put on the device, so that they read back as they were.
 *
 * A value lasts until it is overwritten, or PyTorch's allocator frees its tensor. No kernel runs,
 * so none changes it; but one that is read after a kernel may be out of date, and that is owned up.
 */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

enum {
    MAX_VALUES = 1 << 15,
    ARENA_BYTES = 8 << 20,
    /* A model's small weights must leave room for counters, such as an optimizer's steps. */
    LARGEST_COUNTER = 1 << 10,
    ROOM_FOR_OTHERS = ARENA_BYTES / 2,
    /* The arena's pages become resident, so what is dead in it is kept small. */
    LEAST_GARBAGE = 64 << 10,
};

struct value {
    uintptr_t start;
    size_t size, launches;
    char *bytes;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct value values[MAX_VALUES]; /* in order of address, and none overlaps another */
static atomic_size_t value_count, launches;
static char arenas[2][ARENA_BYTES];
static size_t arena, arena_used, live_bytes;

static size_t first_that_ends_after(uintptr_t address)
{
    size_t low = 0, high = value_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (values[middle].start + values[middle].size <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void insert(size_t index, struct value value)
{
    memmove(&values[index + 1], &values[index], (value_count++ - index) * sizeof *values);
    values[index] = value;
    live_bytes += value.size;
}

static void forget(uintptr_t start, size_t size)
{
    uintptr_t end = start + size;
    size_t first = first_that_ends_after(start), last = first;
    while (last < value_count && values[last].start < end)
        live_bytes -= values[last++].size;
    if (first == last)
        return;
    struct value before = values[first], after = values[last - 1];
    memmove(&values[first], &values[last], (value_count - last) * sizeof *values);
    value_count -= last - first;
    if (after.start + after.size > end) {
        size_t cut = end - after.start;
        insert(first, (struct value){end, after.size - cut, after.launches, after.bytes + cut});
    }
    if (before.start < start && value_count < MAX_VALUES) {
        before.size = start - before.start;
        insert(first, before);
    }
}

static void compact(void)
{
    arena = !arena;
    arena_used = 0;
    for (size_t index = 0; index < value_count; index++) {
        struct value *value = &values[index];
        value->bytes = memcpy(arenas[arena] + arena_used, value->bytes, value->size);
        arena_used += value->size;
    }
}

void nullcuda_forget(const void *on_device, size_t size)
{
    if (value_count == 0 || size == 0)
        return;
    pthread_mutex_lock(&lock);
    forget((uintptr_t)on_device, size);
    pthread_mutex_unlock(&lock);
}

void nullcuda_remember(const void *on_device, const void *bytes, size_t size, enum knowledge known)
{
    nullcuda_forget(on_device, size);
    if (size == 0 || size > LARGEST_VALUE || known == UNKNOWN)
        return;
    pthread_mutex_lock(&lock);
    size_t room = size <= LARGEST_COUNTER ? ARENA_BYTES : ROOM_FOR_OTHERS;
    if (value_count < MAX_VALUES && live_bytes + size <= room) {
        if (arena_used > 2 * live_bytes + LEAST_GARBAGE || arena_used + size > ARENA_BYTES)
            compact();
        struct value value = {(uintptr_t)on_device, size, launches - (known != EXACT),
                              memcpy(arenas[arena] + arena_used, bytes, size)};
        arena_used += size;
        insert(first_that_ends_after(value.start), value);
    }
    pthread_mutex_unlock(&lock);
}

enum knowledge nullcuda_recall(void *bytes, const void *on_device, size_t size)
{
    uintptr_t start = (uintptr_t)on_device, end = start + size;
    size_t found = 0, exact = 0;
    memset(bytes, 0, size);
    pthread_mutex_lock(&lock);
    for (size_t i = first_that_ends_after(start); i < value_count && values[i].start < end; i++) {
        struct value *value = &values[i];
        uintptr_t from = value->start > start ? value->start : start;
        uintptr_t to = value->start + value->size < end ? value->start + value->size : end;
        memcpy((char *)bytes + (from - start), value->bytes + (from - value->start), to - from);
        found += to - from;
        exact += value->launches == launches ? to - from : 0;
    }
    pthread_mutex_unlock(&lock);
    return exact == size ? EXACT : found ? DOUBTFUL : UNKNOWN;
}

void nullcuda_copy_on_device(const void *to, const void *from, size_t size)
{
    char bytes[LARGEST_VALUE];
    if (to != from)
        nullcuda_remember(to, bytes, size,
                          size <= LARGEST_VALUE ? nullcuda_recall(bytes, from, size) : UNKNOWN);
}

int cudaMemset(void *on_device, int byte, size_t size)
{
    nullcuda_forget(on_device, size);
    return SUCCESS;
}

int cudaMemsetAsync(void *on_device, int byte, size_t size)
{
    return cudaMemset(on_device, byte, size);
}

int nullcuda_launch(void)
{
    launches++;
    return SUCCESS;
}

#define LAUNCHES(function) int function(void) { return nullcuda_launch(); }

LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchCooperativeKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchCooperativeKernel)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)

/* PyTorch's allocator reuses blocks without a word to the runtime, but tells the profiler of each
 * through c10::reportMemoryUsageToProfiler. A negative size is a free; a c10::Device has two bytes.
 */
enum { CUDA_DEVICE_TYPE = 1 };
#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
typedef void report_function(void *, long, size_t, size_t, uint16_t);
report_function report_memory_usage __asm__(REPORT);

void report_memory_usage(void *block, long size, size_t allocated, size_t reserved, uint16_t device)
{
    static report_function *_Atomic original;
    if (!original)
        original = (report_function *)dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT);
    nullcuda_forget(block, size < 0 ? -size : size);
    if (device % 256 == CUDA_DEVICE_TYPE)
        nullcuda_note_allocated(device / 256, allocated);
    original(block, size, allocated, reserved, device);
}
