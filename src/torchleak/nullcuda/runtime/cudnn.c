/* cuDNN has one engine for everything, which needs no workspace. PyTorch so takes the path that it
 * takes on a GPU, with its own choice of backend, layouts and saved tensors.
 *
 * The most that a real engine is taken to need is a copy of each tensor in the layout of tensor
 * cores: channels padded to 8, and the result in float32. That is 3 and 48 GiB where
 * pytorch/pytorch#123533 and #31500 show 2 and 48. A 3x3 filter in float32 may use Winograd's
 * tiles, which hold 36 values for 16 of an image and for 9 of a filter.
 */
#include "cudnn.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum attribute {
    HEURISTIC_RESULTS = 202,
    FORWARD_RESULT = 705,
    DATA_GRADIENT = 710,
    FILTER_GRADIENT = 715,
    TENSOR_TYPE = 901,
    TENSOR_DIMENSIONS = 902,
    TENSOR_NAME = 906,
    TENSOR_IS_VIRTUAL = 907,
};
enum attribute_type { INT64_TYPE = 3, DESCRIPTOR_TYPE = 15, INT32_TYPE = 23 };
enum { CHANNEL_MULTIPLE = 8, DROPOUT_STATE_BYTES = 1 << 20 };

/* Versions, which PyTorch checks and chooses backends by */

static atomic_size_t version = CUDNN_VERSION;

void nullcuda_set_cudnn_version(size_t linked) { version = linked; }
size_t cudnnGetVersion(void) { return version; }
size_t cudnnGetCudartVersion(void) { return CUDA_VERSION; }
void cudnnGetLastErrorString(char *text, size_t size) { memset(text, 0, size > 0); }

int cudnnGetProperty(int part, int *value)
{
    int major = version < 10000 ? 1000 : 10000;
    int parts[] = {version / major, version % major / 100, version % 100};
    return nullcuda_answer(value, parts[part]);
}

/* Descriptors. They are on the heap as cuDNN's are, so one that is never destroyed is a leak. */

static int new_descriptor(struct descriptor **created)
{
    return (*created = calloc(1, sizeof **created)) ? SUCCESS : OUT_OF_MEMORY;
}

#define DESCRIPTOR(kind) \
    int cudnnCreate##kind##Descriptor(struct descriptor **created) { return new_descriptor(created); } \
    int cudnnDestroy##kind##Descriptor(struct descriptor *descriptor) { free(descriptor); return SUCCESS; }

DESCRIPTOR(Activation)
DESCRIPTOR(Convolution)
DESCRIPTOR(CTCLoss)
DESCRIPTOR(Dropout)
DESCRIPTOR(Filter)
DESCRIPTOR(RNN)
DESCRIPTOR(RNNData)
DESCRIPTOR(SpatialTransformer)
DESCRIPTOR(Tensor)

int cudnnCreate(handle *created) { return nullcuda_new_handle(created); }

size_t nullcuda_element_bytes(enum data_type type)
{
    switch (type) {
    case FLOAT: case INT32: return 4;
    case DOUBLE: case INT64: return 8;
    case HALF: case BFLOAT16: return 2;
    }
    return 1;
}

int cudnnSetTensorNdDescriptor(struct descriptor *tensor, int type, int rank, const int *dimensions)
{
    tensor->type = type;
    tensor->rank = rank < MAX_RANK ? rank : MAX_RANK;
    for (int axis = 0; axis < tensor->rank; axis++)
        tensor->dimensions[axis] = dimensions[axis];
    return SUCCESS;
}

int cudnnSetFilterNdDescriptor(struct descriptor *filter, int type, int format, int rank, const int *dimensions)
{
    return cudnnSetTensorNdDescriptor(filter, type, rank, dimensions);
}

int cudnnGetTensorNdDescriptor(const struct descriptor *tensor, int wanted, int *type, int *rank, int *dimensions)
{
    *type = tensor->type;
    *rank = tensor->rank;
    for (int axis = 0; axis < tensor->rank && axis < wanted; axis++)
        dimensions[axis] = tensor->dimensions[axis];
    return SUCCESS;
}

int cudnnGetFilterNdDescriptor(const struct descriptor *filter, int wanted, int *type, int *format,
                               int *rank, int *dimensions)
{
    *format = 0;
    return cudnnGetTensorNdDescriptor(filter, wanted, type, rank, dimensions);
}

/* The workspace that an operation might take */

static void add_tensor(struct workspace *workspace, const struct descriptor *tensor, bool is_filter, bool is_result)
{
    const int64_t *size = tensor->dimensions;
    size_t elements = !tensor->is_virtual && tensor->rank, width = nullcuda_element_bytes(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++)
        elements *= axis == 1 ? (size[1] + CHANNEL_MULTIPLE - 1) / CHANNEL_MULTIPLE * CHANNEL_MULTIPLE : size[axis];
    workspace->copies += elements * (is_result && width < sizeof(float) ? sizeof(float) : width);
    workspace->tiles += elements * width * 36 / (is_filter ? 9 : 16);
    workspace->may_tile |= is_filter && tensor->type == FLOAT && tensor->rank == 4 && size[2] == 3 && size[3] == 3;
}

