// The blocks that share a row. Before sm_90 there is always one.
#pragma once

#include "primitives.cuh"

namespace trt_sampler {

struct Cluster {
  int size = 1, rank = 0, index = blockIdx.x;

#if __CUDA_ARCH__ >= 900
  DEVICE Cluster() : size(__clusterSizeInBlocks()), rank(__clusterRelativeBlockRank()), index(__clusterIdx().x) {}

  // A block's shared memory may be written only once the block has started.
  DEVICE void announce_start() const {
    if (size > 1) __cluster_barrier_arrive_relaxed();
  }
  DEVICE void await_start() const {
    if (size > 1) __cluster_barrier_wait();
  }

  DEVICE i64 distance_to_leader(void* shared) const {
    return size > 1 ? static_cast<char*>(__cluster_map_shared_rank(shared, 0)) - static_cast<char*>(shared) : 0;
  }

  DEVICE void sync() const {
    if (size == 1) return __syncthreads();
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }
#else
  DEVICE void announce_start() const {}
  DEVICE void await_start() const {}
  DEVICE i64 distance_to_leader(void*) const { return 0; }
  DEVICE void sync() const { __syncthreads(); }
#endif
};

}  // namespace trt_sampler
