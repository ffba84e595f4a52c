// The acceptance rules other than the strict one. trt_sampler/backends/reference/verify.py is the specification.
//
// Each node decides from the target's kept set and the draft's probability at those tokens: it takes the draft, or
// draws from the residual. Commit then follows the tokens, as it does under the strict rule.

// The distribution that the next draft was drawn from: its proposal, or else a dense row of the caller's.
struct DraftDistribution {
  Softmax softmax;  // of a row of logits
  float factor;

  DEVICE float operator()(int id) const {
    if (row().proposal.listed) {
      float found = 0;
#pragma unroll 8
      for (int index = 0; index < kProposalSize; ++index)
        if (row().proposed_ids[index] == id) found = row().proposed_probs[index];
      return found;
    }
    const Launch& launch = shared_launch();
    const Drafts& drafts = launch.drafts;
    if (!row().span.holds(id)) return 0;
    const u32 column = drafts.columns ? __ldg(drafts.columns + id) : id;
    if (column >= drafts.width ||
        (launch.overrides.bitmask && !(__ldg(grammar_bitmask(launch) + id / 32) >> id % 32 & 1)))
      return 0;
    const float value = load_float(row().draft_row, drafts.dtype, column);
    return factor * (drafts.rows_are_logits ? __expf(softmax.logprob(value)) : value);
  }
};

DEVICE_CALL float draft_probability(DraftDistribution q, int id) { return q(id); }

// Engines withdraw a draft that the grammar forbids, so those that arrive come from the part that it allows.
DEVICE_CALL float allowed_mass(const Launch& launch, DraftDistribution q) {
  const Drafts& drafts = launch.drafts;
  const u8* allowed = reinterpret_cast<const u8*>(grammar_bitmask(launch));
  float sum = 0;
#pragma unroll 1
  for (u32 first = threadIdx.x * kVector; first < row().span.end; first += kThreads * kVector) {
    if (!__ldg(allowed + first / kVector)) continue;
    if (!drafts.columns) prefetch(row().draft_row + (first + kThreads * kVector) * bytes_of(drafts.dtype));
#pragma unroll 1
    for (u32 id = first; id < first + kVector; ++id) sum += draft_probability(q, id);
  }
  return block_reduce<Sum>(sum);
}

DEVICE DraftDistribution draft_distribution(const Launch& launch) {
  DraftDistribution q{{}, 1};
  if (row().proposal.listed) return q;
  const Drafts& drafts = launch.drafts;
  if (drafts.rows_are_logits) {
    const float temperature = row().header.draft_temperature;
    const float scale = row().proposal.kind ? row().proposal.scale
                        : temperature > 0   ? __fdividef(1, temperature)
                                            : row().inverse_temperature;
    q.softmax = softmax_by_pass(row().draft_row, drafts.dtype, {0, u32(drafts.width)}, scale);
  }
  if (UNLIKELY(launch.overrides.bitmask)) q.factor /= allowed_mass(launch, q);
  return q;
}

// Whether a row of the caller's probabilities is a distribution, going by each thread's value among its first columns.
// Reading all of them would double the time of a step.
DEVICE bool is_distribution(float value, int width) {
  static_assert(kCheckedProbs == kThreads);
  const float excess = block_reduce<Sum>(value >= 0 ? value : NAN) - 1;
  return (width > kCheckedProbs ? excess : fabsf(excess)) <= kProbsTolerance;
}

// max(weight * p - q, 0), as a fraction of p. A q that is not a probability counts as 0.
struct Residual {
  DraftDistribution q;
  float weight;  // the block rule's chance of getting this far

  static DEVICE float p(float value) { return __fdividef(row().softmax().weight(value), from_mass(row().kept.mass)); }
  DEVICE float fraction(float value, float draft) const {
    return fmaxf(weight - (draft > 0 ? __fdividef(draft, p(value)) : 0), 0);
  }
  DEVICE float operator()(float value, int id) const { return __logf(fraction(value, q(id))); }
};

DEVICE bool passes(float chance) { return row().noise(row().at_depth(Purpose::ACCEPTANCE)).passes(chance); }

// p / q of the next draft. NaN for one that q could not have given.
DEVICE float draft_ratio(const DraftDistribution& distribution) {
  const float value = value_at(kAdjusted, row().next_draft), q = distribution(row().next_draft);
  if (!(q > 0 && q < INFINITY)) return NAN;
  return row().kept.holds(make_key(value, row().next_draft)) ? Residual::p(value) / q : 0;
}

DEVICE float weight_after(float weight, float ratio) { return fminf(weight > 0 ? weight * ratio : 0, 1); }

constexpr float kNeverCame = -1;

