// NCCL, for one rank. Its peers agree with it: a small message comes back as it was sent.
#include "stubs.h"

#include <stdlib.h>
#include <string.h>

#define CUDA_FAILED 1 // ncclUnhandledCudaError
#define INT64 4 // ncclInt64
#define SUM 0 // ncclSum
#define CHECK_WORDS 4 // in the all-reduce by which qcomm's ranks check that they agree

typedef struct { char bytes[128]; } UniqueId;
typedef struct { int ranks, rank; } Comm;

int stub_communicators, stub_aborts; // how many are open, and how many were aborted

static const size_t ITEM_SIZE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; // by ncclDataType_t

int ncclGetVersion(int *version) { *version = 23007; return 0; }
const char *ncclGetErrorString(int error) { return "the stubs do not model this call"; }
const char *ncclGetLastError(Comm *comm) { return "stub"; }

int ncclCommInitRankScalable(Comm **comm, int ranks, int rank) {
    *comm = malloc(sizeof(Comm));
    **comm = (Comm){ranks, rank};
    stub_communicators++;
    return 0;
}

int ncclCommInitRank(Comm **comm, int ranks, UniqueId id, int rank) {
    return ncclCommInitRankScalable(comm, ranks, rank);
}

int ncclCommInitRankConfig(Comm **comm, int ranks, UniqueId id, int rank, void *config) {
    return ncclCommInitRankScalable(comm, ranks, rank);
}

int ncclCommDestroy(Comm *comm) { stub_communicators--; return 0; }
int ncclCommAbort(Comm *comm) { stub_aborts++; return ncclCommDestroy(comm); }
int ncclCommCount(Comm *comm, int *ranks) { *ranks = comm->ranks; return 0; }
int ncclCommUserRank(Comm *comm, int *rank) { *rank = comm->rank; return 0; }
int ncclCommGetAsyncError(Comm *comm, int *error) { *error = 0; return 0; }

static int start_call(const char *name, Comm *comm, Stream stream) {
    stub_log(NCCL, stream, (uint64_t)comm, (uint64_t)name);
    return queue_work(name, stream);
}

// Log an access to `count` adjacent payloads of `bytes` each.
static void log_payloads(enum Kind access, Stream stream, char *start, size_t bytes, int count) {
    if (!stub_watching) return;
    stub_log(access, stream, (uint64_t)start, bytes * count);
    for (int i = 0; i < count; i++) stub_log(PAYLOAD, stream, (uint64_t)(start + i * bytes), bytes);
}

static __thread char *last_sent;
static __thread size_t last_sent_bytes;

int ncclSend(char *from, size_t count, int type, int peer, Comm *comm, Stream stream) {
    last_sent = from;
    last_sent_bytes = count * ITEM_SIZE[type];
    if (start_call(__func__, comm, stream)) return CUDA_FAILED;
    log_payloads(READ, stream, from, last_sent_bytes, 1);
    return 0;
}

int ncclRecv(char *to, size_t count, int type, int peer, Comm *comm, Stream stream) {
    size_t bytes = count * ITEM_SIZE[type];
    if (last_sent && bytes == last_sent_bytes) move_if_few(to, last_sent, bytes);
    if (start_call(__func__, comm, stream)) return CUDA_FAILED;
    log_payloads(WRITE, stream, to, bytes, 1);
    return 0;
}

// A collective that reads `reads` payloads and writes `writes` of them.
static int collective(const char *name, char *from, int reads, char *to, int writes, size_t bytes,
                      Comm *comm, Stream stream) {
    if (bytes * writes <= FEW_BYTES)
        for (int i = 0; i < writes; i++)
            move_if_few(to + i * bytes, from + i % reads * bytes, bytes);
    if (start_call(name, comm, stream)) return CUDA_FAILED;
    log_payloads(READ, stream, from, bytes, reads);
    log_payloads(WRITE, stream, to, bytes, writes);
    return 0;
}

int ncclAlltoAll(char *from, char *to, size_t count, int type, Comm *c, Stream stream) {
    return collective(__func__, from, c->ranks, to, c->ranks, count * ITEM_SIZE[type], c, stream);
}

int ncclAllGather(char *from, char *to, size_t count, int type, Comm *c, Stream stream) {
    return collective(__func__, from, 1, to, c->ranks, count * ITEM_SIZE[type], c, stream);
}

int ncclAllReduce(char *from, char *to, size_t count, int type, int op, Comm *c, Stream stream) {
    int error = collective(__func__, from, 1, to, 1, count * ITEM_SIZE[type], c, stream);
    if (count == CHECK_WORDS && type == INT64 && op == SUM) memset(to, 0, 8); // its terms cancel
    return error;
}

int ncclReduceScatter(char *from, char *to, size_t count, int type, int op, Comm *c, Stream s) {
    return collective(__func__, from, c->ranks, to, 1, count * ITEM_SIZE[type], c, s);
}

int ncclBroadcast(char *from, char *to, size_t count, int type, int root, Comm *c, Stream stream) {
    return collective(__func__, from, 1, to, 1, count * ITEM_SIZE[type], c, stream);
}

int ncclBcast(char *data, size_t count, int type, int root, Comm *comm, Stream stream) {
    if (start_call(__func__, comm, stream)) return CUDA_FAILED;
    log_payloads(root == comm->rank ? READ : WRITE, stream, data, count * ITEM_SIZE[type], 1);
    return 0;
}

SUCCEED(ncclCommDeregister)
SUCCEED(ncclCommFinalize)
SUCCEED(ncclCommRegister)
SUCCEED(ncclGetUniqueId)
SUCCEED(ncclGroupEnd)
SUCCEED(ncclGroupStart)
SUCCEED(ncclRedOpCreatePreMulSum)
SUCCEED(ncclRedOpDestroy)

// Calls that are not modelled fail, so that the real NCCL never sees a stub's communicator.

#define FAIL(name) int name() { return 5; } // ncclInvalidUsage

FAIL(ncclCommGetUniqueId)
FAIL(ncclCommGrow)
FAIL(ncclCommInitAll)
FAIL(ncclCommMemStats)
FAIL(ncclCommResume)
FAIL(ncclCommRevoke)
FAIL(ncclCommShrink)
FAIL(ncclCommSplit)
FAIL(ncclCommSuspend)
FAIL(ncclCommWindowDeregister)
FAIL(ncclCommWindowRegister)
FAIL(ncclDevCommCreate)
FAIL(ncclDevCommDestroy)
FAIL(ncclGather)
FAIL(ncclGetLsaMultimemDevicePointer)
FAIL(ncclGetPeerDevicePointer)
FAIL(ncclGroupSimulateEnd)
FAIL(ncclMemAlloc)
FAIL(ncclMemFree)
FAIL(ncclPutSignal)
FAIL(ncclReduce)
FAIL(ncclSignal)
FAIL(ncclWaitSignal)
FAIL(ncclWinGetUserPtr)