static int run(struct workspace workspace)
{
    return nullcuda_launch_without_workspace(CUDNN, workspace.may_tile ? workspace.tiles : workspace.copies);
}

/* The graph interface, for convolutions and attention. A plan is built from a configuration, that
 * from a graph of operations, and those from tensors: each takes over the workspace of its parts.
 */

int cudnnBackendCreateDescriptor(int kind, struct descriptor **created) { return new_descriptor(created); }
int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) { return cudnnDestroyTensorDescriptor(descriptor); }
int cudnnBackendExecute(handle cudnn, const struct descriptor *plan) { return run(plan->workspace); }

int cudnnBackendSetAttribute(struct descriptor *whole, enum attribute name, enum attribute_type type,
                             int64_t count, const void *values)
{
    bool is_result = name == FORWARD_RESULT || name == DATA_GRADIENT || name == FILTER_GRADIENT;
    for (int64_t index = 0; type == DESCRIPTOR_TYPE && index < count; index++) {
        const struct descriptor *part = ((struct descriptor *const *)values)[index];
        if (!part)
            continue;
        add_tensor(&whole->workspace, part, part->is_filter, is_result);
        whole->workspace.copies += part->workspace.copies;
        whole->workspace.tiles += part->workspace.tiles;
        whole->workspace.may_tile |= part->workspace.may_tile;
    }
    if (name == TENSOR_TYPE)
        whole->type = *(const int *)values;
    else if (name == TENSOR_NAME) /* as PyTorch names them */
        whole->is_filter = *(const int64_t *)values == 'w';
    else if (name == TENSOR_IS_VIRTUAL)
        whole->is_virtual = *(const bool *)values;
    else if (name == TENSOR_DIMENSIONS) {
        whole->rank = count < MAX_RANK ? count : MAX_RANK;
        memcpy(whole->dimensions, values, whole->rank * sizeof(int64_t));
    }
    return SUCCESS;
}

/* One result, every number 0, and every list of notes or knobs empty. */
int cudnnBackendGetAttribute(const struct descriptor *descriptor, enum attribute name,
                             enum attribute_type type, int64_t wanted, int64_t *count, void *values)
{
    bool is_single = wanted == 1 && (type == INT32_TYPE || type == INT64_TYPE || type == DESCRIPTOR_TYPE);
    if (count)
        *count = name == HEURISTIC_RESULTS || is_single;
    if (is_single && type != DESCRIPTOR_TYPE)
        memset(values, 0, type == INT64_TYPE ? sizeof(int64_t) : sizeof(int32_t));
    else if (wanted > 0 && (is_single || name == HEURISTIC_RESULTS))
        (*(struct descriptor **)values)->workspace = descriptor->workspace;
    return SUCCESS;
}

int cudnnGetStream(handle cudnn, handle *stream)
{
    *stream = NULL;
    return SUCCESS;
}

/* The older interface for convolutions, under TORCH_CUDNN_V8_API_DISABLED */

static int one_algorithm(int *found, void *results)
{
    enum { RESULT_SIZE = 48 }; /* cudnnConvolutionFwdAlgoPerf_t; zeros mean "no workspace" */
    memset(results, 0, RESULT_SIZE);
    ((int *)results)[6] = 1; /* deterministic */
    return nullcuda_answer(found, 1);
}

#define CONVOLUTION(pass, filter) \
    int cudnnGetConvolution##pass##Algorithm_v7(SKIP_6, int *found, void *results) { return one_algorithm(found, results); } \
    int cudnnFindConvolution##pass##AlgorithmEx(SKIP_9, int *found, void *results) { return one_algorithm(found, results); } \
    NEEDS_NO_WORKSPACE(cudnnGetConvolution##pass##WorkspaceSize, SKIP_6) \
    int cudnnConvolution##pass(SKIP_2, struct descriptor *first, void *first_data, struct descriptor *second, \
                               void *second_data, handle convolution, int algorithm, void *room, \
                               size_t room_bytes, void *beta, struct descriptor *result) \
    { \
        struct workspace workspace = {0}; \
        add_tensor(&workspace, first, first == filter, false); \
        add_tensor(&workspace, second, second == filter, false); \
        add_tensor(&workspace, result, result == filter, true); \
        return run(workspace); \
    }

CONVOLUTION(Forward, second)
CONVOLUTION(BackwardData, first)
CONVOLUTION(BackwardFilter, result)

/* Batch norm's workspace is for sums by channel, and dropout's state is a generator a thread. */

NEEDS_NO_WORKSPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SKIP_8)
NEEDS_NO_WORKSPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SKIP_10)
NEEDS_NO_WORKSPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, SKIP_5)

int cudnnDropoutGetStatesSize(handle cudnn, size_t *bytes)
{
    *bytes = DROPOUT_STATE_BYTES;
    return SUCCESS;
}

NEEDS_NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize, SKIP_8)
NEEDS_NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize_v8, SKIP_5)

int cudnnCTCLoss(void) { return nullcuda_launch_without_workspace(UNSIZED_WORKSPACE, 0); }
int cudnnCTCLoss_v8(void) { return cudnnCTCLoss(); }
