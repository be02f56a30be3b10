// What the stubs share. `Kind` and `Entry` in tests/streams/log.py mirror the log's.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef uint64_t Stream; // 0 is the legacy stream

enum Kind {        // a                b
    RECORD = 1,    // event
    WAIT,          // event
    SYNC_STREAM,   //
    SYNC_EVENT,    // event
    SYNC_DEVICE,   //
    REFUSED,       // error            the call's name, as a C string
    COPY,          //
    NCCL,          // communicator     the call's name
    TORCH_KERNEL,  // index of a description
    TRITON_KERNEL, // index of a description
    READ,          // address          bytes, accessed by the stream's latest launch
    WRITE,         // address          bytes
    PAYLOAD,       // address          bytes, that NCCL moves to or from one rank
};

extern int stub_watching; // while set, calls are logged and the device finishes nothing
extern int stub_runtime_launches, stub_driver_launches, stub_module_loads;

void stub_log(enum Kind kind, Stream stream, uint64_t a, uint64_t b);

// Move bytes only if they are few: headers must arrive, and payloads would cost time and memory.
#define FEW_BYTES 4096
void move_if_few(void *to, const void *from, size_t bytes);

// Fail `call` with `error`, which cudaGetLastError then gives.
int refuse(const char *call, int error);

// These three give 0, or the error with which `call` is refused because of a stream capture.
int queue_work(const char *call, Stream stream); // a kernel, a copy or an NCCL call
int unsafe_call(const char *call);               // one that the thread's capture mode may forbid
int uncapturable(const char *call, Stream stream); // one that no capturing stream takes

uint64_t capture_id(Stream stream); // 0 if it is not capturing

// Define a function that ignores its arguments and reports success.
#define SUCCEED(name) int name() { return 0; }
