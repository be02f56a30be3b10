// Streams, events and stream capture, by the rules in CUDA's programming guide.
//
// Two rules are stricter than CUDA's, which lets such work run once and leaves it out of the graph:
// during a capture the legacy stream takes no work, and no stream takes a copy of pageable memory.
#include "stubs.h"

#include <stdlib.h>

#include <driver_types.h>

#define MOST_MEMBERS 16 // streams in one capture

typedef struct { int work[MOST_MEMBERS]; } Clock; // how much of each member's work comes earlier

typedef struct State {
    int priority;
    int capture; // an id, or 0
    int member;
    Clock clock;
} State;

typedef struct {
    int recorded, capture;
    uint64_t done_at; // in `device_syncs`
    Clock clock;
} Event; // never freed, so never confused with another

// One capture at a time, as in torch. Its first member began it.
static struct {
    int id, invalid, nodes, members;
    enum cudaStreamCaptureMode mode;
    State *member[MOST_MEMBERS];
} capture;

static __thread int began_here;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static uint64_t device_syncs;
static State legacy;

static State *state_of(Stream stream) {
    return stream <= (Stream)cudaStreamPerThread ? &legacy : (State *)stream;
}

uint64_t capture_id(Stream stream) { return state_of(stream)->capture; }

// What a capture forbids

static int invalidate(const char *call, int error) {
    capture.invalid = 1;
    return refuse(call, error);
}

int queue_work(const char *call, Stream stream) {
    if (!capture.members) return 0;
    State *state = state_of(stream);
    if (state == &legacy) return invalidate(call, cudaErrorStreamCaptureImplicit);
    if (!state->capture) return 0;
    if (capture.invalid) return refuse(call, cudaErrorStreamCaptureInvalidated);
    state->clock.work[state->member]++;
    capture.nodes++;
    return 0;
}

