/* What `torchleak peak` asks of the runtime, beyond what a real one offers. */
#include "nullcuda.h"

#include <stdatomic.h>

static const size_t ROOM_ENOUGH = (size_t)2 << 40; /* the largest capacity that can be asked for */

static atomic_size_t pinned_bytes, most_pinned_bytes, least_limit;
static atomic_size_t communicator_bytes, communicators[MAX_DEVICES], most_communicators[MAX_DEVICES];
static void (*_Atomic on_read_back)(void);

/* Each device still reports its own capacity, since a program may size itself by that. */
void nullcuda_give_room_enough(void) { least_limit = ROOM_ENOUGH; }

size_t nullcuda_limit(void)
{
    size_t capacity = nullcuda_capacity();
    return capacity > least_limit ? capacity : least_limit;
}

static void raise_to(atomic_size_t *record, size_t now)
{
    size_t most = *record;
    while (now > most && !atomic_compare_exchange_weak(record, &most, now)) {}
}

/* NCCL's buffers lie outside PyTorch's allocator, and leave it that much less. */
void nullcuda_set_communicator_bytes(size_t bytes) { communicator_bytes = bytes; }

void nullcuda_count_communicators(int device, int change)
{
    raise_to(&most_communicators[device], communicators[device] += change);
}

size_t nullcuda_nccl_bytes(int device) { return communicators[device] * communicator_bytes; }
size_t nullcuda_most_nccl_bytes(int device) { return most_communicators[device] * communicator_bytes; }

void nullcuda_count_pinned(ptrdiff_t change) { raise_to(&most_pinned_bytes, pinned_bytes += change); }

size_t nullcuda_most_pinned_bytes(void) { return most_pinned_bytes; }

void nullcuda_call_on_read_back(void (*function)(void)) { on_read_back = function; }

void nullcuda_read_back(void)
{
    void (*function)(void) = on_read_back;
    nullcuda_pretend(READ_BACK);
    if (function)
        function();
}
