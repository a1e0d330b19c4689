// Runs a CUDA kernel's blocks on the host: last block first, and a phase at a time.
#pragma once

#include "kernels/cuda/grid.h"

struct HostGrid {
  static int multiprocessors() { return 132; }

  template <class Body>
  static void run(int64_t blocks, const Body& body, int64_t threads) {
    using namespace safe_ops::cuda;
    for (int64_t first = (blocks - 1) * kBlock; first >= 0; first -= kBlock) {
      Block<Body> block;
      memset(&block, 0xff, sizeof(block));  // Shared memory starts with anything in it.
      for (int phase = 0; phase < block.kPhases; ++phase)
        for (int thread = 0; thread < kBlock && first + thread < threads; ++thread)
          block.run(body, phase, uint32_t(first / kBlock), thread);
    }
  }
};
