// The arguments of a call from Python, as TVM's FFI passes them, and the rules by which they fill in a struct.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstring>

#include "abi/launch.h"

namespace trt_sampler {

// None, a number, bytes, or any framework's tensor.
struct Argument : TVMFFIAny {
  bool is_tensor() const { return type_index == kTVMFFITensor; }
  bool is_number() const { return type_index >= kTVMFFIInt && type_index <= kTVMFFIFloat; }
  const DLTensor& tensor() const { return *TVMFFITensorGetDLTensorPtr(v_obj); }
  TVMFFIByteArray bytes() const {
    return type_index == kTVMFFIBytes ? *TVMFFIBytesGetByteArrayPtr(v_obj) : TVMFFIByteArray{};
  }

  // A tensor's data, or a number that is an address.
  template <class Pointer>
  Pointer as() const {
    return reinterpret_cast<Pointer>(is_tensor() ? i64(tensor().data) + tensor().byte_offset : v_int64);
  }
};

// Those that do not fit are only counted, and launch_rows() then refuses the call.
inline void append(FieldSources& columns, TVMFFIByteArray more) {
  const i64 before = columns.count;
  columns.count += more.size / sizeof(FieldSource);
  if (more.size && columns.count <= kMaxColumns) std::memcpy(columns.list + before, more.data, more.size);
}

// What `columns.of` in Python makes of an integer, or of a vector of them.
inline FieldSource column_by_entry(const Argument& from, u16 to, u16 kind) {
  if (from.is_number()) return {u64(from.v_int64), 0, to, kind};
  const DLTensor& vector = from.tensor();
  const int bytes = vector.dtype.bits / 8, stride = vector.shape[0] > 1 ? vector.strides[0] * bytes : 0;
  const int narrows = bytes == 8 && !kind ? ColumnKind::NARROWS : 0;
  return {u64(from.as<char*>()), stride, to, u16(kind | ColumnKind::BY_ENTRY | ColumnKind::LOADS | narrows)};
}

// Writes one property of one argument into one field. An argument that is absent or lacks it leaves the field alone.
struct Rule {
  enum Property : u8 { kInteger, kReal, kAddress, kDtype, kIsWide, kSize, kStride, kColumns, kColumn, kEnd, kCount };
  u8 argument, property;
  u16 axis, size, to;  // `to` counts bytes into the struct. kColumn has its `to` and `kind` in the other two.

  void apply(const Argument& from, char* target) const {
    const auto write = [&](auto value) { std::memcpy(target + to, &value, size); };
    const bool is_float = from.type_index == kTVMFFIFloat;
    if (from.is_number() && property == kInteger && !is_float) write(from.v_int64);
    if (from.is_number() && property == kReal) write(float(is_float ? from.v_float64 : from.v_int64));
    if (property == kColumns) append(*reinterpret_cast<FieldSources*>(target + to), from.bytes());
    if (property == kColumn && (from.is_number() || from.is_tensor())) {
      const FieldSource column = column_by_entry(from, axis, size);
      append(*reinterpret_cast<FieldSources*>(target + to), {reinterpret_cast<const char*>(&column), sizeof column});
    }
    if (!from.is_tensor()) return;
    const DLTensor& tensor = from.tensor();
    const int dtype = tensor.dtype.code == kDLBfloat ? kBfloat16 : tensor.dtype.bits == 16 ? kFloat16 : kFloat32;
    if (property == kAddress) write(from.as<char*>());
    if (property == kDtype) write(i64(dtype));
    if (property == kIsWide) write(i64(tensor.dtype.bits == 64));
    if (property == kSize && axis < tensor.ndim) write(tensor.shape[axis]);
    if (property == kStride && axis < tensor.ndim) write(tensor.strides[axis]);
  }
};

// `in[0]` is the address of a prepared launch: a struct of `size` bytes, and then rules for the arguments that follow.
inline void fill(void* target, size_t size, const Argument* in, int count) {
  std::memcpy(target, in[0].as<char*>(), size);
  for (auto* rule = reinterpret_cast<const Rule*>(in[0].as<char*>() + size); rule->property != Rule::kEnd; ++rule)
    if (1 + rule->argument < count) rule->apply(in[1 + rule->argument], static_cast<char*>(target));
}

// A hash of all that Python's checks look at: each argument's kind, and a tensor's dtype, device, shape and strides.
inline i64 form_of(const Argument* in, int count) {
  u64 hash = 0;
  const auto add = [&](u64 value) { hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 + value + 1; };
  for (const Argument* each = in; each < in + count; ++each) {
    add(each->type_index);
    if (!each->is_tensor()) continue;
    const DLTensor& tensor = each->tensor();
    add(tensor.dtype.code), add(tensor.dtype.bits), add(tensor.device.device_type), add(tensor.device.device_id);
    add(tensor.ndim);
    for (int axis = 0; axis < tensor.ndim; ++axis) add(tensor.shape[axis]), add(tensor.strides[axis]);
  }
  return hash;
}

}  // namespace trt_sampler
