/* cuDNN's RNNs: one buffer of weights, and a reserve that is kept for backward.
 *
 * For each position, unit and layer the reserve holds the gates, an LSTM's cell and, but for the
 * last layer, the output; a GRU keeps both halves of each gate. That gives the two sizes in
 * pytorch/pytorch#2895. The workspace is taken to be no larger than the reserve and the weights.
 */
#include "cudnn.h"

enum cell { RELU, TANH, LSTM, GRU };
enum { TRAINING = 1 };

static size_t inputs_of(const struct network *net, size_t layer)
{
    return layer < net->directions ? net->inputs : net->outputs * net->directions;
}

/* A layer has a matrix a gate for its input, one for its state, and then perhaps a projection. */
static size_t matrix_size(const struct network *net, size_t layer, size_t matrix)
{
    if (matrix == 2 * net->gates)
        return net->outputs < net->hidden ? net->outputs * net->hidden : 0;
    return net->hidden * (matrix < net->gates ? inputs_of(net, layer) : net->outputs);
}

/* Layers count by direction. All matrices come first, and then all biases. */
static size_t matrices_before(const struct network *net, size_t layer, size_t matrix)
{
    size_t total = 0, in_a_layer = 2 * net->gates + 1;
    for (size_t index = 0; index < layer * in_a_layer + matrix; index++)
        total += matrix_size(net, index / in_a_layer, index % in_a_layer);
    return total;
}

static size_t all_before_bias(const struct network *net, size_t layer, size_t bias)
{
    return matrices_before(net, net->layers * net->directions, 0) + (layer * 2 * net->gates + bias) * net->hidden;
}

static size_t weight_bytes(const struct descriptor *rnn)
{
    const struct network *net = &rnn->network;
    return all_before_bias(net, net->layers * net->directions, 0) * nullcuda_element_bytes(rnn->type);
}

static int locate(const struct descriptor *rnn, char *weights, size_t start, int size, struct descriptor *part, void **address)
{
    *address = weights + start * nullcuda_element_bytes(rnn->type);
    return cudnnSetTensorNdDescriptor(part, rnn->type, 3, (int[]){1, size, 1});
}

static size_t reserve_bytes(const struct descriptor *rnn, size_t positions)
{
    const struct network *net = &rnn->network;
    size_t kept = net->gates == 4 ? 6 : 2 * net->gates + (net->gates == 3);
    return positions * net->hidden * net->directions * (kept * net->layers - 1) * nullcuda_element_bytes(rnn->type);
}

/* PyTorch asks for the sizes before each pass, on the same descriptor. */
static int size_up(struct descriptor *rnn, size_t positions, size_t *answer, size_t bytes)
{
    rnn->workspace.copies = reserve_bytes(rnn, positions) + weight_bytes(rnn);
    *answer = bytes;
    return SUCCESS;
}

#define RUNS(function) \
    int function(handle cudnn, struct descriptor *rnn) { return nullcuda_launch_without_workspace(CUDNN, rnn->workspace.copies); }

/* From cuDNN 8 */

int cudnnSetRNNDescriptor_v8(struct descriptor *rnn, int algorithm, enum cell cell, int biases,
                             int is_bidirectional, int input_mode, int type, int precision, int math,
                             int inputs, int hidden, int outputs, int layers)
{
    size_t gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1;
    rnn->type = type;
    rnn->network = (struct network){gates, 1 + is_bidirectional, layers, inputs, hidden, outputs ? outputs : hidden};
    return SUCCESS;
}

int cudnnSetRNNDataDescriptor(struct descriptor *data, int type, int layout, int longest, int batch)
{
    return cudnnSetTensorNdDescriptor(data, type, 2, (int[]){longest, batch});
}

int cudnnGetRNNWeightSpaceSize(handle cudnn, struct descriptor *rnn, size_t *bytes)
{
    return size_up(rnn, 0, bytes, weight_bytes(rnn));
}

