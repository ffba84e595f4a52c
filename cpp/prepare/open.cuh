// Opening a row: warp 0 finds its logits, reads its header and parameters and has it planned, in three steps between
// which the block starts on other things.

// What every thread can know without the header, and so can start loading by.
struct Location {
  int place, entry, node, logits_row;  // the row is -1 if there is none
  const char* logits;
  Span span;
  int first_row, num_rows;  // of an engine's entry

  static DEVICE Location of(const Launch& launch, u32 place) {
    const int nodes = launch.batch.nodes, entry = nodes == 1 ? place : place / nodes;
    return {int(place),
            entry,
            int(place) - entry * nodes,
            int(place),
            launch.logits.data + place * launch.logits.stride,
            {u32(launch.logits.first_id), u32(launch.logits.end_id)},
            entry * nodes,
            nodes};
  }

  // For a launch that says where each entry's rows are. An engine's end where the next entry's begin.
  DEVICE void look_up_logits(const Launch& launch) {
    first_row = __ldg(launch.logits.first_rows + entry);
    const int all = launch.logits.num_rows;
    const int end = is_engine(launch) ? __ldg(launch.logits.first_rows + entry + 1) : all;
    num_rows = first_row >= 0 && first_row < end && end <= all ? end - first_row : 0;
    logits_row = node < num_rows ? first_row + node : -1;
    logits = launch.logits.data + logits_row * launch.logits.stride;
  }
};

// A warp for each line of the constant cache, so that their misses overlap. Warp 0 takes no part.
DEVICE void copy_launch(const Launch& launch) {
  static_assert(sizeof(Launch) % 8 == 0 && sizeof(Launch) <= 64 * (kWarps - 1));
  const u32 index = (warp() - 1) * 8 + lane();
  if (lane() < 8 && index < sizeof(Launch) / 8)
    reinterpret_cast<u64*>(&shared_memory->launch)[index] = reinterpret_cast<const u64*>(&launch)[index];
}

// The kernel before may yet write the slots, so one read while it runs is only a guess. But a right guess lets the
// header be fetched together with the true slot, and not after it.
struct Guess {
  int slot;
  int* record;  // null for what is no slot

  static DEVICE Guess of(const Launch& launch, int slot) {
    return {slot, is_slot(launch, slot) ? record_of(launch, slot) : nullptr};
  }
};

// A lane's part of a record's header and parameters, or of zeros.
struct Parts {
  static constexpr int kCount = (kParametersEnd + sizeof(uint4) - 1) / sizeof(uint4);
  static_assert(kCount > 32 && kCount <= 64);
  uint4 first, second;

  static DEVICE Parts of(const int* record) {
    const uint4* own = reinterpret_cast<const uint4*>(record) + lane();
    return {record ? __ldcg(own) : uint4{}, (record != nullptr) & (32 + lane() < kCount) ? __ldcg(own + 32) : uint4{}};
  }
  DEVICE void store() const {
    uint4* own = reinterpret_cast<uint4*>(&row()) + lane();
    own[0] = first;
    if (32 + lane() < kCount) own[32] = second;
  }
};

// This can run while the kernel before still does.
DEVICE Guess prepare_row(const Launch& launch, const Location& at) {
  const int slot = has_tensor_params(launch) ? -1 : __ldcv(launch.batch.slots + at.entry);
  constexpr int kCopied = offsetof(Row, logits), kCleared = offsetof(Row, drafts);
  static_assert(kCleared - kCopied <= 32 * sizeof(uint4));
  if (has_tensor_params(launch)) Parts{}.store();
  if (lane() < (kCleared - kCopied) / sizeof(uint4)) reinterpret_cast<uint4*>(&row().logits)[lane()] = {};
  __syncwarp();
  if (lane() == 0) {
    row().tables = sized_memory(), row().span = at.span, row().dtype = launch.logits.dtype,
    row().num_chunks = Tables::chunks_of(launch.table.vocab_size);
    row().entry = at.entry, row().node = at.node, row().place = at.place;
  }
  const Guess guess = Guess::of(launch, slot);
  if ((guess.record != nullptr) & (2 * lane() < Parts::kCount)) prefetch(guess.record + 8 * lane());
  return guess;
}

