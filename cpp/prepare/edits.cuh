// Bias, penalties and bans: the few tokens that they touch, and each one's final logit.
//
// Idea:      mark the touched tokens in a bitmap. Counting bits then gives each a dense index, which serves as a
//            perfect hash for counting the history, and later for finding a token's value.
// Invariant: all of it is derived from the slot's tokens in each step, so drafts and beams need nothing more.
// Cost:      two walks over what the features touch, and one scattered read for each distinct token. Where they only
//            ban tokens, the bitmap says it all, and one walk is enough.

// Touches each token once for each reason that it has to be edited. A barrier must follow.
DEVICE_CALL void touch_edits(Touch::Pass pass) {
  for_each_feature<Trait::kEdits>(row().header.flags, [&](const auto& feature, Flags) { feature.mark(Touch{pass}); });
}

// An edit's final value, from its logit and bias. It holds a copy of the parameters, so that they stay in registers.
struct EditValue {
  struct alignas(8) {
    Header header;
    char parameters[kParametersEnd - sizeof(Header)];
  } copy;
  bool masks = has_masks();

  DEVICE EditValue() : copy(reinterpret_cast<const decltype(copy)&>(row())) {}

  DEVICE float operator()(u32 level_and_id, float value, u32 tally, float bias = 0) {
    const u32 id = level_and_id & kIdMask;
    const bool biases_last = parameters<Penalties>(&copy).penalties_first;
    if (!biases_last) value += bias;
    for_each_feature<Trait::kPenalizes>(
        copy.header.flags, [&](const auto& feature, Flags) { value = feature.penalize(id, value, tally); }, &copy);
    if (biases_last) value += bias;
    if (!(value < INFINITY)) atomicMax(&row().error, RowError::ADJUSTED_NOT_FINITE);
    if (level_and_id != id) value = parameters<Dry>().at_level(value, level_and_id >> kIdBits);
    return tally & kBanned || (masks && is_masked(id)) ? -INFINITY : value;
  }
};

// Gives each group of four strips its run of indices, in no particular order. Returns how many edits there are.
DEVICE int index_edits(Tables tables) {
  const auto count = [](uint4 bits) { return __popc(bits.x) + __popc(bits.y) + __popc(bits.z) + __popc(bits.w); };
  const uint4* groups = reinterpret_cast<const uint4*>(tables.edited());
  const u32 num_groups = tables.chunks * kStripsPerChunk / 4;
#pragma unroll 1
  for (u32 first = warp() * 64; first < num_groups; first += 2 * kThreads) {
    const u32 group = first + 2 * lane();
    const bool exists = group < num_groups;
    const int even = exists ? count(groups[group]) : 0, odd = exists ? count(groups[group + 1]) : 0;
    const int through = warp_inclusive_sum(static_cast<u32>(even + odd));
    const u32 end = through + __shfl_sync(kAllLanes, lane() == 31 ? atomicAdd(&row().num_edits, through) : 0, 31);
    if (exists) reinterpret_cast<uint2*>(tables.first_edit())[group / 2] = {end - odd - even, end - odd};
  }
  __syncthreads();
  return row().num_edits;
}

// Puts each edit's id in its place.
DEVICE void name_edits(Tables tables) {
  float* values = row().edit_values;
  FOR_BLOCK (group, tables.chunks * kStripsPerChunk / 4) {
    const ulonglong2 pair = reinterpret_cast<const ulonglong2*>(tables.edited())[group];
    u32 index = tables.first_edit()[group];
    FOR_UNROLLED (half, 2) {
#pragma unroll 1
      for (u64 bits = half ? pair.y : pair.x; bits; bits &= bits - 1)
        values[index++] = __uint_as_float((2 * group + half) * 64 + __ffsll(bits) - 1);
    }
  }
}