int unsafe_call(const char *call) {
    if (!capture.members || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
    int forbidden = began_here ? capture.mode != cudaStreamCaptureModeRelaxed
                               : capture.mode == cudaStreamCaptureModeGlobal &&
                                     thread_mode == cudaStreamCaptureModeGlobal;
    return forbidden ? invalidate(call, cudaErrorStreamCaptureUnsupported) : 0;
}

int uncapturable(const char *call, Stream stream) {
    return capture_id(stream) ? invalidate(call, cudaErrorStreamCaptureUnsupported) : 0;
}

static int look_at_stream(const char *call, Stream stream) {
    return uncapturable(call, stream) ?: unsafe_call(call);
}

static int look_at_event(const char *call, Event *event) {
    if (!event->capture) return unsafe_call(call);
    int ongoing = capture.members && event->capture == capture.id;
    return ongoing ? invalidate(call, cudaErrorCapturedEvent) : refuse(call, cudaErrorInvalidValue);
}

// Streams

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaStreamCreateWithPriority(Stream *stream, int flags, int priority) {
    *stream = (Stream)calloc(1, sizeof(State));
    state_of(*stream)->priority = priority;
    return 0;
}

int cudaStreamCreate(Stream *stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
int cudaStreamCreateWithFlags(Stream *stream, int flags) { return cudaStreamCreate(stream); }

int cudaStreamGetPriority(Stream stream, int *priority) {
    *priority = state_of(stream)->priority;
    return 0;
}

int cudaStreamQuery(Stream stream) {
    return look_at_stream(__func__, stream) ?: stub_watching ? cudaErrorNotReady : 0;
}

int cudaStreamSynchronize(Stream stream) {
    stub_log(SYNC_STREAM, stream, 0, 0);
    return look_at_stream(__func__, stream);
}

int cudaDeviceSynchronize(void) {
    __sync_fetch_and_add(&device_syncs, 1);
    stub_log(SYNC_DEVICE, 0, 0, 0);
    return capture.members ? invalidate(__func__, cudaErrorStreamCaptureUnsupported) : 0;
}

// Events. While watched, one completes only when the host has waited for it or for the device.

int cudaEventCreate(Event **event) { *event = calloc(1, sizeof(Event)); return 0; }
int cudaEventCreateWithFlags(Event **event, int flags) { return cudaEventCreate(event); }
int cudaEventElapsedTime(float *ms, Event *start, Event *end) { *ms = 0; return 0; }

int cudaEventRecord(Event *event, Stream stream) {
    State *state = state_of(stream);
    *event = (Event){1, state->capture, device_syncs + 1, state->clock};
    stub_log(RECORD, stream, (uint64_t)event, 0);
    return 0;
}

int cudaEventRecordWithFlags(Event *event, Stream stream, int flags) {
    return flags ? refuse(__func__, cudaErrorNotSupported) : cudaEventRecord(event, stream);
}

static int join(State *state) {
    if (capture.members == MOST_MEMBERS) return invalidate(__func__, cudaErrorNotSupported);
    *state = (State){state->priority, capture.id, capture.members};
    capture.member[capture.members++] = state;
    return 0;
}

int cudaStreamWaitEvent(Stream stream, Event *event, int flags) {
    State *state = state_of(stream);
    if (flags) return refuse(__func__, cudaErrorNotSupported);
    if (event->capture) {
        if (!capture.members || event->capture != capture.id)
            return refuse(__func__, cudaErrorInvalidValue);
        if (state == &legacy) return invalidate(__func__, cudaErrorStreamCaptureImplicit);
        if (!state->capture && join(state)) return cudaErrorNotSupported;
        for (int i = 0; i < capture.members; i++)
            if (state->clock.work[i] < event->clock.work[i])
                state->clock.work[i] = event->clock.work[i];
    } else if (state->capture && event->recorded) {
        return invalidate(__func__, cudaErrorStreamCaptureIsolation);
    }
    stub_log(WAIT, stream, (uint64_t)event, 0);
    return 0;
}

int cudaEventQuery(Event *event) {
    int busy = stub_watching && event->done_at > device_syncs;
    return look_at_event(__func__, event) ?: busy ? cudaErrorNotReady : 0;
}

int cudaEventSynchronize(Event *event) {
    event->done_at = 0;
    stub_log(SYNC_EVENT, 0, (uint64_t)event, 0);
    return look_at_event(__func__, event);
}

// Capture. A graph is its number of nodes, and launching it does nothing.

int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return 0;
}

int cudaStreamBeginCapture(Stream stream, enum cudaStreamCaptureMode mode) {
    if (state_of(stream) == &legacy) return refuse(__func__, cudaErrorStreamCaptureUnsupported);
    if (capture.members) return refuse(__func__, cudaErrorIllegalState);
    capture = (typeof(capture)){.id = capture.id + 1, .mode = mode};
    began_here = 1;
    return join(state_of(stream));
}

int cudaStreamIsCapturing(Stream stream, enum cudaStreamCaptureStatus *status) {
    *status = !capture_id(stream) ? cudaStreamCaptureStatusNone
              : capture.invalid   ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
    return 0;
}

int cudaStreamGetCaptureInfo(Stream stream, enum cudaStreamCaptureStatus *status, uint64_t *id,
                             int **graph, void **nodes, void **edges, size_t *count) {
    if (id) *id = capture_id(stream);
    if (graph) *graph = &capture.nodes;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

int cudaStreamEndCapture(Stream stream, int **graph) {
    State *first = state_of(stream);
    *graph = NULL;
    if (!first->capture) return refuse(__func__, cudaErrorIllegalState);
    if (first->member) return invalidate(__func__, cudaErrorStreamCaptureUnmatched);
    int error = capture.invalid ? cudaErrorStreamCaptureInvalidated : 0;
    for (int i = 0; i < capture.members; i++) {
        if (!error && first->clock.work[i] < capture.member[i]->clock.work[i])
            error = cudaErrorStreamCaptureUnjoined;
        capture.member[i]->capture = 0;
    }
    capture.members = began_here = 0;
    if (error) return refuse(__func__, error);
    *graph = malloc(sizeof(int));
    **graph = capture.nodes;
    return 0;
}

int cudaGraphGetNodes(int *graph, void *nodes, size_t *count) { *count = *graph; return 0; }
int cudaGraphInstantiateWithFlags(int **exec, int *graph) { *exec = graph; return 0; }
int cudaGraphLaunch(int *exec, Stream stream) { return uncapturable(__func__, stream); }

SUCCEED(cudaEventDestroy)
SUCCEED(cudaGraphDestroy)
SUCCEED(cudaGraphExecDestroy)
SUCCEED(cudaStreamDestroy)