// Publishes this node's ratio, and returns the block rule's chance that the drafts before the node stand: NaN if the
// block ends before it. Blocks start in the order of their nodes, so those that it waits for are running. Only a slot
// that is in the batch twice can leave it waiting, and after a few seconds it then returns kNeverCame.
DEVICE_CALL float block_weight(const Launch& launch, float ratio) {
  volatile u32* ratios = ratios_of(launch, row().slot);  // each is its bits plus 1, until the commit clears it
  if (threadIdx.x == 0 && has_other_nodes()) ratios[row().node] = __float_as_uint(fabsf(ratio)) + 1;
  u32 bits = threadIdx.x >= row().node;
#pragma unroll 1
  for (int tries = 0; !bits && tries < 1 << 22; ++tries) bits = ratios[threadIdx.x];
  if (threadIdx.x < row().node) scratch().drafts.ratios[threadIdx.x] = __uint_as_float(bits - 1);
  if (!__syncthreads_and(bits)) return kNeverCame;
  float weight = 1;
#pragma unroll 1
  for (int node = 0; node < row().node; ++node) {
    if (isnan(scratch().drafts.ratios[node])) return NAN;
    weight = weight_after(weight, scratch().drafts.ratios[node]);
  }
  return weight;
}

// The chance that block verification may end at this node, which has a draft.
DEVICE float stop_chance(const Residual& residual) {
  if (row().node == 0 || !(residual.weight > 0)) return row().node == 0;
  float mass;
  if (row().proposal.listed) {
    const float2 q = reinterpret_cast<const float2*>(row().proposed_probs)[lane()];
    mass = residual.weight - overlap_with_target(q, residual.weight);
  } else {
    const auto term = [&](float value, int id) {
      const float weight = row().softmax().weight(value);
      return weight > 0 ? weight * residual.fraction(value, draft_probability(residual.q, id)) : 0;
    };
    mass = from_mass(sum_over<true>(row().kept.floor, row().kept.count, term)) / from_mass(row().kept.mass);
  }
  return mass > 0 ? mass / (mass + (1 - residual.weight)) : 0;
}

struct Verified {
  int token;
  bool can_stop;  // under the block rule
  int error;
};

// Rejection sampling and block verification, for any node of the chain.
DEVICE Verified verify_by_probability(const Launch& launch, int error) {
  const bool by_block = row().rule == Acceptance::BLOCK, has_distribution = row().has_distribution && !error;
  if (has_distribution && row().draft_row && !launch.drafts.columns && threadIdx.x < row().kept.count)
    prefetch(row().draft_row + id_of(scratch().list[threadIdx.x]) * bytes_of(launch.drafts.dtype));  // for a residual
  Residual residual{has_distribution ? draft_distribution(launch) : DraftDistribution{}, 1};
  const bool has_probs = has_distribution && row().draft_row && !launch.drafts.rows_are_logits;
  const float checked = has_probs && threadIdx.x < launch.drafts.width
                            ? load_float(row().draft_row, launch.drafts.dtype, threadIdx.x)
                            : 0;
  float ratio = has_distribution ? draft_ratio(residual.q) : NAN;
  if (has_probs && !is_distribution(checked, launch.drafts.width)) ratio = NAN;
  if (by_block) residual.weight = block_weight(launch, ratio);
  if (UNLIKELY(residual.weight == kNeverCame)) return {0, true, RowError::MISPLACED};
  if (isnan(ratio) || isnan(residual.weight))
    return {has_distribution ? race_in_kept(row().purpose) : row().token, by_block && passes(residual.weight), error};

  // The last node of a proposed block also tests whether all of it stands, so it needs no node after it.
  const bool closes = !by_block || row().node + 1 == row().num_proposed;
  const float stands = closes ? weight_after(residual.weight, ratio) : 0;
  if (passes(stands)) return {row().next_draft, by_block};
  if (by_block && !passes(stands + (1 - stands) * stop_chance(residual))) return {row().next_draft};
  const int token = race_in_kept(row().at_depth(Purpose::RESIDUAL), residual);
  // The residual is empty if p and q agree to within rounding.
  return {token >= 0 ? token : race_in_kept(row().at_depth(Purpose::RESIDUAL)), by_block};
}

// The lossy rule: a draft stands if it is among the best few, and close to the best.
DEVICE_CALL bool is_close_enough(const Launch& launch) {
  const float value = value_at(kAdjusted, row().next_draft);
  const Key key = make_key(value, row().next_draft);
  if (!(row().softmax().top - value <= launch.drafts.relaxed_margin) || !(row().plan.greedy || row().kept.holds(key)))
    return false;
  return count_reaching(Strips::of(kAdjusted), key + 1) < launch.drafts.relaxed_top_n;
}
