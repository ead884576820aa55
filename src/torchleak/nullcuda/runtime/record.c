/* What the result has to own up to, and the text of errors. */
#define _GNU_SOURCE
#include "nullcuda.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_NAMES = 256, MAX_NAME_LENGTH = 96 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char names[MAX_NAMES][MAX_NAME_LENGTH];
static int name_count;
static char last_refusal[2 * MAX_NAME_LENGTH] = "operation not supported";
static atomic_size_t pretences[PRETENCES];

/* The journal's keeper lets nothing leave the machine once this file exists. */
static void mark_read_back(void)
{
    const char *journal = getenv("TORCHLEAK_JOURNAL");
    char path[PATH_MAX];
    if (journal && snprintf(path, sizeof path, "%s/read-back", journal) < (int)sizeof path) {
        int file;
        while ((file = open(path, O_CREAT | O_CLOEXEC, 0600)) < 0 && errno == EINTR) {}
        if (file >= 0)
            close(file);
    }
}

void nullcuda_pretend(enum pretence what)
{
    if (what == READ_BACK && pretences[what] == 0)
        mark_read_back();
    pretences[what]++;
}

size_t nullcuda_pretence_count(enum pretence what) { return pretences[what]; }

/* Fails the call, since a made-up success could hide or invent memory. */
int nullcuda_unimplemented(const char *function)
{
    pthread_mutex_lock(&lock);
    int index = 0;
    while (index < name_count && strncmp(names[index], function, MAX_NAME_LENGTH - 1) != 0)
        index++;
    if (index == name_count && name_count < MAX_NAMES)
        snprintf(names[name_count++], MAX_NAME_LENGTH, "%s", function);
    snprintf(last_refusal, sizeof last_refusal, "nullcuda does not implement %s", function);
    pthread_mutex_unlock(&lock);
    return NOT_SUPPORTED;
}

/* The unimplemented functions that were called, in order, then NULL. */
const char *nullcuda_unimplemented_name(int index)
{
    pthread_mutex_lock(&lock);
    const char *name = index < name_count ? names[index] : NULL;
    pthread_mutex_unlock(&lock);
    return name;
}

const char *cudaGetErrorString(enum status status)
{
    switch (status) {
    case SUCCESS: return "no error";
    case INVALID_VALUE: return "invalid argument";
    case OUT_OF_MEMORY: return "out of memory";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NOT_FOUND: return "named symbol not found";
    case NOT_SUPPORTED: return last_refusal;
    }
    return "unknown error";
}

const char *cudaGetErrorName(enum status status)
{
    switch (status) {
    case SUCCESS: return "cudaSuccess";
    case INVALID_VALUE: return "cudaErrorInvalidValue";
    case OUT_OF_MEMORY: return "cudaErrorMemoryAllocation";
    case INVALID_DEVICE: return "cudaErrorInvalidDevice";
    case NOT_FOUND: return "cudaErrorSymbolNotFound";
    case NOT_SUPPORTED: return "cudaErrorNotSupported";
    }
    return "cudaErrorUnknown";
}

int cuGetErrorString(enum status status, const char **text)
{
    *text = cudaGetErrorString(status);
    return SUCCESS;
}

int cuptiGetResultString(enum status status, const char **text)
{
    return cuGetErrorString(status, text);
}
