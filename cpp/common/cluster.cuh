// The blocks that share a row, and launches that overlap. Before sm_90 there is one block, and no overlap.
#pragma once

#include "common/primitives.cuh"

namespace trt_sampler {

// The grid is (rows, blocks a row).
struct Cluster {
  u32 size = gridDim.y, rank = blockIdx.y, index = blockIdx.x;

#if __CUDA_ARCH__ >= 900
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

  // Reads the 16 bytes that lie at the same place in another block's shared memory, if `wanted`. With no branch
  // around them, several reads are in flight at once.
  static DEVICE uint4 read(const void* own, u32 rank, bool wanted) {
    uint4 regs{};
    asm volatile(
        "{.reg .u32 a; .reg .pred p; setp.ne.u32 p, %6, 0; mapa.shared::cluster.u32 a, %4, %5;"
        "@p ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [a];}"
        : "+r"(regs.x), "+r"(regs.y), "+r"(regs.z), "+r"(regs.w)
        : "r"(static_cast<u32>(__cvta_generic_to_shared(own))), "r"(rank), "r"(static_cast<u32>(wanted)));
    return regs;
  }

  // No block may leave while the leader still reads its memory.
  static DEVICE void part() { __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait(); }
#else
  static DEVICE void share() {}
  static DEVICE void part() {}
  static DEVICE uint4 read(const void*, u32, bool) { return {}; }
#endif
};

// The launch may overlap the end of the kernel before it, so what is read from global memory before this may be
// stale, and nothing may be written.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it was launched so. It still waits for this one to end before it reads.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#define TRY(call) \
  if (const cudaError_t error = (call)) return error

// Whether the current device has clusters, and runs code that was compiled for them.
template <class Kernel>
cudaError_t runs_hopper_code(Kernel kernel, int device, int& answer) {
  cudaFuncAttributes attributes;
  TRY(cudaDeviceGetAttribute(&answer, cudaDevAttrClusterLaunch, device));
  TRY(cudaFuncGetAttributes(&attributes, kernel));
  answer = answer && attributes.ptxVersion >= 90;
  return cudaSuccess;
}

// For a kernel that calls await_previous_kernel().
template <class Kernel, class... Arguments>
cudaError_t launch_overlapped(Kernel kernel, cudaLaunchConfig_t config, bool is_hopper_or_later,
                              const Arguments&... arguments) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {1, config.gridDim.y, 1};
  config.attrs = attributes, config.numAttrs = is_hopper_or_later ? 1 + (config.gridDim.y > 1) : 0;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace trt_sampler
