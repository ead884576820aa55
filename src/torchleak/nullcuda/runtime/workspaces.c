/* Libraries choose their workspaces by the GPU, so none is taken here. Each call says how much it
 * might have taken, and this keeps how far that would have raised the peak.
 */
#include "nullcuda.h"

#include <stdatomic.h>

static atomic_size_t allocated[MAX_DEVICES], peak, peak_with_workspaces;

static void raise_to(atomic_size_t *highest, size_t bytes)
{
    size_t before = *highest;
    while (bytes > before && !atomic_compare_exchange_weak(highest, &before, bytes)) {}
}

void nullcuda_note_allocated(unsigned device, size_t bytes)
{
    allocated[device % MAX_DEVICES] = bytes;
    raise_to(&peak, bytes);
}

int nullcuda_launch_without_workspace(enum pretence library, size_t most_bytes)
{
    nullcuda_pretend(library);
    raise_to(&peak_with_workspaces, allocated[nullcuda_current_device()] + most_bytes);
    return nullcuda_launch();
}

size_t nullcuda_most_workspace_at_peak(void)
{
    size_t without = peak, with = peak_with_workspaces;
    return with > without ? with - without : 0;
}
