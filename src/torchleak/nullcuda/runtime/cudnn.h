/* What cudnn.c and recurrent.c keep in a descriptor. */
#include "nullcuda.h"

#include <stdbool.h>

enum data_type { FLOAT = 0, DOUBLE = 1, HALF = 2, INT32 = 4, BFLOAT16 = 9, INT64 = 10 };
enum { MAX_RANK = 8 };

struct descriptor {
    enum data_type type;
    int rank;
    int64_t dimensions[MAX_RANK];
    bool is_filter, is_virtual;
    struct workspace {
        size_t copies, tiles;
        bool may_tile;
    } workspace;
    struct network {
        size_t gates, directions, layers, inputs, hidden, outputs;
    } network;
};

size_t nullcuda_element_bytes(enum data_type type);
int cudnnSetTensorNdDescriptor(struct descriptor *tensor, int type, int rank, const int *dimensions);
