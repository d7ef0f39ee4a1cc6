// The block's shared memory, its addresses, and each thread's asynchronous copies into it.
#pragma once
#include <cstring>
#include <vector>

#include "ptx_barriers.h"
#include "scheduler.h"

namespace {

constexpr size_t kMaxSharedBytes = 256 << 10;
constexpr int kPoison = 0xFF;

// Host memory with a place among the shared addresses. The two agree in their low ten bits.
struct Region {
  char *begin, *end;
  unsigned address;

  Region() = default;
  Region(char* begin, char* end, unsigned after)
      : begin(begin), end(end), address((after / 1024 + 1) * 1024 + bit_cast<Word>(begin) % 1024) {}

  unsigned end_address() const { return address + (end - begin); }

  bool holds(const void* start, size_t bytes) const {
    return start >= begin && static_cast<const char*>(start) + bytes <= end;
  }
};

Region static_region, dynamic_region;
char* dynamic_fence;  // pages fault from here on; alignment may leave a gap before it

void place_shared_memory(const harness::Kernel& kernel, int dynamic_bytes, int alignment) {
  if (!dynamic_fence) dynamic_fence = map_fenced(kMaxSharedBytes);
  char* const begin = dynamic_fence - (dynamic_bytes + alignment - 1) / alignment * alignment;
  static_region = {kernel.shared_begin, kernel.shared_end, 0};
  dynamic_region = {begin, begin + (dynamic_bytes + 15) / 16 * 16, static_region.end_address()};
}

bool is_shared(const void* start, size_t bytes = 1) {
  return dynamic_region.holds(start, bytes) || static_region.holds(start, bytes);
}

// The 16 bytes at a shared address, or null.
const char* shared_word_at(unsigned address) {
  const Region& region = address >= dynamic_region.address ? dynamic_region : static_region;
  if (address < region.address || address + 16 > region.end_address()) return nullptr;
  return region.begin + (address - region.address);
}

void check_aligned(const void* address, const char* function, int alignment = 16) {
  if (bit_cast<Word>(address) % alignment) fail("misaligned address %p in %s", address, function);
}

void check_copy(void* shared, const void* global, int bytes, int alignment, const char* function) {
  check_aligned(shared, function, alignment);
  check_aligned(global, function, alignment);
  if (!is_shared(shared, bytes) || is_shared(global)) {
    fail("%s goes from global to shared memory, and stays within it", function);
  }
}

struct Copy {
  int4 data;
  void* destination;
  int bytes;
  int group;
};

struct CopyQueue {
  std::vector<Copy> pending;
  long landed;
  int open_group;

  long started() const { return landed + pending.size(); }

  // Lands the thread's first `count` copies, apart from those that have landed.
  void land(long count) {
    auto copy = pending.begin();
    for (; landed < count; ++landed, ++copy) {
      if (copy->bytes == 16) {
        std::memcpy(copy->destination, &copy->data, 16);
      } else {
        std::memcpy(copy->destination, &copy->data, 4);
      }
    }
    pending.erase(pending.begin(), copy);
  }
};

CopyQueue queues[kMaxThreads];

// A copy may land at any time before its wait, so until then the destination is poison.
template <int kBytes>
void start_copy(void* shared, const void* global, const char* function) {
  check_copy(shared, global, kBytes, kBytes, function);
  CopyQueue& queue = queues[threadIdx.x];
  Copy copy{{}, shared, kBytes, queue.open_group};
  std::memcpy(&copy.data, global, kBytes);
  queue.pending.push_back(copy);
  std::memset(shared, kPoison, kBytes);
}

void reset_shared_memory() {
  std::fill(static_region.begin, static_region.end, kPoison);
  std::fill(dynamic_region.begin, dynamic_fence, kPoison);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    queues[thread].pending.clear();
    queues[thread].landed = queues[thread].open_group = 0;
  }
}

void check_shared_memory_at_end() {
  if (std::any_of(dynamic_region.end, dynamic_fence, [](char c) { return c != char(kPoison); })) {
    fail("the block wrote past the end of its dynamic shared memory");
  }
}

}  // namespace

int4* dynamic_shared() { return reinterpret_cast<int4*>(dynamic_region.begin); }

unsigned shared_address(const void* pointer) {
  const Region& region = dynamic_region.holds(pointer, 0) ? dynamic_region : static_region;
  if (!region.holds(pointer, 0)) fail("%p is not in shared memory", pointer);
  return region.address + (static_cast<const char*>(pointer) - region.begin);
}

int4 load_streaming(const int4* address) {
  check_aligned(address, "load_streaming");
  if (is_shared(address)) fail("load_streaming reads global memory only");
  return *address;
}

// A stray range faults here.
void prefetch_to_l2(const void* start, int bytes) {
  check_aligned(start, "prefetch_to_l2");
  if (bytes < 0 || bytes % 16) fail("misaligned size %d in prefetch_to_l2", bytes);
  if (bytes == 0) return;
  static_cast<const volatile char*>(start)[0];
  static_cast<const volatile char*>(start)[bytes - 1];
}

void copy_async(int4* shared, const int4* global, bool wanted) {
  if (wanted) start_copy<16>(shared, global, "copy_async");
}

void copy_scalar_async(void* shared, const void* global, bool wanted) {
  if (wanted) start_copy<4>(shared, global, "copy_scalar_async");
}

void commit_copies() { ++queues[threadIdx.x].open_group; }

void wait_for_copies(int pending) {
  CopyQueue& queue = queues[threadIdx.x];
  long count = queue.landed;
  for (const Copy& copy : queue.pending) count += copy.group < queue.open_group - pending;
  queue.land(count);
}