int cudnnGetRNNWeightParams(handle cudnn, const struct descriptor *rnn, int layer, size_t bytes,
                            char *weights, int index, struct descriptor *matrix, void **matrix_address,
                            struct descriptor *bias, void **bias_address)
{
    const struct network *net = &rnn->network;
    if (matrix)
        locate(rnn, weights, matrices_before(net, layer, index), matrix_size(net, layer, index), matrix, matrix_address);
    if (bias)
        locate(rnn, weights, all_before_bias(net, layer, index), net->hidden, bias, bias_address);
    return SUCCESS;
}

int cudnnGetRNNTempSpaceSizes(handle cudnn, struct descriptor *rnn, int mode,
                              const struct descriptor *data, size_t *workspace, size_t *reserve)
{
    size_t positions = data->dimensions[0] * data->dimensions[1];
    if (reserve)
        *reserve = mode == TRAINING ? reserve_bytes(rnn, positions) : 0;
    return size_up(rnn, positions, workspace, 0);
}

RUNS(cudnnRNNForward)
RUNS(cudnnRNNBackwardData_v8)
RUNS(cudnnRNNBackwardWeights_v8)

/* The older interface has a descriptor a time step, which also gives the input's size and type. */

static struct descriptor *with_input(struct descriptor *rnn, const struct descriptor *step)
{
    rnn->type = step->type;
    rnn->network.inputs = step->dimensions[1];
    return rnn;
}

static size_t positions_in(struct descriptor *const *steps, int count)
{
    size_t positions = 0;
    while (count--)
        positions += steps[count]->dimensions[0];
    return positions;
}

int cudnnSetRNNDescriptor_v6(handle cudnn, struct descriptor *rnn, int hidden, int layers,
                             handle dropout, int input_mode, int is_bidirectional, enum cell cell)
{
    return cudnnSetRNNDescriptor_v8(rnn, 0, cell, 0, is_bidirectional, 0, FLOAT, 0, 0, 0, hidden, 0, layers);
}

int cudnnSetRNNProjectionLayers(handle cudnn, struct descriptor *rnn, int outputs)
{
    rnn->network.outputs = outputs;
    return SUCCESS;
}

int cudnnGetRNNParamsSize(handle cudnn, struct descriptor *rnn, const struct descriptor *step, size_t *bytes)
{
    return cudnnGetRNNWeightSpaceSize(cudnn, with_input(rnn, step), bytes);
}

int cudnnGetRNNLinLayerMatrixParams(handle cudnn, struct descriptor *rnn, int layer, const struct descriptor *step,
                                    handle all, char *weights, int index, struct descriptor *part, void **address)
{
    return cudnnGetRNNWeightParams(cudnn, with_input(rnn, step), layer, 0, weights, index, part, address, NULL, NULL);
}

int cudnnGetRNNLinLayerBiasParams(handle cudnn, struct descriptor *rnn, int layer, const struct descriptor *step,
                                  handle all, char *weights, int index, struct descriptor *part, void **address)
{
    return cudnnGetRNNWeightParams(cudnn, with_input(rnn, step), layer, 0, weights, index, NULL, NULL, part, address);
}

int cudnnGetRNNWorkspaceSize(handle cudnn, struct descriptor *rnn, int count, struct descriptor *const *steps, size_t *bytes)
{
    return size_up(with_input(rnn, *steps), positions_in(steps, count), bytes, 0);
}

int cudnnGetRNNTrainingReserveSize(handle cudnn, struct descriptor *rnn, int count, struct descriptor *const *steps, size_t *bytes)
{
    *bytes = reserve_bytes(with_input(rnn, *steps), positions_in(steps, count));
    return SUCCESS;
}

RUNS(cudnnRNNForwardInference)
RUNS(cudnnRNNForwardTraining)
RUNS(cudnnRNNBackwardData)
RUNS(cudnnRNNBackwardWeights)
