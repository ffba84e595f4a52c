// Structs that Python fills in. One list of fields both declares such a struct and describes it.
#pragma once

#include "abi/enums.h"

#define TRT_SAMPLER_DECLARE_FIELD(type, name) type name;
#define TRT_SAMPLER_VISIT_FIELD(type, name) visit(#name, name);

// Goes inside a struct. FIELDS(X) expands to X(type, name) for each field.
#define TRT_SAMPLER_FIELDS(FIELDS)         \
  using HasFields = void;                  \
  FIELDS(TRT_SAMPLER_DECLARE_FIELD)        \
  template <class Visit>                   \
  void for_each_field(Visit visit) const { \
    FIELDS(TRT_SAMPLER_VISIT_FIELD)        \
  }
