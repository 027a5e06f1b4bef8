// Counts the bytes that the CUDA kernels load from and store to each watched tensor. Under
// -fsanitize=kernel-address, g++ calls the functions below before every access.
#include <cstdint>

#define HOOK extern "C" __attribute__((no_sanitize_address, visibility("default"))) void

namespace {
struct Span {
  uint64_t begin, end, bytes;
};
Span* spans;
int count;
}  // namespace

HOOK watch(Span* watched, int how_many) { spans = watched, count = how_many; }

HOOK __asan_loadN_noabort(uint64_t address, uint64_t size) {
  for (int i = 0; i < count; ++i) {
    if (spans[i].begin <= address && address < spans[i].end) spans[i].bytes += size;
  }
}
HOOK __asan_storeN_noabort(uint64_t address, uint64_t size) { __asan_loadN_noabort(address, size); }

#define ACCESSES_OF(size)                                                                \
  HOOK __asan_load##size##_noabort(uint64_t at) { __asan_loadN_noabort(at, size); }      \
  HOOK __asan_store##size##_noabort(uint64_t at) { __asan_loadN_noabort(at, size); }

ACCESSES_OF(1)
ACCESSES_OF(2)
ACCESSES_OF(4)
ACCESSES_OF(8)
ACCESSES_OF(16)

HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const char*) {}
HOOK __asan_after_dynamic_init() {}
