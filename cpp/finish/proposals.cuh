// Keeping what a draft was drawn from, and reading it again to verify the draft and to fit the drafter's scale.

// The list goes past the kept set, so that the fit can tell what a flatter scale would have kept.
DEVICE_CALL void write_proposal_list(const Launch& launch) {
  const int size = row().proposal.listed;
  const int listed = row().kept.sorted >= size ? size : min(sort_best(Strips::of(kAdjusted), size, kAnyFinite), size);
  if (threadIdx.x < listed) {
    const Key key = scratch().list[threadIdx.x];
    proposal_list(launch).ids[threadIdx.x] = id_of(key);
    proposal_list(launch).scaled[threadIdx.x] = row().softmax().scaled(value_of(key));
  }
  const int kept = listed_from(row().kept.floor, listed);
  if (threadIdx.x == 0) row().proposal.listed = listed, row().proposal.kept = kept;
}

// By one thread. A bad row drafts token 0, which is then verified strictly.
DEVICE void emit_draft(const Launch& launch, int token, bool is_bad) {
  Proposal proposal = row().proposal;
  proposal.token = is_bad ? 0 : token;
  if (is_bad) proposal.kind = DraftKind::SHARED, proposal.listed = 0;
  if (proposal.kind == DraftKind::TEMPERED) proposal.scale = row().inverse_temperature;
  if (row().plan.active && has_room_for_proposal(launch)) proposals_of(launch, row().slot)[row().depth] = proposal;
  write_for_entry(launch, Outputs::kLastToken, 0, proposal.token);
}

// The sum of min(weight * p, q) over the proposal, by each warp for itself. A lane gives q for its two tokens.
DEVICE float overlap_with_target(float2 q, float weight = 1) {
  static_assert(kProposalSize == 2 * 32);
  const float2 p = reinterpret_cast<const float2*>(scratch().drafts.target)[lane()];
  return Sum::in_warp(fminf(weight * p.x, q.x) + fminf(weight * p.y, q.y));
}

DEVICE float2 normalized(float2 weights) {
  const float total = Sum::in_warp(weights.x + weights.y);
  return {weights.x / total, weights.y / total};
}

// By a warp: what top-p keeps of these weights, which are in order.
DEVICE float2 within_top_p(float2 weights) {
  const Mass first = to_mass(weights.x), mine = first + to_mass(weights.y), through = warp_inclusive_sum(mine);
  const Mass target = parameters<TopP>().target(__shfl_sync(kAllLanes, through, 31));
  return {through - mine < target ? weights.x : 0, through - mine + first < target ? weights.y : 0};
}

// Puts the proposal's distribution in `row()`, and the target's probabilities of its tokens in the scratch. Each warp
// then moves one scale's chance towards the overlap of the target with what that scale would have proposed.
DEVICE_CALL void read_proposal_and_learn(const Launch& launch) {
  constexpr int kMemory = 256;  // about how many drafts of one depth the fit remembers
  const Proposal proposal = row().proposal;
  const ProposalList& list = proposal_list(launch);
  ScaleFit& fit = scale_fit(launch);
  const float chance_at_draw = __ldcg(fit.chances_at_draw + warp());
  const float2 scaled = __ldcg(reinterpret_cast<const float2*>(list.scaled) + lane());
  const auto weights = [&](float factor, int count) {
    return float2{2 * lane() < count ? __expf(factor * scaled.x) : 0,
                  2 * lane() + 1 < count ? __expf(factor * scaled.y) : 0};
  };
  if (threadIdx.x < kProposalSize) {
    const int id = threadIdx.x < proposal.listed ? __ldcg(list.ids + threadIdx.x) : -1;
    const float value = value_at(kAdjusted, id);
    row().proposed_ids[threadIdx.x] = id;
    scratch().drafts.target[threadIdx.x] =
        row().kept.holds(make_key(value, id)) ? row().softmax().weight(value) / from_mass(row().kept.mass) : 0;
  }
  if (is_warp(kWarps - 1))
    reinterpret_cast<float2*>(row().proposed_probs)[lane()] = normalized(weights(1, proposal.kept));
  const float2 other = weights(scale_at(warp()) / proposal.scale, proposal.listed);
  const float2 q = normalized(has<TopP>() ? within_top_p(other) : other);
  __syncthreads();
  const float step = (overlap_with_target(q) * ScaleFit::kCertain - chance_at_draw) / max(kMemory, launch.batch.size);
  if (lane() == 0) atomicAdd(reinterpret_cast<u64*>(fit.chances + warp()), __float2ll_rn(step));
}
