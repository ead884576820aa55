/* What `torchleak peak` asks of the runtime, beyond what a real one offers. */
#include "nullcuda.h"

#include <stdatomic.h>

static const size_t ROOM_ENOUGH = (size_t)2 << 40; /* the largest capacity that can be asked for */

static atomic_size_t pinned_bytes, most_pinned_bytes, least_limit;
static void (*_Atomic on_read_back)(void);

/* Each device still reports its own capacity, since a program may size itself by that. */
void nullcuda_give_room_enough(void) { least_limit = ROOM_ENOUGH; }

size_t nullcuda_limit(void)
{
    size_t capacity = nullcuda_capacity();
    return capacity > least_limit ? capacity : least_limit;
}

void nullcuda_count_pinned(ptrdiff_t change)
{
    size_t now = pinned_bytes += change, most = most_pinned_bytes;
    while (now > most && !atomic_compare_exchange_weak(&most_pinned_bytes, &most, now)) {}
}

size_t nullcuda_most_pinned_bytes(void) { return most_pinned_bytes; }

void nullcuda_call_on_read_back(void (*function)(void)) { on_read_back = function; }

void nullcuda_read_back(void)
{
    void (*function)(void) = on_read_back;
    nullcuda_pretend(READ_BACK);
    if (function)
        function();
}
