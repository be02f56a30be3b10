// The log of calls, and the errors of those that are refused.
#include "stubs.h"

#include <stdio.h>
#include <string.h>

#define CAPACITY (1 << 20)

const int stub_capacity = CAPACITY;
uint64_t stub_entries[CAPACITY][5];
int stub_length; // counts on past the capacity, so that an overflow shows
int stub_watching, stub_runtime_launches, stub_driver_launches, stub_module_loads;

void stub_log(enum Kind kind, Stream stream, uint64_t a, uint64_t b) {
    if (!stub_watching) return;
    int index = __sync_fetch_and_add(&stub_length, 1);
    uint64_t entry[5] = {kind, stream, capture_id(stream), a, b};
    if (index < CAPACITY) memcpy(stub_entries[index], entry, sizeof entry);
}

static __thread int last_error;
static __thread char last_text[128] = "no error";

int refuse(const char *call, int error) {
    stub_log(REFUSED, 0, error, (uint64_t)call);
    snprintf(last_text, sizeof last_text, "the stubs refuse %s with error %d", call, error);
    return last_error = error;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}

const char *cudaGetErrorName(int error) { return last_text; }
const char *cudaGetErrorString(int error) { return last_text; }
