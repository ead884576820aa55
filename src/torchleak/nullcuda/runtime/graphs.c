/* CUDA graphs. A graph holds nothing, but PyTorch gives a stream its private pool only while that
 * stream is being captured: from the beginning, or from waiting for an event of the capture.
 */
#include "nullcuda.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MAX_MEMBERS = 1 << 16 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct member {
    handle stream_or_event, graph;
} members[MAX_MEMBERS];
static atomic_size_t member_count;

/* NULL outside a capture. */
static handle graph_of(handle stream_or_event)
{
    handle graph = NULL;
    if (member_count == 0)
        return NULL;
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < member_count && !graph; index++)
        if (members[index].stream_or_event == stream_or_event)
            graph = members[index].graph;
    pthread_mutex_unlock(&lock);
    return graph;
}

static int join(handle stream_or_event, handle graph)
{
    if (!graph || graph_of(stream_or_event))
        return SUCCESS;
    pthread_mutex_lock(&lock);
    int has_room = member_count < MAX_MEMBERS;
    if (has_room)
        members[member_count++] = (struct member){stream_or_event, graph};
    pthread_mutex_unlock(&lock);
    return has_room ? SUCCESS : nullcuda_unimplemented("a capture of so many events");
}

int cudaStreamBeginCapture(handle stream)
{
    handle graph;
    nullcuda_new_handle(&graph);
    nullcuda_pretend(GRAPHS);
    return join(stream, graph);
}

int cudaStreamEndCapture(handle stream, handle *graph)
{
    size_t kept = 0;
    *graph = graph_of(stream);
    pthread_mutex_lock(&lock);
    for (size_t index = 0; index < member_count; index++)
        if (members[index].graph != *graph)
            members[kept++] = members[index];
    member_count = kept;
    pthread_mutex_unlock(&lock);
    return *graph ? SUCCESS : INVALID_VALUE;
}

int cudaEventRecord(handle event, handle stream) { return join(event, graph_of(stream)); }
int cudaEventRecordWithFlags(handle event, handle stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(handle stream, handle event) { return join(stream, graph_of(event)); }

int cudaStreamIsCapturing(handle stream, int *status)
{
    return nullcuda_answer(status, graph_of(stream) != NULL);
}

int cudaStreamGetCaptureInfo_v2(handle stream, int *status, handle *id, handle *graph)
{
    if (id)
        *id = graph_of(stream);
    if (graph)
        *graph = graph_of(stream);
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo(handle stream, int *status, handle *id, handle *graph)
{
    return cudaStreamGetCaptureInfo_v2(stream, status, id, CUDA_VERSION >= 13000 ? graph : NULL);
}

CREATES_A_HANDLE(cudaGraphInstantiate)
CREATES_A_HANDLE(cudaGraphInstantiateWithFlags)

/* PyTorch counts them, to warn of an empty graph. */
int cudaGraphGetNodes(handle graph, handle *nodes, size_t *count)
{
    *count = !nodes;
    return SUCCESS;
}
