// The acceptance rules other than the strict one. trt_sampler/ops/reference/verify.py is the specification.
//
// Each node decides alone, from the target's kept set and the draft's probability at those tokens: it takes the
// draft, or draws from the residual. Commit then follows the tokens, as it does under the strict rule.
#pragma once

#include "race.cuh"

namespace trt_sampler {

// The distribution that the next draft was drawn from.
struct DraftDistribution {
  const int* columns;
  int dtype, width;
  bool from_logits;
  Softmax softmax;

  static DEVICE DraftDistribution of_row(const Launch& launch) {
    DraftDistribution q{launch.draft_columns, launch.draft_dtype, launch.draft_width,
                        launch.draft_rows_are_logits != 0};
    if (q.from_logits) q.softmax = softmax_by_pass(row.draft_row, q.dtype, {0, q.width}, row.inverse_temperature);
    return q;
  }

  DEVICE float operator()(int id) const {
    const int column = columns && row.span.holds(id) ? __ldg(columns + id) : id;
    if (column < 0 || column >= width) return 0;
    const float value = load_float(row.draft_row, dtype, column);
    return from_logits ? __expf(softmax.logprob(value)) : value;
  }
};

// max(weight * p - q, 0), as a fraction of p. A q that is not a probability counts as 0.
struct Residual {
  DraftDistribution q;
  Softmax softmax;
  float total, weight;  // the kept tokens' weight; the block rule's chance of getting this far

  DEVICE float p(float value) const { return softmax.weight(value) / total; }
  DEVICE float fraction(float value, int id) const {
    const float draft = q(id);
    return fmaxf(weight - (draft > 0 ? draft / p(value) : 0), 0);
  }
  DEVICE float operator()(float value, int id) const { return __logf(fraction(value, id)); }
};

DEVICE Noise noise_for(int purpose) {
  Noise noise = row.noise;
  noise.purpose = purpose | row.depth << 8;
  return noise;
}

DEVICE bool passes(float chance) {
  return (noise_for(Purpose::ACCEPTANCE).hash(0).x + 0.5) * 0x1p-32 < chance;  // in double: never 0 or 1
}

// p / q of the next draft. NaN without one, or with one that q could not have given.
DEVICE float draft_ratio(const Residual& residual, const Kept& kept) {
  const float q = residual.q(row.next_draft), value = value_at(kAdjusted, row.next_draft);
  if (!(q > 0 && q < INFINITY)) return NAN;
  return kept.holds(make_key(value, row.next_draft)) ? residual.p(value) / q : 0;
}

// Block verification's chance that the drafts up to this node are kept; NaN if the draft ends before it.
DEVICE float block_weight(const Launch& launch) {
  float weight = 1;
  for (int node = 0; node < row.node; ++node) {
    const float ratio = ratios_of(launch, row.slot)[node];
    if (isnan(ratio)) return NAN;
    weight = fminf(weight > 0 ? weight * ratio : 0, 1);
  }
  return weight;
}

// Whether block verification may end here, for a node that verifies no draft.
DEVICE bool can_stop_without_draft(const Launch& launch) { return row.node == 0 || passes(block_weight(launch)); }

DEVICE_CALL int draw_residual(Strips strips, Kept kept, Residual residual) {
  const Noise noise = noise_for(Purpose::RESIDUAL);
  const int token = race(strips, kept, residual.softmax, noise, residual);
  // Empty if p and q agree to within rounding, or if q is no distribution.
  return token >= 0 ? token : race(strips, kept, residual.softmax, noise, NoHandicap{});
}

struct Verified {
  Kept kept;
  int token;
  bool can_stop;
};

// Rejection sampling and block verification, for a node with a draft. Mode::WEIGH stops at the ratio.
DEVICE_CALL Verified verify_by_probability(const Launch& launch, Strips strips, Softmax softmax) {
  const DraftDistribution q = DraftDistribution::of_row(launch);
  const Kept kept = find_kept(strips, softmax);
  Residual residual{q, softmax, from_mass(kept.mass), 1};
  const float ratio = draft_ratio(residual, kept);
  const bool by_block = row.rule == Acceptance::BLOCK;
  if (launch.mode == Mode::WEIGH) {
    if (threadIdx.x == 0) ratios_of(launch, row.slot)[row.node] = ratio;
    return {};
  }
  if (isnan(ratio))
    return {kept, race(strips, kept, softmax, row.noise, NoHandicap{}), by_block && can_stop_without_draft(launch)};

  bool rejects = !by_block && !passes(ratio);
  if (by_block) {
    residual.weight = block_weight(launch);
    rejects = row.node == 0;
    if (!rejects && residual.weight > 0) {
      const Mass left = sum_kept(strips, kept, [&](float value, int id) {
        return to_mass(softmax.weight(value) * residual.fraction(value, id));
      });
      const float mass = from_mass(left) / residual.total;
      rejects = left && passes(mass / (mass + (1 - residual.weight)));
    }
  }
  return {kept, rejects ? draw_residual(strips, kept, residual) : row.next_draft, rejects};
}

// The lossy rule: a draft stands if it is among the best few, and close to the best.
DEVICE_CALL bool is_close_enough(const Launch& launch, Strips strips, Kept kept) {
  const float value = value_at(kAdjusted, row.next_draft);
  const Key key = make_key(value, row.next_draft);
  if (!(unordered(strips.top) - value <= launch.relaxed_margin) || !(row.greedy || kept.holds(key))) return false;
  return count_reaching(strips, key + 1) < launch.relaxed_top_n;
}

}  // namespace trt_sampler
