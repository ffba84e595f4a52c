// The library's C interface. It knows neither Python nor torch. Each call returns an error message, or null.
#include <cuda_runtime.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "layout.h"

#define TRT_SAMPLER_EXPORT extern "C" __attribute__((visibility("default")))

namespace trt_sampler {
namespace {

template <class Call>
const char* on_device(int device, Call call) {
  int previous = device;
  int error = cudaGetDevice(&previous);
  if (!error && previous != device) error = cudaSetDevice(device);
  if (!error) error = call();
  if (previous != device) cudaSetDevice(previous);
  return error ? cudaGetErrorString(static_cast<cudaError_t>(error)) : nullptr;
}

template <class T>
std::string field_line(const std::string& group, const char* name, size_t offset) {
  const char* kind = std::is_same_v<T, int> ? "i" : std::is_same_v<T, float> ? "f" : std::is_same_v<T, i64> ? "q" : "p";
  return group + " " + name + " " + kind + " " + std::to_string(offset) + "\n";
}

std::string describe() {
  std::string text, group;
  for (int architecture : {__CUDA_ARCH_LIST__}) text += "Architecture " + std::to_string(architecture) + "\n";
#define DESCRIBE_VALUE(name, value) text += group + " " #name " " #value "\n";
#define DESCRIBE_ENUM(name, values) \
  group = #name;                    \
  values
  TRT_SAMPLER_ENUMS(DESCRIBE_ENUM, DESCRIBE_VALUE)
#define DESCRIBE_CONSTANT(type, name, value) text += "Constant " #name " " #value "\n";
  TRT_SAMPLER_CONSTANTS(DESCRIBE_CONSTANT)
#define DESCRIBE_HEADER(type, name) text += field_line<type>("Header", #name, offsetof(Header, name));
  TRT_SAMPLER_HEADER(DESCRIBE_HEADER)
#define DESCRIBE_LAUNCH(type, name) text += field_line<type>("Launch", #name, offsetof(Launch, name));
  TRT_SAMPLER_LAUNCH(DESCRIBE_LAUNCH)
  return text;
}

}  // namespace

TRT_SAMPLER_EXPORT const char* trt_sampler_describe() {
  static const std::string text = describe();
  return text.c_str();
}

TRT_SAMPLER_EXPORT const char* trt_sampler_configure(Launch* launch) {
  return on_device(launch->device, [&] { return configure(*launch); });
}

TRT_SAMPLER_EXPORT const char* trt_sampler_launch(const Launch* launch) {
  return on_device(launch->device, [&] { return launch_sample(*launch); });
}

// A step's results go to pinned memory, and an event says that they are there. torch takes three times as long.
TRT_SAMPLER_EXPORT const char* trt_sampler_post(int device, cudaStream_t stream, cudaEvent_t event, void* host,
                                                const void* results, size_t bytes) {
  return on_device(device, [&] {
    const cudaError_t error = cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream);
    return error ? error : cudaEventRecord(event, stream);
  });
}

TRT_SAMPLER_EXPORT const char* trt_sampler_trace_beams(const Launch* launch) {
  return on_device(launch->device, [&] { return launch_trace_beams(*launch); });
}

}  // namespace trt_sampler
