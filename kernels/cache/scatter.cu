// Writes new page addresses into the page table. One thread per entry.
#include "common.cuh"

struct Entry {
  Bits64 index;
  Bits64 address;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    scatter(Bits64* page_table, const Entry* entries, int count) {
  const int entry = blockIdx.x * kThreads + threadIdx.x;
  if (entry < count) page_table[entries[entry].index] = entries[entry].address;
}
