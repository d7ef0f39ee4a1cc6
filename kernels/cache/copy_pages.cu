// Copies or clears whole pages. A recurrent state is dozens of pages and a step may copy hundreds
// of states, so one launch does them all. No page that it writes is in two copies.
//
// blockIdx.y chooses the copy, and each thread moves kThreadWords words of 16 bytes.
#include "common.cuh"

struct Copy {
  const int4* source;  // null stands for zeros
  int4* destination;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    copy_pages(const Copy* copies, int page_words) {
  const Copy copy = copies[blockIdx.y];
  const int first = blockIdx.x * kThreadWords * kThreads + threadIdx.x;
  int4 words[kThreadWords] = {};
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) {
    const int word = first + i * kThreads;
    if (copy.source && word < page_words) words[i] = copy.source[word];
  }
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) {
    const int word = first + i * kThreads;
    if (word < page_words) copy.destination[word] = words[i];
  }
}
