/* The bytes in use on each device, where `torchleak watch` can read them from outside, as it asks
 * NVML on a real GPU. They lie in a file in memory, which it finds among the process's descriptors.
 */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CLOSE_ON_EXEC = 1 }; /* MFD_CLOEXEC, which glibc lacks before 2.27 */

/* Mapped, since a program may close the descriptor and get its number for a file of its own. */
static _Atomic int64_t *published;

static void leave_it_to_the_parent(void) { published = NULL; }

static void create(void)
{
    const size_t size = MAX_DEVICES * sizeof *published;
    char name[32];
    snprintf(name, sizeof name, "nullcuda-%d", (int)getpid());
    int file = syscall(SYS_memfd_create, name, CLOSE_ON_EXEC);
    if (file < 0 || ftruncate(file, size) != 0)
        return;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start != MAP_FAILED && pthread_atfork(NULL, NULL, leave_it_to_the_parent) == 0)
        published = start;
}

void nullcuda_publish(int device, ptrdiff_t change)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (change)
        pthread_once(&once, create);
    if (published)
        published[device] += change;
}
