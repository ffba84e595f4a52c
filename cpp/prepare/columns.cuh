// A row without a record takes its header and its features' parameters from columns: tensors by slot or by entry.

// An int64 as an int. Whatever it indexes, one that was out of range still is, and there is room to add to it.
DEVICE int narrowed(i64 value) { return max(-(1ll << 30), min(value, 1ll << 30)); }

// Element `at` of a caller's int32 or int64 tensor.
DEVICE int index_at(const int* values, i64 at, bool is_wide) {
  return is_wide ? narrowed(__ldcg(reinterpret_cast<const i64*>(values) + at)) : __ldcg(values + at);
}

// By a warp, a column a lane, so that all of the loads are in flight at once. Other fields stay as they are, and so
// do the penalties of a record of extra settings, whose flags these are.
DEVICE void read_columns(const FieldSources& columns, int entry, int slot, Flags extras) {
  u32 limited = 0;  // limits are adjacent, so a lane meets at most one
  int limit = 0;
#pragma unroll 1
  for (int index = lane(); index < static_cast<int>(columns.count); index += 32) {
    const FieldSource column = columns.list[index];
    if (extras & kFlag<Penalties> && u32(column.to - Place<Penalties>::kOffset) < sizeof(Penalties)) continue;
    if (column.kind & ColumnKind::LIMIT) {
      limited = column.to, limit = column.source;
      continue;
    }
    const u64 place =
        column.source + static_cast<i64>(column.kind & ColumnKind::BY_ENTRY ? entry : slot) * column.stride;
    const bool loads = column.kind & ColumnKind::LOADS, is_wide = column.kind & ColumnKind::WIDE;
    const bool narrows = column.kind & ColumnKind::NARROWS;
    const u32* from = reinterpret_cast<const u32*>(place);
    const u32 low = loads ? __ldcg(from) : place, high = loads & is_wide | narrows ? __ldcg(from + 1) : place >> 32;
    u32* to = reinterpret_cast<u32*>(reinterpret_cast<char*>(&row()) + column.to);
    to[0] = narrows ? narrowed(u64{high} << 32 | low) : low;
    if (is_wide) to[1] = high;
  }
  __syncwarp();
  const bool exceeds = limited && reinterpret_cast<const int*>(&row())[limited / sizeof(int)] > limit;
  if (__any_sync(kAllLanes, exceeds) && lane() == 0) row().error = RowError::OUT_OF_RANGE;
}

// The flags come in as the features that have columns, and go out as those that are switched on, among which are the
// `extras` of the slot's record. By one thread.
DEVICE void settle_columns(const Launch& launch, Flags extras) {
  Flags& flags = row().header.flags;
  bool is_greedy = false;
  for_each_feature<Trait::kFromTensors>(flags & ~extras, [&](auto& feature, Flags flag) {
    const Use use = feature.settle(launch.table.vocab_size);
    if (use == kOff) flags &= ~flag;
    is_greedy |= use == kGreedy;
  });
  flags |= extras, row().extra_flags = extras;
  if (is_greedy) flags &= ~kFlagsWith<Trait::kWarps>;
  row().purpose = row().header.epoch << 8;
}
