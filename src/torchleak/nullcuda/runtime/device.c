/* The devices, which are all alike. Their limits are those of compute capability 8.0, which every release from 2.0
 * has kernels for, so PyTorch picks the code paths (bfloat16, flash attention) of such a GPU.
 * They can give another capability as their own, to stand for another generation.
 */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
    CAPABILITY = 80,
    MULTIPROCESSORS = 108,
    WARP = 32,
    THREADS_PER_BLOCK = 1024,
    BLOCK_DEPTH = 64,
    GRID_HEIGHT = 65535,
    THREADS_PER_MULTIPROCESSOR = 2048,
    BLOCKS_PER_MULTIPROCESSOR = 32,
    REGISTERS = 65536,
    CONSTANT_BYTES = 64 << 10,
    SHARED_PER_BLOCK = 48 << 10,
    SHARED_PER_BLOCK_OPT_IN = 163 << 10,
    SHARED_PER_MULTIPROCESSOR = 164 << 10,
    L2_BYTES = 40 << 20,
};

/* cudaDeviceProp. CUDA 12 added fields at its end, and CUDA 13 dropped some from its middle. */
#define OFFSET(before_13, from_13) (CUDA_VERSION < 13000 ? before_13 : from_13)
enum { MAJOR_ATTRIBUTE = 75, MINOR_ATTRIBUTE = 76 };
enum { PROPERTIES_SIZE = CUDA_VERSION < 12000 ? 728 : OFFSET(1032, 1008), TOTAL_MEMORY_OFFSET = 288 };

/* Each limit, with its place in cudaDeviceProp and its number as a cudaDeviceAttr. Some fields
 * are a size_t, whose low half comes first. Whatever is not listed is 0: a feature that is absent.
 */
static const struct limit {
    int offset, attribute, value;
} limits[] = {
    {296, 8, SHARED_PER_BLOCK},
    {304, 12, REGISTERS},
    {308, 10, WARP},
    {312, 11, INT_MAX}, /* pitch */
    {320, 1, THREADS_PER_BLOCK},
    {324, 2, THREADS_PER_BLOCK}, /* a block's x, y and z */
    {328, 3, THREADS_PER_BLOCK},
    {332, 4, BLOCK_DEPTH},
    {336, 5, INT_MAX}, /* a grid's x, y and z */
    {340, 6, GRID_HEIGHT},
    {344, 7, GRID_HEIGHT},
    {352, 9, CONSTANT_BYTES},
    {360, MAJOR_ATTRIBUTE, 0}, /* these two come from capability() */
    {364, MINOR_ATTRIBUTE, 0},
    {368, 14, 512}, /* texture alignment */
    {OFFSET(388, 384), 16, MULTIPROCESSORS},
    {OFFSET(604, 588), 41, 1}, /* unified addressing */
    {OFFSET(616, 596), 38, L2_BYTES},
    {OFFSET(624, 604), 39, THREADS_PER_MULTIPROCESSOR},
    {OFFSET(628, 608), 78, 1}, /* stream priorities */
    {OFFSET(640, 624), 81, SHARED_PER_MULTIPROCESSOR},
    {OFFSET(648, 632), 82, REGISTERS},
    {OFFSET(688, 668), 95, 1}, /* cooperative launch */
    {OFFSET(696, 672), 97, SHARED_PER_BLOCK_OPT_IN},
    {OFFSET(712, 688), 106, BLOCKS_PER_MULTIPROCESSOR},
};
enum { LIMITS = sizeof limits / sizeof *limits };

static int capability(void)
{
    const char *text = getenv("TORCHLEAK_NULLCUDA_CAPABILITY");
    return text ? atoi(text) : CAPABILITY;
}

static int value_of(const struct limit *limit)
{
    switch (limit->attribute) {
    case MAJOR_ATTRIBUTE: return capability() / 10;
    case MINOR_ATTRIBUTE: return capability() % 10;
    default: return limit->value;
    }
}

int nullcuda_answer(int *result, int value)
{
    *result = value;
    return SUCCESS;
}

/* A program may hide some, by setting CUDA_VISIBLE_DEVICES before it starts CUDA. */
static int device_count(void)
{
    const char *text = getenv("TORCHLEAK_NULLCUDA_DEVICES"), *listed = getenv("CUDA_VISIBLE_DEVICES");
    int count = text ? atoi(text) : 1, visible = listed ? 1 : MAX_DEVICES;
    for (; listed && *listed; listed++)
        visible += *listed == ',' && listed[1];
    return count < visible ? count : visible;
}

