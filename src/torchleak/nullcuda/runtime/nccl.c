/* NCCL for one rank that is alone. Every other rank is taken to hold what this one does.
 *
 * A communicator is its device, size and rank, kept in the handle.
 * The `Config` forms of the collectives have one more parameter at their end.
 */
#include "nullcuda.h"

#include <stdatomic.h>
#include <string.h>

enum { UNIQUE_ID_BYTES = 128, RANK_BITS = 20, ALIGNMENT_BITS = 4 };
enum type { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };
enum operation { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, PREMULTIPLIED_SUM };
typedef struct { char bytes[UNIQUE_ID_BYTES]; } unique_id;

static int join_on(int device, handle *comm, int ranks, int rank)
{
    static atomic_uintptr_t serial;
    uintptr_t number = ++serial * MAX_DEVICES + device;
    *comm = (handle)(((number << RANK_BITS | ranks) << RANK_BITS | rank) << ALIGNMENT_BITS);
    nullcuda_count_communicators(device, ranks > 1);
    return SUCCESS;
}

static int join(handle *comm, int ranks, int rank)
{
    return join_on(nullcuda_current_device(), comm, ranks, rank);
}

static int rank_in(handle comm) { return ((uintptr_t)comm >> ALIGNMENT_BITS) % (1 << RANK_BITS); }
static int ranks_of(handle comm) { return rank_in((handle)((uintptr_t)comm >> RANK_BITS)); }
static int device_of(handle comm) { return rank_in((handle)((uintptr_t)comm >> 2 * RANK_BITS)) % MAX_DEVICES; }

static size_t bytes_of(size_t count, enum type type)
{
    static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
    return count * (type <= BFLOAT16 ? sizes[type] : 1); /* the later ones are 8-bit floats */
}

/* Communicators */

int ncclGetVersion(int *version) { return nullcuda_answer(version, NCCL_VERSION); }
int ncclCommCount(handle comm, int *ranks) { return nullcuda_answer(ranks, ranks_of(comm)); }
int ncclCommUserRank(handle comm, int *rank) { return nullcuda_answer(rank, rank_in(comm)); }
int ncclCommGetAsyncError(handle comm, int *error) { return nullcuda_answer(error, SUCCESS); }
int ncclRedOpCreatePreMulSum(int *operation) { return nullcuda_answer(operation, PREMULTIPLIED_SUM); }

int ncclGetUniqueId(unique_id *id)
{
    memset(id, 0, sizeof *id);
    return SUCCESS;
}

int ncclCommInitRank(handle *comm, int ranks, unique_id id, int rank)
{
    return join(comm, ranks, rank);
}

int ncclCommInitRankConfig(handle *comm, int ranks, unique_id id, int rank)
{
    return join(comm, ranks, rank);
}

int ncclCommInitRankScalable(handle *comm, int ranks, int rank) { return join(comm, ranks, rank); }

int ncclCommInitAll(handle *comms, int ranks, const int *devices)
{
    for (int rank = 0; rank < ranks; rank++)
        join_on(devices ? devices[rank] : rank, &comms[rank], ranks, rank);
    return SUCCESS;
}

int ncclCommDestroy(handle comm)
{
    nullcuda_count_communicators(device_of(comm), -(ranks_of(comm) > 1));
    return SUCCESS;
}

int ncclCommAbort(handle comm) { return ncclCommDestroy(comm); }

int ncclCommRegister(handle comm, void *buffer, size_t size, handle *registration)
{
    return nullcuda_new_handle(registration);
}

int cudaMalloc(void **pointer, size_t size), cudaFree(void *pointer);
int ncclMemAlloc(void **pointer, size_t size) { return cudaMalloc(pointer, size); }
int ncclMemFree(void *pointer) { return cudaFree(pointer); }

/* Collectives. They move only the values that are remembered. */

#define MULTIPLY(element) \
    for (size_t index = 0; index < count; index++) ((element *)bytes)[index] *= ranks; break

