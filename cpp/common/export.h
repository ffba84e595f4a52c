// What the functions of the library's C interface share. They return a cudaError_t.
#pragma once

#include <cuda_runtime.h>

#define TRT_SAMPLER_EXPORT extern "C" __attribute__((visibility("default")))

namespace trt_sampler {

template <class Action>
int on_device(int device, Action action) {
  int previous = device;
  cudaError_t error = cudaGetDevice(&previous);
  if (!error && previous != device) error = cudaSetDevice(device);
  if (!error) error = action();
  if (previous != device) cudaSetDevice(previous);
  return error;
}

}  // namespace trt_sampler
