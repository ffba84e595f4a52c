// The library's C interface. It knows neither Python nor torch. Calls return a cudaError_t.
#include <string>

#include "common/export.h"
#include "features/all.cuh"
#include "host/launch.h"

namespace trt_sampler {
namespace {

template <class T, class = void>
constexpr bool kHasFields = false;
template <class T>
constexpr bool kHasFields<T, std::void_t<typename T::HasFields>> = true;

// A line for each field: its group, name, offset, size, and whether it is a float. Structs are flattened.
template <class T>
void describe_fields(std::string& text, const std::string& start, const T& value, i64 offset) {
  value.for_each_field([&](const char* name, const auto& field) {
    using Field = std::decay_t<decltype(field)>;
    const i64 at = offset + (reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&value));
    if constexpr (kHasFields<Field>) {
      describe_fields(text, std::is_same_v<Field, Launch> ? start : start + name + "_", field, at);
    } else {
      text += start + name + " " + std::to_string(at) + " " + std::to_string(sizeof field) +
              (std::is_same_v<Field, float> ? " 1\n" : " 0\n");
    }
  });
}

template <class Listing>
void describe_feature(std::string& text) {
  text += std::string("Feature ") + Listing::kName + " " + std::to_string(Listing::kFlag);
  for (u32 trait : {Trait::kFilters, Trait::kSuitsShards, Trait::kFromTensors})
    text += Listing::kTraits & trait ? " 1" : " 0";
  text += "\n";
  if constexpr (kHasFields<typename Listing::Feature>)
    describe_fields(text, "Header ", typename Listing::Feature{}, Listing::kOffset);
}

template <int... kIndices>
std::string describe(std::integer_sequence<int, kIndices...>) {
  std::string text, group;
  text += "Architectures " TRT_SAMPLER_ARCHS "\n";
#define DESCRIBE_VALUE(name, value) text += group + " " #name " " #value "\n";
#define DESCRIBE_ENUM(name, values) \
  group = #name;                    \
  values
  TRT_SAMPLER_ENUMS(DESCRIBE_ENUM, DESCRIBE_VALUE)
#define DESCRIBE_CONSTANT(type, name, value) text += "Constant " #name " " #value "\n";
  TRT_SAMPLER_CONSTANTS(DESCRIBE_CONSTANT)
  describe_fields(text, "Header ", Header{}, 0);
  (describe_feature<Listed<kIndices>>(text), ...);
  describe_fields(text, "FieldSource ", FieldSource{}, 0);
  describe_fields(text, "Call ", Call{}, 0);
  return text;
}

}  // namespace

TRT_SAMPLER_EXPORT const char* trt_sampler_describe() {
  static const std::string text = describe(EachFeature{});
  return text.c_str();
}

TRT_SAMPLER_EXPORT const char* trt_sampler_error_text(int error) {
  return cudaGetErrorString(static_cast<cudaError_t>(error));
}

// The CUDA versions of the driver and of the runtime that is linked in, as 1000 * major + 10 * minor.
TRT_SAMPLER_EXPORT int trt_sampler_versions(int* driver, int* runtime) {
  *runtime = CUDART_VERSION;
  return cudaDriverGetVersion(driver);
}

TRT_SAMPLER_EXPORT int trt_sampler_configure(Call* call) {
  return on_device(call->host.device, [&] { return configure(*call); });
}

TRT_SAMPLER_EXPORT int trt_sampler_launch(const Call* call) {
  return on_device(call->host.device, [&] { return launch_rows(*call); });
}

// A step's results go to pinned memory, and an event says that they are there. torch takes three times as long.
TRT_SAMPLER_EXPORT int trt_sampler_post(int device, cudaStream_t stream, cudaEvent_t event, void* host,
                                        const void* results, size_t bytes) {
  return on_device(device, [&] {
    const cudaError_t error = cudaMemcpyAsync(host, results, bytes, cudaMemcpyDeviceToHost, stream);
    return error ? error : cudaEventRecord(event, stream);
  });
}

TRT_SAMPLER_EXPORT int trt_sampler_count_tokens(const Call* call, const i64* slots, int first_slot, int count) {
  return on_device(call->host.device,
                   [&] { return launch_count_tokens(call->launch, slots, first_slot, count, call->host.stream); });
}

TRT_SAMPLER_EXPORT int trt_sampler_trace_beams(const Call* call, int* indirection, int beams, int width) {
  return on_device(call->host.device,
                   [&] { return launch_trace_beams(call->launch, indirection, beams, width, call->host.stream); });
}

}  // namespace trt_sampler
