// Planning the draw of a draft, and finding the proposals that a chain's drafts were drawn from.

// Whether the row's token has to be that of plain decoding.
DEVICE bool must_repeat(const Launch& launch) {
  return row().header.must_repeat || has<Watermark>() || !verifies_by_probability(launch);
}

// By a warp. An engine's draft follows the slot's latest ones.
DEVICE void trace_proposals(const Launch& launch) {
  const u32 depth = row().header.draft_depth;
  const bool is_due = depth < max_drafts(launch) && row().header.length > row().header.prefill_length;
#pragma unroll 1
  for (u32 at = lane(); is_due && at < depth; at += 32)
    row().path[at] = __ldcg(&proposals_of(launch, row().slot)[at].token);
  if (lane() == 0) row().depth = is_due ? static_cast<int>(depth) : -1;
  __syncwarp();
}

// By a warp. A scale has to beat 1 by a little.
DEVICE float fitted_scale(const Launch& launch) {
  Key best = 0;
  if (lane() < kScales) {
    ScaleFit& fit = scale_fit(launch);
    const i64 chance = __ldcg(fit.chances + lane());
    fit.chances_at_draw[lane()] = chance;
    best = make_key(chance / ScaleFit::kCertain + (lane() == kUnitScale ? 0x1p-9f : 0), lane());
  }
  return scale_at(id_of(Max::in_warp(best)));
}

// By a warp: changes the row's settings into those that its draft is drawn under.
DEVICE void plan_proposal(const Launch& launch) {
  if (row().depth < 0) return;
  int kind = launch.drafts.kind;
  if (!has<Temperature>() || (kind == DraftKind::FITTED && !has_room_for_proposal(launch))) kind = DraftKind::SHARED;
  const float scale = kind == DraftKind::FITTED ? fitted_scale(launch) : 1;
  __syncwarp();  // the flags have been read
  if (lane()) return;
  Flags& flags = row().header.flags;
  const int size = kind != DraftKind::FITTED ? 0 : has<TopK>() ? min(top_k(), kProposalSize) : kProposalSize;
  flags &= ~(kFlag<Processors> | kFlag<Scores>);  // a draft is only a guess
  if (launch.drafts.kind >= DraftKind::TEMPERED)
    flags &= kFlag<Beams> | kFlag<Temperature> | (kind == DraftKind::FILTERED ? kFlag<TopK> | kFlag<TopP> : 0);
  if (size) {
    flags |= kFlag<TopK>, parameters<TopK>().top_k = size, parameters<Temperature>().temperature /= scale;
    if (must_repeat(launch)) kind = DraftKind::SHARED;
  }
  if (kind != DraftKind::SHARED) row().purpose = row().at_depth(Purpose::DRAFT);
  row().proposal = {tag_at(row().depth), 0, scale, u8(kind), u8(size)};
}

// By a warp, for a chain: reads this node's proposal, and counts the leading nodes that have a list. The last of those
// counts even if the caller has dropped or replaced its draft. That choice may have depended on the draft, so passing
// over it would bias the output.
DEVICE void find_proposals(const Launch& launch) {
  const Proposal* proposals = proposals_of(launch, row().slot);
  const u32 count = min(row().num_active, max_drafts(launch));
  u32 end = count;
#pragma unroll 1
  for (u32 node = lane(); node < count; node += 32) {
    const int4 regs = __ldcg(reinterpret_cast<const int4*>(proposals + node));
    const Proposal& proposal = reinterpret_cast<const Proposal&>(regs);
    const bool is_live = proposal.tag == tag_at(node), is_alike = proposal.kind == __ldcg(&proposals->kind);
    if (is_live && node == row().node) row().proposal = proposal;
    if (proposal.token != row().drafts[node + 1]) end = min(end, node + 1);
    if (!is_live || !is_alike || !proposal.listed) end = min(end, node);
  }
  end = __reduce_min_sync(kAllLanes, end);
  __syncwarp();
  if (lane()) return;
  row().num_proposed = end;
  if (row().node >= end) row().proposal.listed = 0;
}
