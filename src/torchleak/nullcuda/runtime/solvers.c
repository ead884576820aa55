/* cuFFT and cuSOLVER. PyTorch allocates their results, and they ask for no workspace. */
#include "nullcuda.h"

#include <stdatomic.h>

/* cuFFT's manual puts its workspace at 1 to 8 complex copies of the signal. It takes more than one
 * for Bluestein's algorithm, which it uses where a length has a prime factor above 127.
 */
enum { MAX_PLANS = 1 << 13, LARGEST_RADIX = 127, REAL_DOUBLE = 1, COMPLEX_DOUBLE = 5 };
static size_t most_workspace[MAX_PLANS];

int cufftCreate(int *plan)
{
    static atomic_uint last;
    return nullcuda_answer(plan, ++last % MAX_PLANS);
}

int cufftXtMakePlanMany(int plan, int rank, const int64_t *lengths, SKIP_3, int input_type,
                        void *output_sizes, long output_stride, long output_distance,
                        int output_type, int64_t batch, size_t *workspace)
{
    size_t bytes = batch * (input_type == REAL_DOUBLE || input_type == COMPLEX_DOUBLE ? 16 : 8), copies = 1;
    for (int axis = 0; axis < rank; axis++) {
        int64_t rest = lengths[axis];
        bytes *= rest;
        for (int radix = 2; radix <= LARGEST_RADIX; radix++)
            while (rest > 1 && rest % radix == 0)
                rest /= radix;
        copies = rest > 1 ? 8 : copies;
    }
    most_workspace[plan] = copies * bytes;
    *workspace = 0;
    return SUCCESS;
}

int cufftXtExec(int plan) { return nullcuda_launch_without_workspace(CUFFT, most_workspace[plan]); }

/* cuSOLVER documents no size, so asking for one is owned up. The solvers are in kernels.txt. */

CREATES_A_HANDLE(cusolverDnCreate)
CREATES_A_HANDLE(cusolverDnCreateGesvdjInfo)
CREATES_A_HANDLE(cusolverDnCreateParams)
CREATES_A_HANDLE(cusolverDnCreateSyevjInfo)

#define SIZE(solver, ...) \
    int cusolverDn##solver##_bufferSize(__VA_ARGS__, int *elements) \
    { \
        *elements = 1; \
        return nullcuda_launch_without_workspace(UNSIZED_WORKSPACE, 0); \
    }
#define SIZES(real, complex, ...) \
    SIZE(S##real, __VA_ARGS__) SIZE(D##real, __VA_ARGS__) SIZE(C##complex, __VA_ARGS__) SIZE(Z##complex, __VA_ARGS__)
#define SIZES_IN_BYTES(solver, ...) \
    int cusolverDnX##solver##_bufferSize(__VA_ARGS__, size_t *on_device, size_t *on_host) \
    { \
        *on_device = *on_host = 0; \
        return nullcuda_launch_without_workspace(UNSIZED_WORKSPACE, 0); \
    }

SIZES(geqrf, geqrf, SKIP_5)
SIZES(gesvd, gesvd, SKIP_3)
SIZES(gesvdj, gesvdj, SKIP_12)
SIZES(gesvdjBatched, gesvdjBatched, SKIP_11)
SIZES(getrf, getrf, SKIP_5)
SIZES(orgqr, ungqr, SKIP_7)
SIZES(ormqr, unmqr, SKIP_11)
SIZES(potrf, potrf, SKIP_5)
SIZES(syevd, heevd, SKIP_7)
SIZES(syevj, heevj, SKIP_7)
SIZES(syevjBatched, heevjBatched, SKIP_7)
SIZES_IN_BYTES(geqrf, SKIP_10)
SIZES_IN_BYTES(potrf, SKIP_8)
SIZES_IN_BYTES(syevBatched, SKIP_11)
SIZES_IN_BYTES(syevd, SKIP_11)

/* cuBLAS's own solvers tell the host whether their arguments were right. */

#define SOLVER(name, ...) \
    int cublas##name##Batched(__VA_ARGS__, int *wrong_argument) { *wrong_argument = 0; return nullcuda_launch(); }
#define SOLVERS(type) SOLVER(type##geqrf, SKIP_6) SOLVER(type##getrs, SKIP_9)

SOLVERS(S)
SOLVERS(D)
SOLVERS(C)
SOLVERS(Z)
