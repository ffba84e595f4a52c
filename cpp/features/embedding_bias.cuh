// A bias for every token.
#pragma once

#include "features/feature.cuh"

namespace trt_sampler {

struct EmbeddingBias {
#define FIELDS(X) X(const float*, embedding_bias)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE float add_to(float value, u32 id) const { return value + __ldg(embedding_bias + id); }

  DEVICE Floats add_to(Floats values, u32 first) const {
    const Floats bias = Floats::load(embedding_bias, first, row().span);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values.set(i, values[i] + bias[i]);
    return values;
  }
};
TRT_SAMPLER_FEATURE(EmbeddingBias, "embedding_bias", Trait::kChangesValues);

}  // namespace trt_sampler