static _Thread_local int current_device;
static atomic_bool has_context[MAX_DEVICES] = {true};

/* A device that is in use is asked about often, and getenv() is unsafe beside a setenv(). */
static int check(int device)
{
    bool is_in_use = device >= 0 && device < MAX_DEVICES && has_context[device];
    return is_in_use || (device > 0 && device < device_count()) ? SUCCESS : INVALID_DEVICE;
}

int cudaSetDevice(int device)
{
    if (check(device) != SUCCESS)
        return INVALID_DEVICE;
    has_context[current_device = device] = true;
    return SUCCESS;
}

int nullcuda_current_device(void) { return current_device; }
int cudaGetDevice(int *device) { return nullcuda_answer(device, current_device); }
int cudaGetDeviceCount(int *count) { return nullcuda_answer(count, device_count()); }
int cudaDeviceCanAccessPeer(int *can, int one, int other) { return nullcuda_answer(can, one != other); }
int cudaDriverGetVersion(int *version) { return nullcuda_answer(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int *version) { return nullcuda_answer(version, CUDA_VERSION); }
int cuptiGetVersion(int *version) { return nullcuda_answer(version, CUDA_VERSION); }
int cuDeviceGet(int *device, int index) { return nullcuda_answer(device, index); }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }

int cudaGetDeviceProperties(char *properties, int device)
{
    size_t capacity = nullcuda_capacity();
    memset(properties, 0, PROPERTIES_SIZE);
    strcpy(properties, "nullcuda");
    memcpy(properties + TOTAL_MEMORY_OFFSET, &capacity, sizeof capacity);
    for (int index = 0; index < LIMITS; index++)
        memcpy(properties + limits[index].offset, &(int){value_of(&limits[index])}, sizeof(int));
    return check(device);
}

int cudaGetDeviceProperties_v2(char *properties, int device)
{
    return cudaGetDeviceProperties(properties, device);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device)
{
    *value = 0;
    for (int index = 0; index < LIMITS; index++)
        if (limits[index].attribute == attribute)
            *value = value_of(&limits[index]);
    return check(device);
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    enum { VIRTUAL_MEMORY_SUPPORTED = 102 };
    if (attribute == VIRTUAL_MEMORY_SUPPORTED)
        return nullcuda_answer(value, 1);
    return cudaDeviceGetAttribute(value, attribute, device);
}

/* Kernels. Launch code divides by these answers, and CUB picks its tuning from the versions. */

struct function_attributes { /* the start of cudaFuncAttributes, the same in every version */
    size_t shared_bytes, constant_bytes, local_bytes;
    int max_threads, registers, ptx_version, binary_version, cache_mode, max_dynamic_shared_bytes;
};

int cudaFuncGetAttributes(struct function_attributes *attributes)
{
    *attributes = (struct function_attributes){
        .max_threads = THREADS_PER_BLOCK,
        .registers = 32,
        .ptx_version = capability(),
        .binary_version = capability(),
        .max_dynamic_shared_bytes = SHARED_PER_BLOCK,
    };
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, handle kernel, int block_size)
{
    int fit = THREADS_PER_MULTIPROCESSOR / (block_size > 0 ? block_size : 1);
    return nullcuda_answer(blocks, fit < BLOCKS_PER_MULTIPROCESSOR ? fit : BLOCKS_PER_MULTIPROCESSOR);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, handle kernel, int size)
{
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, size);
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, handle kernel, int size)
{
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, size);
}

/* The driver's context, which always exists */

int cuCtxGetCurrent(handle *context)
{
    static char the_context;
    *context = &the_context;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(handle *context) { return cuCtxGetCurrent(context); }

int cuDevicePrimaryCtxGetState(int device, int *flags, int *active)
{
    *flags = 0;
    return nullcuda_answer(active, check(device) == SUCCESS && has_context[device]);
}

/* An out-of-memory message lists the other processes on the device. */
int nvmlDeviceGetComputeRunningProcesses(handle device, int *count) { return nullcuda_answer(count, 0); }

/* Newer releases ask the runtime for the driver's functions. */

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *query_result)
{
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function)
        nullcuda_unimplemented(name);
    if (CUDA_VERSION >= 12000 && query_result) /* CUDA 11 has no such parameter */
        *query_result = *function ? 0 : 1;
    return *function ? SUCCESS : NOT_FOUND;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     uint64_t flags, int *query_result)
{
    return cudaGetDriverEntryPoint(name, function, flags, query_result);
}
