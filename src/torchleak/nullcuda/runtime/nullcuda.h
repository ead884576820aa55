/* A CUDA runtime that accounts for memory and computes nothing.
 *
 * These files define the functions that must give an answer. Those that may do nothing are
 * listed in no_ops.txt and kernels.txt. Every other function that torch links is generated as a call to
 * nullcuda_unimplemented().
 *
 * Nothing here takes host heap, apart from pinned memory and cuDNN's descriptors: the probe would
 * read it as a leak.
 * No CUDA header is needed, so types are spelled by their size: an enum is an int, and a handle
 * is a pointer that nobody follows.
 *
 * The build defines CUDA_VERSION as CUDA does (12010 for 12.1), and likewise NCCL_VERSION and
 * CUDNN_VERSION.
 */
#ifndef NULLCUDA_H
#define NULLCUDA_H

#include <stddef.h>
#include <stdint.h>

/* The runtime and the driver agree on these numbers. */
enum status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801,
};

typedef void *handle;

/* What a workload did that gives made-up answers. probe/nullcuda/runtime.py asks by number. */
enum pretence { READ_BACK = 0, TIMED_EVENTS, CUDNN, CUFFT, UNSIZED_WORKSPACE, GRAPHS, MANAGED_MEMORY, PRETENCES };

/* How well the contents of some device memory are known. What is unknown reads as zeros. */
enum knowledge { UNKNOWN, DOUBTFUL, EXACT };
enum { MAX_DEVICES = 16, LARGEST_VALUE = 32 << 10 };

int nullcuda_answer(int *result, int value);
int nullcuda_current_device(void);
size_t nullcuda_capacity(void);
size_t nullcuda_limit(void);
void nullcuda_count_communicators(int device, int change);
size_t nullcuda_nccl_bytes(int device);
void nullcuda_count_pinned(ptrdiff_t change);
void nullcuda_publish(int device, ptrdiff_t change);
int nullcuda_is_on_device(const void *pointer);
void nullcuda_read_back(void);
int nullcuda_launch(void);
int nullcuda_launch_without_workspace(enum pretence library, size_t most_bytes);
void nullcuda_note_allocated(unsigned device, size_t bytes);
void nullcuda_remember(const void *on_device, const void *bytes, size_t size, enum knowledge known);
enum knowledge nullcuda_recall(void *bytes, const void *on_device, size_t size);
void nullcuda_forget(const void *on_device, size_t size);
void nullcuda_copy_on_device(const void *to, const void *from, size_t size);
int nullcuda_new_handle(handle *created);
void nullcuda_pretend(enum pretence what);
int nullcuda_unimplemented(const char *function);

#define CREATES_A_HANDLE(function) \
    int function(handle *created) { return nullcuda_new_handle(created); }
#define NEEDS_NO_WORKSPACE(function, parameters) \
    int function(parameters, size_t *bytes) { *bytes = 0; return SUCCESS; }

/* So many leading parameters that make no difference. Each is a pointer or an integer. */
#define SKIP_2 long skipped_1, long skipped_2
#define SKIP_3 SKIP_2, long skipped_3
#define SKIP_4 SKIP_3, long skipped_4
#define SKIP_5 SKIP_4, long skipped_5
#define SKIP_6 SKIP_5, long skipped_6
#define SKIP_7 SKIP_6, long skipped_7
#define SKIP_8 SKIP_7, long skipped_8
#define SKIP_9 SKIP_8, long skipped_9
#define SKIP_10 SKIP_9, long skipped_10
#define SKIP_11 SKIP_10, long skipped_11
#define SKIP_12 SKIP_11, long skipped_12

#endif