// Turns each edit's id and tally into its final value.
DEVICE void fill_edits(int count) {
  const Reader raw(kRaw);
  const u32* tallies = row().tallies;
  float* values = row().edit_values;
  EditValue final_value;
  const bool is_dense = row().plan.is_dense || is_narrow();
  const auto unedited = [&](u32 id) { return is_dense ? dense_value(id) : load_float(raw.logits, raw.dtype, id); };
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kThreads) {
    u32 tally[kBatch], id[kBatch];
    float value[kBatch];
    FOR_UNROLLED (i, kBatch) {
      tally[i] = first + i * kThreads < count ? tallies[first + i * kThreads] : kBiased;
      id[i] = tally[i] & kBiased ? raw.span.begin : __float_as_uint(values[first + i * kThreads]);
    }
    if (!is_dense && raw.dtype == kBfloat16) {  // with no branch between the loads, all are in flight at once
      FOR_UNROLLED (i, kBatch) value[i] = load_float(raw.logits, kBfloat16, id[i] & kIdMask);
    } else {
      FOR_UNROLLED (i, kBatch) value[i] = unedited(id[i] & kIdMask);
    }
    FOR_UNROLLED (i, kBatch)
      if (!(tally[i] & kBiased)) values[first + i * kThreads] = final_value(id[i], value[i], tally[i]);
  }
  if (!has<LogitBias>()) return;
  const LogitBias& bias = parameters<LogitBias>();
  FOR_BLOCK (at, bias.num_biases) {
    const u32 id = __ldg(items(bias.bias_ids) + at);
    if (!raw.span.holds(id)) continue;
    const u32 index = edit_index(Tables::of_row(), id);
    values[index] = final_value(__float_as_uint(values[index]), unedited(id), tallies[index],
                                finite_bias(__ldg(items(bias.biases) + at)));
  }
}

// For more edits than shared memory holds.
DEVICE void move_edits_to_lease(const Launch& launch, int count) {
  if (threadIdx.x == 0) {
    if (!row().lease) take_lease(launch);
    row().edit_values = reinterpret_cast<float*>(row().lease + launch.workspace.tables_in_lease);
    row().tallies = reinterpret_cast<u32*>(row().edit_values) + launch.workspace.max_edits;
  }
  __syncthreads();
  u32* tallies = row().tallies;
  FOR_BLOCK (index, count) tallies[index] = 0;
}

// Those in shared memory, which borrow the list.
DEVICE void clear_tallies() {
  FOR_UNROLLED (i, kMaxSharedEdits / 4 / kThreads)
    reinterpret_cast<uint4*>(scratch().tallies)[threadIdx.x + i * kThreads] = {};
}

// A barrier must follow.
DEVICE_CALL void build_edits() {
  const Launch& launch = shared_launch();
  const Tables tables = Tables::of_row();
  FOR_BLOCK (i, tables.chunks * kStripsPerChunk / 4) reinterpret_cast<uint4*>(tables.edited())[i] = {};
  clear_tallies();
  const Flags editing =
      row().header.flags & kFlagsWith<Trait::kEdits> & ~(row().plan.walks_counts ? 0 : kFlag<Penalties>);
  const bool only_bans = !(editing & kFlagsWith<Trait::kPenalizes | Trait::kChangesValues>);
  if (threadIdx.x == 0) {
    float* values = reinterpret_cast<float*>(sized_memory() + launch.workspace.tables_in_shared);
    row().edit_values = only_bans ? nullptr : values;
    row().tallies = scratch().tallies, row().num_edits = row().num_repeats = 0;
  }
  __syncthreads();
  touch_edits(Touch::kMark);
  if (!row().edit_values) return;
  __syncthreads();
  const int count = index_edits(Tables::of_row());
  if (!count) return;
  if (count > launch.workspace.shared_edits) move_edits_to_lease(launch, count);
  name_edits(Tables::of_row());
  __syncthreads();
  touch_edits(Touch::kTally);
  __syncthreads();
  fill_edits(row().num_edits);
}
