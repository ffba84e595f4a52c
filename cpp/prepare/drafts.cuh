// An entry's drafts: reading them, finding the nodes that they reach, and choosing the rule that verifies them.

// By a warp. Node j follows draft j - 1.
DEVICE void read_drafts(const Launch& launch, int entry) {
  const Drafts& drafts = launch.drafts;
#pragma unroll 1
  for (int node = 1 + lane(); node <= drafts.count; node += 32) {
    const i64 index = static_cast<i64>(entry) * drafts.count + node - 1;
    const int parent = drafts.parents ? drafts.parents[index] : node - 2;
    row().drafts[node] = drafts.ids[index];
    row().parents[node] = parent >= -1 && parent < node - 1 ? parent + 1 : -1;
  }
}

// The same for an engine, whose drafts are the input tokens of an entry's rows after the first. They form a chain,
// unless links give each row's first child and next sibling. A link that does not point onwards counts as none.
DEVICE void read_engine_drafts(const Launch& launch, int first_row, int num_rows) {
  const Engine& engine = launch.engine;
#pragma unroll 1
  for (int node = 1 + lane(); node <= launch.drafts.count; node += 32) {
    const i64* indices = engine.input_indices;
    const u64 index = node >= num_rows ? ~0ull : indices ? indices[first_row + node] : first_row + node;
    row().drafts[node] = index < engine.num_inputs ? index_at(launch.drafts.ids, index, engine.inputs_are_wide) : -1;
    row().parents[node] = engine.first_children ? -1 : node - 1;
  }
  __syncwarp();
#pragma unroll 1
  for (int node = lane(); engine.first_children && node < num_rows; node += 32) {
#pragma unroll 1
    for (i64 before = node, child = engine.first_children[first_row + node]; child > before && child < num_rows;
         before = child, child = engine.next_siblings[first_row + child])
      row().parents[child] = node;
  }
}

// How many tokens the entry may emit. Drafts that an engine sends before the end of a prefill are placeholders.
DEVICE int room_for_tokens(const Launch& launch) {
  const Header& header = row().header;
  if (is_engine(launch)) return header.length > header.prefill_length ? kMaxNodes : 1;
  return proposes(launch) ? kMaxNodes : header.max_length - header.length;
}

// The distribution of the draft after `node`, or null.
DEVICE const char* find_draft_row(const Launch& launch, int node) {
  const int entry = is_engine(launch) ? row().slot : row().entry;  // an engine keeps them by slot
  const char* rows = launch.drafts.rows;
  if (launch.drafts.addresses) {
    rows = reinterpret_cast<const char*>(launch.drafts.addresses[2 * entry]);
    if (node >= launch.drafts.addresses[2 * entry + 1]) return nullptr;
  }
  return rows
             ? rows + (entry * launch.drafts.entry_stride + node * launch.drafts.stride) * bytes_of(launch.drafts.dtype)
             : nullptr;
}

// Finds the nodes that can be reached, and the path to this one, by a warp. A node is out of reach behind a draft that
// is no token, and where no token could follow it.
DEVICE void trace_drafts(const Launch& launch) {
  const int own_node = proposes(launch) ? launch.drafts.count : row().node;
  const int room = room_for_tokens(launch);
  int num_active = 0;
  bool is_chain = true;
#pragma unroll 1
  for (int node = lane(); node <= launch.drafts.count; node += 32) {
    int depth = 0, other = node;
#pragma unroll 1
    for (; other > 0 && static_cast<u32>(row().drafts[other]) < launch.table.vocab_size; other = row().parents[other])
      ++depth;
    if (other || (node && depth >= room)) depth = -1;
    row().depths[node] = depth;
    num_active += depth >= 0, is_chain &= !node || row().parents[node] == node - 1;
    if (node != own_node) continue;
    row().depth = depth;
#pragma unroll 1
    for (other = node; depth > 0; other = row().parents[other]) row().path[--depth] = row().drafts[other];
  }
  num_active = Sum::in_warp(static_cast<u32>(num_active)), is_chain = __all_sync(kAllLanes, is_chain);
  if (lane() == 0 && !proposes(launch)) row().num_active = num_active, row().is_chain = is_chain;
  __syncwarp();
}

// By one thread: settles the rule of this node of a chain, and what it verifies by it.
DEVICE void plan_verification(const Launch& launch) {
  const Proposal& proposal = row().proposal;
  if (row().num_proposed) {  // the other nodes are strict, and so are drafts that share the target's noise
    if (proposal.listed && proposal.kind == DraftKind::FITTED && !must_repeat(launch))
      row().rule = Acceptance::BLOCK, row().next_draft = proposal.token,
      row().has_draft = row().has_distribution = true;
    return;
  }
  const bool by_probability = verifies_by_probability(launch);
  if (!has_other_nodes() || (by_probability && (!has<Temperature>() || has<Watermark>() || !find_draft_row(launch, 0))))
    return;
  row().rule = launch.drafts.acceptance;
  if (row().node + 1 == row().num_active) return;
  // The caller's row counts unless the draft is known to come from another distribution.
  const bool suits = !proposal.kind || proposal.kind == DraftKind::TEMPERED ||
                     (proposal.kind == DraftKind::FILTERED && !launch.drafts.rows_are_logits);
  const char* draft_row = by_probability && suits ? find_draft_row(launch, row().node) : nullptr;
  row().draft_row = draft_row, row().next_draft = row().drafts[row().node + 1], row().has_distribution = draft_row;
  row().has_draft = draft_row || launch.drafts.acceptance == Acceptance::RELAXED;
}

// By a warp, while the row streams: what its verification will read first.
DEVICE void prefetch_distribution(const Launch& launch) {
  constexpr int kLine = 128;
  const Drafts& drafts = launch.drafts;
  if (row().proposal.listed && lane() < sizeof(ProposalList) / kLine)
    prefetch(reinterpret_cast<const char*>(&proposal_list(launch)) + lane() * kLine);
  const int column = lane() ? (lane() - 1) * (kCheckedProbs / 16) : drafts.columns ? 0 : row().next_draft;
  if (row().draft_row && lane() <= 16 && column < drafts.width)
    prefetch(row().draft_row + column * bytes_of(drafts.dtype));
}
