// The acceptance rules other than the strict one. trt_sampler/backends/reference/verify.py is the specification.
//
// Each node decides alone, from the target's kept set and the draft's probability at those tokens: it takes the
// draft, or draws from the residual. Commit then follows the tokens, as it does under the strict rule.
#pragma once

#include "select/race.cuh"

namespace trt_sampler {

// The distribution that the next draft was drawn from.
struct DraftDistribution {
  const int* columns;
  int dtype, width;
  bool from_logits;
  Softmax softmax;

  static DEVICE DraftDistribution of_row(const Launch& launch) {
    DraftDistribution q{launch.drafts.columns, launch.drafts.dtype, launch.drafts.width,
                        launch.drafts.rows_are_logits != 0};
    if (q.from_logits)
      q.softmax = softmax_by_pass(row().draft_row, q.dtype, {0, u32(q.width)}, row().inverse_temperature);
    return q;
  }

  DEVICE float operator()(int id) const {
    const int column = columns && row().span.holds(id) ? __ldg(columns + id) : id;
    if (column < 0 || column >= width) return 0;
    const float value = load_float(row().draft_row, dtype, column);
    return from_logits ? __expf(softmax.logprob(value)) : value;
  }

  // Starts the loads that a residual over a short kept set will wait for.
  DEVICE void prefetch_kept() const {
    if (columns || threadIdx.x >= row().kept.count) return;
    const u32 id = id_of(scratch().list[threadIdx.x]);
    if (id < width) prefetch(row().draft_row + id * bytes_of(dtype));
  }
};

// max(weight * p - q, 0), as a fraction of p. A q that is not a probability counts as 0.
struct Residual {
  DraftDistribution q;
  Softmax softmax;
  float total, weight;  // the kept tokens' weight; the block rule's chance of getting this far

  DEVICE float p(float value) const { return __fdividef(softmax.weight(value), total); }
  DEVICE float fraction(float value, int id) const {
    const float draft = q(id);
    return fmaxf(weight - (draft > 0 ? __fdividef(draft, p(value)) : 0), 0);
  }
  DEVICE float operator()(float value, int id) const { return __logf(fraction(value, id)); }
};

DEVICE bool passes(float chance) { return row().noise(row().at_depth(Purpose::ACCEPTANCE)).passes(chance); }

// p / q of the next draft. NaN without one, or with one that q could not have given.
DEVICE float draft_ratio(const Residual& residual) {
  const float q = residual.q(row().next_draft);
  const float value = UNLIKELY(is_adjusted()) ? value_at(kAdjusted, row().next_draft) : Reader(kRaw)[row().next_draft];
  if (!(q > 0 && q < INFINITY)) return NAN;
  return row().kept.holds(make_key(value, row().next_draft)) ? residual.p(value) / q : 0;
}

// Block verification's chance that the drafts up to this node are kept; NaN if the draft ends before it.
DEVICE float block_weight(const Launch& launch) {
  float weight = 1;
#pragma unroll 1
  for (int node = 0; node < row().node; ++node) {
    const float ratio = ratios_of(launch, row().slot)[node];
    if (isnan(ratio)) return NAN;
    weight = fminf(weight > 0 ? weight * ratio : 0, 1);
  }
  return weight;
}

// Whether block verification may end here, for a node that verifies no draft.
DEVICE bool can_stop_without_draft(const Launch& launch) { return row().node == 0 || passes(block_weight(launch)); }

DEVICE int draw_residual(const Residual& residual) {
  const int token = race_in_kept(row().at_depth(Purpose::RESIDUAL), residual);
  // Empty if p and q agree to within rounding, or if q is no distribution.
  return token >= 0 ? token : race_in_kept(row().at_depth(Purpose::RESIDUAL));
}

// Whether block verification may end at this node, which has a draft.
DEVICE_CALL bool can_stop_before_draft(Residual residual) {
  if (row().node == 0 || !(residual.weight > 0)) return row().node == 0;
  const Mass left = sum_kept(
      [&](float value, int id) { return to_mass(residual.softmax.weight(value) * residual.fraction(value, id)); });
  const float mass = from_mass(left) / residual.total;
  return left && passes(mass / (mass + (1 - residual.weight)));
}

struct Verified {
  int token;
  bool can_stop;
  int error;
};

// Rejection sampling and block verification, for a node with a draft and its kept set. Weighing stops at the ratio.
DEVICE Verified verify_by_probability(const Launch& launch) {
  Residual residual{DraftDistribution::of_row(launch), row().softmax(), from_mass(row().kept.mass), 1};
  const bool by_block = row().rule == Acceptance::BLOCK;
  if (!by_block) residual.q.prefetch_kept();
  const float ratio = draft_ratio(residual);
  if (weighs(launch)) {
    if (threadIdx.x == 0) ratios_of(launch, row().slot)[row().node] = ratio;
    return {};
  }
  if (isnan(ratio)) return {race_in_kept(row().purpose), by_block && can_stop_without_draft(launch)};
  if (by_block) residual.weight = block_weight(launch);
  const bool rejects = by_block ? can_stop_before_draft(residual) : !passes(ratio);
  return {rejects ? draw_residual(residual) : row().next_draft, rejects};
}

// The lossy rule: a draft stands if it is among the best few, and close to the best.
DEVICE_CALL bool is_close_enough(const Launch& launch) {
  const float value = value_at(kAdjusted, row().next_draft);
  const Key key = make_key(value, row().next_draft);
  if (!(row().softmax().top - value <= launch.drafts.relaxed_margin) || !(row().plan.greedy || row().kept.holds(key)))
    return false;
  return count_reaching(Strips::of(kAdjusted), key + 1) < launch.drafts.relaxed_top_n;
}

}  // namespace trt_sampler
