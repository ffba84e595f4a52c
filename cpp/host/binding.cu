// The library's functions, in the C ABI of TVM's FFI. It knows neither Python nor torch, and links to neither.
#include <string>

#include "features/all.cuh"
#include "host/arguments.h"
#include "host/launch.h"
#include "kernels/guard.h"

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
  text += "Architectures " TRT_SAMPLER_ARCHS "\nRuntime " + std::to_string(CUDART_VERSION) + "\n";
#define DESCRIBE_VALUE(name, value) text += group + " " #name " " #value "\n";
#define DESCRIBE_ENUM(name, values) \
  group = #name;                    \
  values
  TRT_SAMPLER_ENUMS(DESCRIBE_ENUM, DESCRIBE_VALUE)
#define DESCRIBE_CONSTANT(type, name, value) text += "Constant " #name " " #value "\n";
  TRT_SAMPLER_CONSTANTS(DESCRIBE_CONSTANT)
  text += "Constant kRuleProperties " + std::to_string(Rule::kCount) + "\n";
  describe_fields(text, "Header ", Header{}, 0);
  (describe_feature<Listed<kIndices>>(text), ...);
  describe_fields(text, "FieldSource ", FieldSource{}, 0);
  describe_fields(text, "Call ", Call{}, 0);
  describe_fields(text, "Guard ", Guard{}, 0);
  return text;
}

// A call that launches. Its first two arguments are the device and the stream, and the others follow in `in`.
struct DeviceCall {
  int device;
  cudaStream_t stream;
  const Argument* in;
  int count;

  template <class Struct>
  Struct filled() const {
    Struct target;
    fill(&target, sizeof target, in, count);
    return target;
  }
};

template <class Action>
cudaError_t on_device(const Argument* in, int count, Action action) {
  const DeviceCall call{int(in[0].v_int64), in[1].as<cudaStream_t>(), in + 2, count - 2};
  int previous = call.device;
  cudaError_t error = cudaGetDevice(&previous);
  if (!error && previous != call.device) error = cudaSetDevice(call.device);
  if (!error) error = action(call);
  if (previous != call.device) cudaSetDevice(previous);
  return error;
}

}  // namespace

// Each function returns an integer: an address for a text, and a cudaError_t for those that run on a device.
#define FUNCTION(name)                                                                                         \
  static i64 export_##name(const Argument* in, int count);                                                     \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_##name(void*, const Argument* in, int count, \
                                                                         TVMFFIAny* result) {                  \
    result->type_index = kTVMFFIInt, result->v_int64 = export_##name(in, count);                               \
    return 0;                                                                                                  \
  }                                                                                                            \
  static i64 export_##name(const Argument* in, int count)

FUNCTION(describe) {
  static const std::string text = describe(EachFeature{});
  return i64(text.c_str());
}

FUNCTION(error_text) { return i64(cudaGetErrorString(cudaError_t(in[0].v_int64))); }

FUNCTION(driver_version) {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

FUNCTION(form_of) { return form_of(in, count); }

// (address, size, prepared, ...): writes out the struct that a launch would take.
FUNCTION(fill) { return fill(in[0].as<void*>(), in[1].v_int64, in + 2, count - 2), 0; }

// (device, stream, the address of a Call)
FUNCTION(configure) {
  return on_device(in, count, [](DeviceCall from) { return configure(*from.in[0].as<Call*>()); });
}

// (device, stream, prepared, ...)
FUNCTION(launch) {
  return on_device(in, count, [](DeviceCall from) {
    Call call = from.filled<Call>();
    call.host.stream = from.stream;
    return launch_rows(call);
  });
}

FUNCTION(guard) {
  return on_device(in, count,
                   [](DeviceCall from) { return launch_guard(from.filled<Guard>(), from.device, from.stream); });
}

// (device, stream, prepared, int64 slots or one slot)
FUNCTION(count_tokens) {
  return on_device(in, count, [](DeviceCall from) {
    const Launch launch = from.filled<Call>().launch;
    const Argument& slots = from.in[1];
    return slots.is_tensor() ? launch_count_tokens(launch, slots.as<i64*>(), 0, slots.tensor().shape[0], from.stream)
                             : launch_count_tokens(launch, nullptr, slots.v_int64, 1, from.stream);
  });
}

// (device, stream, prepared, out, ...)
FUNCTION(trace_beams) {
  return on_device(in, count, [](DeviceCall from) {
    const int64_t* shape = from.in[1].tensor().shape;
    return launch_trace_beams(from.filled<Call>().launch, from.in[1].as<int*>(), shape[0], shape[1], from.stream);
  });
}

// (device, stream, event, pinned memory, int32 results): the event says that they are there. torch takes three times
// as long.
FUNCTION(post) {
  return on_device(in, count, [](DeviceCall from) {
    const size_t bytes = sizeof(int) * from.in[2].tensor().shape[0];
    const cudaError_t error =
        cudaMemcpyAsync(from.in[1].as<void*>(), from.in[2].as<void*>(), bytes, cudaMemcpyDeviceToHost, from.stream);
    return error ? error : cudaEventRecord(from.in[0].as<cudaEvent_t>(), from.stream);
  });
}

}  // namespace trt_sampler
