/* Device memory is address space that can be neither read nor written, counted against its
 * device's capacity. It never becomes resident, and host code that follows a device pointer crashes as it
 * would with a GPU. Pinned memory is ordinary heap.
 */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    PAGE = 4096,
    PINNED_ALIGNMENT = 512,
    GRANULE = 2 << 20, /* the unit of the driver's virtual memory functions */
    MAX_REGIONS = 1 << 20,
};
enum memory_type { UNREGISTERED = 0, PINNED = 1, DEVICE = 2, MANAGED = 3 }; /* cudaMemoryType */

struct region {
    uintptr_t start;
    size_t size;
    enum memory_type type;
    int device;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Highest address first: mmap works downwards, so most insertions are at the end. */
static struct region regions[MAX_REGIONS];
static size_t region_count;
static atomic_size_t used_bytes[MAX_DEVICES], mapped_bytes;

/* The table of regions */

static size_t first_at_or_below(uintptr_t address)
{
    size_t low = 0, high = region_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (regions[middle].start > address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool add_region(void *start, size_t size, enum memory_type type)
{
    pthread_mutex_lock(&lock);
    bool has_room = region_count < MAX_REGIONS;
    if (has_room) {
        size_t index = first_at_or_below((uintptr_t)start);
        memmove(&regions[index + 1], &regions[index], (region_count++ - index) * sizeof *regions);
        regions[index] = (struct region){(uintptr_t)start, size, type, nullcuda_current_device()};
    }
    pthread_mutex_unlock(&lock);
    if (has_room && type == PINNED)
        nullcuda_count_pinned(size);
    return has_room;
}

/* Its size is 0 if none of that type starts there. */
static struct region remove_region(void *start, enum memory_type type)
{
    struct region removed = {0};
    pthread_mutex_lock(&lock);
    size_t index = first_at_or_below((uintptr_t)start);
    struct region *found = &regions[index];
    if (index < region_count && found->start == (uintptr_t)start && found->type == type) {
        removed = *found;
        memmove(found, found + 1, (--region_count - index) * sizeof *regions);
    }
    pthread_mutex_unlock(&lock);
    if (removed.type == PINNED)
        nullcuda_count_pinned(-removed.size);
    return removed;
}

static struct region region_of(const void *pointer)
{
    uintptr_t address = (uintptr_t)pointer;
    pthread_mutex_lock(&lock);
    size_t index = first_at_or_below(address);
    bool inside = index < region_count && address - regions[index].start < regions[index].size;
    struct region found = inside ? regions[index] : (struct region){.type = UNREGISTERED};
    pthread_mutex_unlock(&lock);
    return found;
}

/* Capacity and address space */

size_t nullcuda_capacity(void)
{
    const char *text = getenv("TORCHLEAK_NULLCUDA_CAPACITY");
    return text ? strtoull(text, NULL, 10) : 0;
}

size_t nullcuda_mapped_bytes(void) { return mapped_bytes; }

size_t nullcuda_used_bytes(void)
{
    size_t total = 0;
    for (int device = 0; device < MAX_DEVICES; device++)
        total += used_bytes[device];
    return total;
}

static bool take_capacity(int device, size_t size)
{
    size_t capacity = nullcuda_limit(), used = used_bytes[device];
    do {
        if (size > capacity || used + nullcuda_nccl_bytes(device) > capacity - size)
            return false;
    } while (!atomic_compare_exchange_weak(&used_bytes[device], &used, used + size));
    nullcuda_publish(device, size);
    return true;
}

static void give_back_capacity(int device, size_t size)
{
    used_bytes[device] -= size;
    nullcuda_publish(device, -size);
}

static size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

static void *map_addresses(size_t size, enum memory_type type)
{
    int access = type == MANAGED ? PROT_READ | PROT_WRITE : PROT_NONE;
    void *start = mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    if (!add_region(start, size, type)) {
        munmap(start, size);
        return NULL;
    }
    mapped_bytes += whole_pages(size);
    return start;
}

static struct region unmap_addresses(void *start, enum memory_type type)
{
    struct region region = remove_region(start, type);
    if (region.size) {
        nullcuda_forget(start, region.size);
        munmap(start, region.size);
        mapped_bytes -= whole_pages(region.size);
    }
    return region;
}

/* Device memory */

int cudaMalloc(void **pointer, size_t size)
{
    *pointer = NULL;
    if (size == 0)
        return SUCCESS;
    if (!take_capacity(nullcuda_current_device(), size))
        return OUT_OF_MEMORY;
    *pointer = map_addresses(size, DEVICE);
    if (!*pointer)
        give_back_capacity(nullcuda_current_device(), size);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

/* Paged optimizers keep their state here. It moves to the host when the device is full. */
int cudaMallocManaged(void **pointer, size_t size)
{
    *pointer = map_addresses(size ? size : 1, MANAGED);
    nullcuda_pretend(MANAGED_MEMORY);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

int cudaFree(void *pointer)
{
    if (unmap_addresses(pointer, MANAGED).size)
        return SUCCESS;
    struct region region = unmap_addresses(pointer, DEVICE);
    give_back_capacity(region.device, region.size);
    return region.size || !pointer ? SUCCESS : INVALID_VALUE;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    int device = nullcuda_current_device();
    size_t used = used_bytes[device] + nullcuda_nccl_bytes(device);
    *total_bytes = nullcuda_capacity();
    *free_bytes = used < *total_bytes ? *total_bytes - used : 0;
    return SUCCESS;
}

/* Expandable segments reserve addresses and take memory in separate calls. */

int cuMemAddressReserve(void **start, size_t size)
{
    *start = map_addresses(size, DEVICE);
    return *start ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemAddressFree(void *start) { return unmap_addresses(start, DEVICE).size ? SUCCESS : INVALID_VALUE; }

int cuMemGetAllocationGranularity(size_t *granularity)
{
    *granularity = GRANULE;
    return SUCCESS;
}

struct allocation_properties { /* the start of CUmemAllocationProp */
    int type, handle_types, location_type, device;
};

/* The handle is a serial number, the device and the size in granules, so nothing is stored. */
int cuMemCreate(uint64_t *allocation, size_t size, const struct allocation_properties *properties)
{
    static atomic_uint serial;
    unsigned device = properties ? properties->device : 0;
    if (size == 0 || size % GRANULE || device >= MAX_DEVICES)
        return INVALID_VALUE;
    if (!take_capacity(device, size))
        return OUT_OF_MEMORY;
    *allocation = ((uint64_t)serial++ * MAX_DEVICES + device) << 32 | size / GRANULE;
    return SUCCESS;
}

int cuMemRelease(uint64_t allocation)
{
    give_back_capacity((allocation >> 32) % MAX_DEVICES, (allocation & UINT32_MAX) * GRANULE);
    return SUCCESS;
}

/* Pinned memory */

int cudaHostAlloc(void **pointer, size_t size)
{
    *pointer = NULL;
    if (size == 0)
        return SUCCESS;
    if (posix_memalign(pointer, PINNED_ALIGNMENT, size) == 0 && add_region(*pointer, size, PINNED))
        return SUCCESS;
    free(*pointer);
    *pointer = NULL;
    return OUT_OF_MEMORY;
}

int cudaMallocHost(void **pointer, size_t size) { return cudaHostAlloc(pointer, size); }

int cudaFreeHost(void *pointer)
{
    if (pointer && !remove_region(pointer, PINNED).size)
        return INVALID_VALUE;
    free(pointer);
    return SUCCESS;
}

int cudaHostRegister(void *pointer, size_t size)
{
    if (size == 0)
        return INVALID_VALUE;
    return add_region(pointer, size, PINNED) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaHostUnregister(void *pointer)
{
    return remove_region(pointer, PINNED).size ? SUCCESS : INVALID_VALUE;
}

struct pointer_attributes {
    enum memory_type type;
    int device;
    void *on_device, *on_host;
};

int cudaPointerGetAttributes(struct pointer_attributes *attributes, void *pointer)
{
    struct region region = region_of(pointer);
    enum memory_type type = region.type;
    *attributes = (struct pointer_attributes){
        .type = type,
        .device = region.device,
        .on_device = type == UNREGISTERED ? NULL : pointer,
        .on_host = type == DEVICE ? NULL : pointer,
    };
    return SUCCESS;
}

int nullcuda_is_on_device(const void *pointer) { return region_of(pointer).type == DEVICE; }
