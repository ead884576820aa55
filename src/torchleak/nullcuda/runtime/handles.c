/* Streams, events, cuBLAS and the run-time compiler. All work is done as soon as it is queued,
 * so their handles need no state: each is a fresh number. Trailing parameters that make no
 * difference are left undeclared.
 */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

/* PyTorch tells its own stream ids from pointers by their low bits, so handles look aligned. */
enum { HANDLE_STEP = 1024, PRIORITY_STEP = 64, HIGHEST_PRIORITY = -5 };

int nullcuda_new_handle(handle *created)
{
    static atomic_uintptr_t last;
    *created = (handle)(last += HANDLE_STEP);
    return SUCCESS;
}

/* Streams and events */

CREATES_A_HANDLE(cudaStreamCreate)
CREATES_A_HANDLE(cudaStreamCreateWithFlags)
CREATES_A_HANDLE(cudaEventCreate)
CREATES_A_HANDLE(cudaEventCreateWithFlags)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    if (least)
        *least = 0;
    if (greatest)
        *greatest = HIGHEST_PRIORITY;
    return SUCCESS;
}

/* The priority is kept in the handle. */
int cudaStreamCreateWithPriority(handle *stream, unsigned flags, int priority)
{
    int level = priority > 0 ? 0 : priority < HIGHEST_PRIORITY ? -HIGHEST_PRIORITY : -priority;
    nullcuda_new_handle(stream);
    *stream = (handle)((uintptr_t)*stream + level * PRIORITY_STEP);
    return SUCCESS;
}

int cudaStreamGetPriority(handle stream, int *priority)
{
    *priority = -(int)((uintptr_t)stream % HANDLE_STEP / PRIORITY_STEP);
    return SUCCESS;
}

int cudaLaunchHostFunc(handle stream, void (*function)(void *), void *data)
{
    function(data);
    return SUCCESS;
}

int cudaStreamAddCallback(handle stream, void (*function)(handle, int, void *), void *data)
{
    function(stream, SUCCESS, data);
    return SUCCESS;
}

/* Timing by torch's CUDA library, as for DDP's statistics or `cudnn.benchmark`, is not the
 * workload's own. The answer is not 0, because scripts divide by it to print a throughput.
 */
static int elapsed_time(float *milliseconds, const void *caller)
{
    Dl_info library;
    if (!dladdr(caller, &library) || !strstr(library.dli_fname, "libtorch_cuda"))
        nullcuda_pretend(TIMED_EVENTS);
    *milliseconds = 1;
    return SUCCESS;
}

int cudaEventElapsedTime(float *result) { return elapsed_time(result, __builtin_return_address(0)); }
int cudaEventElapsedTime_v2(float *result) { return elapsed_time(result, __builtin_return_address(0)); }

/* cuBLAS. Its workspaces come from PyTorch's allocator, so they are counted as with a GPU. */

CREATES_A_HANDLE(cublasCreate_v2)
CREATES_A_HANDLE(cublasLtCreate)
CREATES_A_HANDLE(cublasLtMatmulDescCreate)
CREATES_A_HANDLE(cublasLtMatmulPreferenceCreate)
CREATES_A_HANDLE(cublasLtMatrixLayoutCreate)
CREATES_A_HANDLE(cusparseCreate) /* bitsandbytes makes one as it starts */

size_t cublasLtGetVersion(void) { return CUDA_VERSION / 1000 * 10000 + CUDA_VERSION % 1000 * 10; }

int cublasGetMathMode(handle blas, int *mode)
{
    *mode = 0;
    return SUCCESS;
}

int cublasGetPointerMode_v2(handle blas, int *mode) { return cublasGetMathMode(blas, mode); }

int cublasLtMatmulAlgoGetHeuristic(handle blas, handle operation, handle a, handle b, handle c,
                                   handle d, handle preference, int wanted, void *results,
                                   int *found)
{
    enum { RESULT_SIZE = 96 }; /* cublasLtMatmulHeuristicResult_t; zeros mean "no workspace" */
    memset(results, 0, RESULT_SIZE);
    *found = 1;
    return SUCCESS;
}

/* Kernels that PyTorch compiles at run time. Each compiles to the empty string. */

CREATES_A_HANDLE(nvrtcCreateProgram)
CREATES_A_HANDLE(cuModuleLoadData)
CREATES_A_HANDLE(cuModuleLoadDataEx)
CREATES_A_HANDLE(cuModuleGetFunction)

#define GIVES_EMPTY_TEXT(function) \
    int function(handle program, char *text) { *text = '\0'; return SUCCESS; } \
    int function##Size(handle program, size_t *size) { *size = 1; return SUCCESS; }

GIVES_EMPTY_TEXT(nvrtcGetCUBIN)
GIVES_EMPTY_TEXT(nvrtcGetPTX)
GIVES_EMPTY_TEXT(nvrtcGetProgramLog)

int nvrtcVersion(int *major, int *minor)
{
    *major = CUDA_VERSION / 1000;
    *minor = CUDA_VERSION % 1000 / 10;
    return SUCCESS;
}

int nvrtcGetLoweredName(handle program, const char *expression, const char **name)
{
    *name = "kernel";
    return SUCCESS;
}
