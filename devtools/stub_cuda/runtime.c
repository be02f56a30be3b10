// The CUDA runtime of one H100, less its streams. Its memory is the host's, and kernels do nothing.
#include "stubs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <library_types.h>
#include <vector_types.h>
#include <driver_types.h>

#define MEMORY (80ULL << 30)

// The device

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int device) { *value = 1024; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "stub",
        .major = 9,
        .totalGlobalMem = MEMORY,
        .warpSize = 32,
        .multiProcessorCount = 132,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 232448,
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64},
    };
    return 0;
}

// Memory. Pages that nothing touches cost nothing, so tensors may be large.

typedef struct Pinned { char *start, *stop; struct Pinned *next; } Pinned;
static Pinned *pinned;

static int is_pinned(char *pointer) {
    for (Pinned *block = pinned; block; block = block->next)
        if (block->start <= pointer && pointer < block->stop) return 1;
    return 0;
}

int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = MEMORY; return 0; }

int cudaMalloc(void **pointer, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *pointer = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : unsafe_call(__func__);
}

int cudaHostAlloc(void **pointer, size_t bytes, int flags) {
    int error = cudaMalloc(pointer, bytes);
    if (error) return error;
    Pinned *block = malloc(sizeof(Pinned));
    *block = (Pinned){*pointer, (char *)*pointer + bytes, pinned};
    pinned = block;
    return 0;
}

// No address is used twice, so a pointer that outlives its memory meets no other tensor's.
int cudaFree(void *pointer) { return unsafe_call(__func__); }
int cudaFreeHost(void *pointer) { return unsafe_call(__func__); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
    *attributes = (struct cudaPointerAttributes){
        .type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
    return 0;
}

void move_if_few(void *to, const void *from, size_t bytes) {
    if (bytes <= FEW_BYTES) memmove(to, from, bytes);
}

int cudaMemcpyAsync(void *to, void *from, size_t bytes, enum cudaMemcpyKind kind, Stream stream) {
    void *host = kind == cudaMemcpyHostToDevice ? from : kind == cudaMemcpyDeviceToHost ? to : NULL;
    int error = host && !is_pinned(host) ? uncapturable("a pageable copy", stream) : 0;
    if (error || (error = queue_work(__func__, stream))) return error;
    if (host == to) memmove(to, from, bytes); // so that the host reads zeros, and not garbage
    else move_if_few(to, from, bytes);
    stub_log(COPY, stream, 0, 0);
    if (host != from) stub_log(READ, stream, (uint64_t)from, bytes);
    if (host != to) stub_log(WRITE, stream, (uint64_t)to, bytes);
    return 0;
}

int cudaStreamSynchronize(Stream stream);

int cudaMemcpy(void *to, void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, 0) ?: cudaStreamSynchronize(0);
}

int cudaMemsetAsync(void *to, int value, size_t bytes, Stream stream) {
    if (bytes <= FEW_BYTES) memset(to, value, bytes);
    stub_log(COPY, stream, 0, 0);
    stub_log(WRITE, stream, (uint64_t)to, bytes);
    return queue_work(__func__, stream);
}

// torch's kernels. They are only counted, since their parameters do not say what they touch.

static __thread Stream configured; // by <<<...>>>, or for cuBLAS

static int launch(Stream stream) {
    __sync_fetch_and_add(&stub_runtime_launches, 1);
    return queue_work("a kernel", stream);
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Stream stream) {
    configured = stream;
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, Stream *stream) {
    *stream = configured;
    return 0;
}

int cudaLaunchKernel(void *f, dim3 grid, dim3 block, void **args, size_t shared, Stream stream) {
    return launch(stream);
}

int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch((Stream)config->stream); }

int cublasCreate_v2(void **handle) { *handle = malloc(1); return 0; }
int cublasSetStream_v2(void *handle, Stream stream) { configured = stream; return 0; }
int cublasDdot_v2() { return launch(configured); }

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 4; return 0; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, void *function) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}

// Calls that neither order work nor touch device memory.

SUCCEED(__cudaGetKernel)
SUCCEED(cublasDestroy_v2)
SUCCEED(cublasGetPointerMode_v2)
SUCCEED(cublasSetMathMode)
SUCCEED(cublasSetPointerMode_v2)
SUCCEED(cublasSetWorkspace_v2)
SUCCEED(cudaFuncSetAttribute)
SUCCEED(cudaSetDevice)
