// What nccl.c needs when it alone is a stub, and the streams and memory are a real GPU's.
#include "stubs.h"

int stub_watching;

void stub_log(enum Kind kind, Stream stream, uint64_t a, uint64_t b) {}
void move_if_few(void *to, const void *from, size_t bytes) {}
int queue_work(const char *call, Stream stream) { return 0; }
