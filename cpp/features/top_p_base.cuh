// Makes top-p's mass a share of more than the other filters leave: of the best k tokens, or of the whole row.
#pragma once

#include "features/top_k.cuh"
#include "features/top_n_sigma.cuh"
#include "features/top_p.cuh"

namespace trt_sampler {

struct TopPBase {
#define FIELDS(X) X(int, top_p_base)
  TRT_SAMPLER_FIELDS(FIELDS)
#undef FIELDS

  DEVICE Use settle(int) const { return top_p_base != MassBase::FILTERED && has<TopP>() ? kOn : kOff; }
};
TRT_SAMPLER_FEATURE(TopPBase, "top_p_base", kFilter | Trait::kFromColumns);

DEVICE bool top_p_weighs_row() {
  return has<TopPBase>() && (parameters<TopPBase>().top_p_base == MassBase::ROW || !(has<TopK>() | has<TopNSigma>()));
}

}  // namespace trt_sampler