int ncclAllReduce(const void *from, void *to, size_t count, enum type type,
                  enum operation operation, handle comm)
{
    _Alignas(double) char bytes[LARGEST_VALUE];
    size_t size = bytes_of(count, type);
    enum knowledge known = size <= LARGEST_VALUE ? nullcuda_recall(bytes, from, size) : UNKNOWN;
    int ranks = ranks_of(comm);
    if (known != UNKNOWN && ranks > 1 && operation == SUM) {
        switch (type) {
        case INT8: case UINT8: MULTIPLY(uint8_t);
        case INT32: case UINT32: MULTIPLY(uint32_t);
        case INT64: case UINT64: MULTIPLY(uint64_t);
        case FLOAT32: MULTIPLY(float);
        case FLOAT64: MULTIPLY(double);
        default: known = DOUBTFUL;
        }
    } else if (known != UNKNOWN && (operation == PRODUCT || operation == PREMULTIPLIED_SUM)) {
        known = DOUBTFUL;
    }
    nullcuda_remember(to, bytes, size, known);
    return SUCCESS;
}

int ncclReduce(const void *from, void *to, size_t count, enum type type, enum operation operation,
               int root, handle comm)
{
    return root == rank_in(comm) ? ncclAllReduce(from, to, count, type, operation, comm) : SUCCESS;
}

int ncclReduceScatter(const char *from, void *to, size_t count, enum type type,
                      enum operation operation, handle comm)
{
    return ncclAllReduce(from + rank_in(comm) * bytes_of(count, type), to, count, type, operation, comm);
}

int ncclAllGather(const void *from, char *to, size_t count, enum type type, handle comm)
{
    size_t size = bytes_of(count, type);
    if (size * ranks_of(comm) > LARGEST_VALUE)
        nullcuda_forget(to, size * ranks_of(comm));
    else
        for (int rank = 0; rank < ranks_of(comm); rank++)
            nullcuda_copy_on_device(to + rank * size, from, size);
    return SUCCESS;
}

int ncclGather(const void *from, void *to, size_t count, enum type type, int root, handle comm)
{
    return root == rank_in(comm) ? ncclAllGather(from, to, count, type, comm) : SUCCESS;
}

int ncclAlltoAll(const char *from, void *to, size_t count, enum type type, handle comm)
{
    return ncclAllGather(from + rank_in(comm) * bytes_of(count, type), to, count, type, comm);
}

int ncclBroadcast(const void *from, void *to, size_t count, enum type type, int root, handle comm)
{
    if (root == rank_in(comm))
        nullcuda_copy_on_device(to, from, bytes_of(count, type));
    return SUCCESS;
}

#define WITH_CONFIG(function) int function##Config() __attribute__((alias(#function)));

WITH_CONFIG(ncclAllGather)
WITH_CONFIG(ncclAllReduce)
WITH_CONFIG(ncclAlltoAll)
WITH_CONFIG(ncclBroadcast)
WITH_CONFIG(ncclGather)
WITH_CONFIG(ncclReduce)
WITH_CONFIG(ncclReduceScatter)

/* PyTorch also makes gather, scatter and all-to-all from sends and receives, in one group. What a
 * rank receives there is what it has sent, as its like would have. */
static _Thread_local struct { const void *from; size_t size; } last_sent;

int ncclSend(const void *from, size_t count, enum type type)
{
    last_sent.from = from;
    last_sent.size = bytes_of(count, type);
    return SUCCESS;
}

int ncclRecv(void *to, size_t count, enum type type)
{
    _Alignas(double) char bytes[LARGEST_VALUE];
    size_t size = bytes_of(count, type);
    int is_known = size == last_sent.size && size <= LARGEST_VALUE &&
                   nullcuda_recall(bytes, last_sent.from, size) != UNKNOWN;
    nullcuda_remember(to, bytes, size, is_known ? DOUBTFUL : UNKNOWN);
    return SUCCESS;
}

int ncclGroupEnd(void)
{
    last_sent.size = 0;
    return SUCCESS;
}
