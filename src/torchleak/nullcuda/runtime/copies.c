/* Copies. Only small values are kept on the device, and all else comes back as zeros. The
 * asynchronous forms take a stream as well, and finish at once. */
#include "nullcuda.h"

#include <stdbool.h>
#include <string.h>

enum copy_kind { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFERRED };

int cudaMemcpy(void *to, const void *from, size_t size, enum copy_kind kind)
{
    if (size == 0)
        return SUCCESS;
    bool to_device = kind == INFERRED ? nullcuda_is_on_device(to)
                                      : kind == HOST_TO_DEVICE || kind == DEVICE_TO_DEVICE;
    bool from_device = kind == DEVICE_TO_HOST || kind == DEVICE_TO_DEVICE ||
                       nullcuda_is_on_device(from);
    if (to_device && from_device)
        nullcuda_copy_on_device(to, from, size);
    else if (to_device)
        nullcuda_remember(to, from, size, EXACT);
    else if (!from_device)
        memmove(to, from, size);
    else if (nullcuda_recall(to, from, size) != EXACT)
        nullcuda_read_back();
    return SUCCESS;
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size)
{
    return cudaMemcpy(to, from, size, DEVICE_TO_DEVICE);
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum copy_kind kind)
{
    return cudaMemcpy(to, from, size, kind);
}

int cudaMemcpy2DAsync(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
                      size_t height, enum copy_kind kind)
{
    for (size_t row = 0; row < height; row++)
        cudaMemcpy(to + row * to_pitch, from + row * from_pitch, width, kind);
    return SUCCESS;
}
