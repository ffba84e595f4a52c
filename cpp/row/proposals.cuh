// What the workspace keeps from a draft's launch for its verification, and for the fit of the drafter's scale.
// trt_sampler/backends/reference/proposals.py is the specification.

// What the drafter's logits may be multiplied by: a scale for each warp. The last one is as good as a greedy draft.
constexpr int kScales = kWarps, kUnitScale = 6;
DEVICE float scale_at(int index) { return index == kScales - 1 ? 256 : exp2f((index - kUnitScale) * 0.25f); }

// For one depth, the chance that a draft would stand under each scale. Only verifying adds to `chances`, in integers,
// and only drafting reads them. So no order of the blocks can change the fit, and every rank finds the same.
struct ScaleFit {
  static constexpr float kCertain = 0x1p32f;
  i64 chances[kScales], chances_at_draw[kScales];
};

// A proposal's tokens, best first, and their scaled logits over the temperature, less the best.
struct ProposalList {
  int ids[kProposalSize];
  float scaled[kProposalSize];
};

DEVICE int max_drafts(const Launch& launch) { return launch.workspace.max_nodes - 1; }

// A slot's, by depth.
DEVICE Proposal* proposals_of(const Launch& launch, int slot) {
  return reinterpret_cast<Proposal*>(launch.workspace.memory + launch.workspace.proposals_at) +
         static_cast<i64>(slot) * max_drafts(launch);
}

// These two are for the row's slot and depth.
DEVICE ProposalList& proposal_list(const Launch& launch) {
  const i64 index = static_cast<i64>(row().slot) * max_drafts(launch) + row().depth;
  return reinterpret_cast<ProposalList*>(launch.workspace.memory + launch.workspace.lists_at)[index];
}
DEVICE ScaleFit& scale_fit(const Launch& launch) {
  return reinterpret_cast<ScaleFit*>(launch.workspace.memory + launch.workspace.fits_at)[row().depth];
}

DEVICE bool has_room_for_proposal(const Launch& launch) {
  return launch.drafts.keeps_proposals && row().depth < max_drafts(launch);
}

// Tells the row's proposal at this depth from a stale one, of another request or position.
DEVICE u32 tag_at(int depth) {
  const Header& header = row().header;
  return ((header.seed + header.sample) * 0x9E3779B97F4A7C15ull >> 32) + header.length + depth;
}
