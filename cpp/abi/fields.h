// Structs that Python fills in. One list of fields both declares such a struct and describes it.
#pragma once

#include "abi/enums.h"

// Goes inside a struct, as in TRT_SAMPLER_FIELDS((int, count)(float, weight)).
#define TRT_SAMPLER_FIELDS(fields)            \
  TRT_SAMPLER_END(TRT_SAMPLER_DECLARE fields) \
  template <class Visit>                      \
  void for_each_field(Visit visit) const {    \
    TRT_SAMPLER_END(TRT_SAMPLER_VISIT fields) \
  }                                           \
  using HasFields = void

// A macro cannot call itself, so two take the fields in turn. TRT_SAMPLER_END removes the one that is left over.
// clang-format off
#define TRT_SAMPLER_DECLARE(type, name) type name; TRT_SAMPLER_DECLARE_NEXT
#define TRT_SAMPLER_DECLARE_NEXT(type, name) type name; TRT_SAMPLER_DECLARE
#define TRT_SAMPLER_VISIT(type, name) visit(#name, name); TRT_SAMPLER_VISIT_NEXT
#define TRT_SAMPLER_VISIT_NEXT(type, name) visit(#name, name); TRT_SAMPLER_VISIT
// clang-format on
#define TRT_SAMPLER_END(...) TRT_SAMPLER_PASTE_END(__VA_ARGS__)
#define TRT_SAMPLER_PASTE_END(...) __VA_ARGS__##_END
#define TRT_SAMPLER_DECLARE_END
#define TRT_SAMPLER_DECLARE_NEXT_END
#define TRT_SAMPLER_VISIT_END
#define TRT_SAMPLER_VISIT_NEXT_END
