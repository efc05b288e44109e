/* Device memory for the tensors between a chain's routines: one level of its stream's scratch. */
#include "launcher.h"

typedef struct {
    uint64_t memory;
} Workspace;

static int open_workspace(Workspace* space, int64_t bytes, void* beside, tw_stream* stream) {
    return take_scratch(stream, bytes, &space->memory);
}

static void close_workspace(Workspace* space, tw_stream* stream) { stream->depth--; }