// By one thread, while the header is on its way.
DEVICE void note_location(const Launch& launch, const Location& at) {
  row().logits = at.logits, row().logits_row = at.logits_row;
  if (launch.overrides.bitmask) row().bitmask = grammar_bitmask(launch);
  if (UNLIKELY(launch.workspace.tables_in_lease)) take_lease(launch), row().tables = row().lease;
}

DEVICE void read_row_from_record(const Launch& launch, const Location& at, Guess guess) {
  Parts copy = Parts::of(guess.record);
  const int slot = __ldcg(launch.batch.slots + at.entry);
  if (lane() == 0) note_location(launch, at);
  read_drafts(launch, at.entry);
  if (UNLIKELY(slot != guess.slot)) guess = Guess::of(launch, slot), copy = Parts::of(guess.record);
  copy.store();
  if (lane() == 0) row().slot = slot, row().record = row().origin = guess.record;
  __syncwarp();
}

DEVICE void read_row_from_columns(const Launch& launch, const FieldSources& columns, const Location& at) {
  const int* slots = launch.batch.slots;
  const int slot = slots ? index_at(slots, at.entry, launch.engine.slots_are_wide) : at.entry;
  if (lane() == 0) note_location(launch, at);
  if (launch.drafts.count) read_engine_drafts(launch, at.first_row, at.num_rows);
  Flags extras = 0;
  if (UNLIKELY(launch.table.records) && !is_mode<Mode::STATELESS>(launch) && is_slot(launch, slot)) {
    const Parts copy = Parts::of(record_of(launch, slot));
    copy.store(), extras = __shfl_sync(kAllLanes, Flags{copy.first.y} << 32 | copy.first.x, 0);  // lane 0 has them
    if (lane() == 0) row().origin = record_of(launch, slot);
    __syncwarp();
  }
  if (launch.drafts.keeps_proposals) prefetch(proposals_of(launch, slot));
  if (is_slot(launch, slot)) read_columns(columns, at.entry, slot, extras);
  if (lane() == 0) {
    row().slot = slot, row().num_rows = at.num_rows;
    Header& header = row().header;  // an engine's length counts the drafts
    header.length += launch.engine.length_bias - (max(at.num_rows, 1) - 1) - header.draft_depth;
    if (header.tokens.at && static_cast<u32>(header.length) > header.tokens_width) row().error = RowError::OUT_OF_RANGE;
    settle_columns(launch, extras);
  }
  __syncwarp();
}

// A barrier must follow.
DEVICE void settle_row(const Launch& launch) {
  if (has_fast_plan(launch)) {
    if (lane() == 0) plan_row<true>(launch);
    return;
  }
  __syncwarp();  // the header has been read, and may now be changed
  if (!is_slot(launch, row().slot)) return;
  const bool has_drafts = !launch.route.is_plain && launch.drafts.count | launch.drafts.keeps_proposals;
  if (has_drafts) is_mode<Mode::ENGINE_PROPOSE>(launch) ? trace_proposals(launch) : trace_drafts(launch);
  if (!launch.route.is_plain && proposes(launch)) {
    plan_proposal(launch);
  } else if (has_drafts && launch.drafts.keeps_proposals && row().is_chain && verifies(launch) && has<Temperature>()) {
    find_proposals(launch);
  }
  if (has_drafts) __syncwarp();  // the lanes have read what the plan changes
  if (lane() == 0) plan_row<false>(launch);
  if (!has_drafts) return;
  __syncwarp();
  if (verifies(launch) && (row().draft_row || row().proposal.listed)) prefetch_distribution(launch);
}
