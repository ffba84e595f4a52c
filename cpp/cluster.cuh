// The blocks that share a row. Before sm_90 there is always one.
#pragma once

#include "memory.cuh"

namespace trt_sampler {

struct Cluster {
  u32 size = 1, rank = 0, index = blockIdx.x;

#if __CUDA_ARCH__ >= 900
  DEVICE Cluster() : size(__clusterSizeInBlocks()), rank(__clusterRelativeBlockRank()), index(__clusterIdx().x) {}

  // Lets each block read what the others have written to their shared memory. A full release would cost a trip to L2.
  static DEVICE void share() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    __cluster_barrier_arrive_relaxed();
#else
    __cluster_barrier_arrive();
#endif
    __cluster_barrier_wait();
  }

  template <class T>
  static DEVICE T read(T* own, u32 rank) {
    return *static_cast<T*>(__cluster_map_shared_rank(own, rank));
  }

  // No block may leave while the leader still reads its memory. The leader itself need not wait.
  DEVICE void part() const {
    __cluster_barrier_arrive_relaxed();
    if (rank) __cluster_barrier_wait();
  }
#else
  static DEVICE void share() {}
  template <class T>
  static DEVICE T read(T* own, u32) {
    return *own;
  }
  DEVICE void part() const {}
#endif
};

}  // namespace trt_sampler
