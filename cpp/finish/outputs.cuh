// Writing results. An engine's differ in a few rules, which trt_sampler/backends/reference/engine.py specifies.

// An array that the caller has not given takes nothing.
DEVICE void write(const Array& given, int row, int column, int value) {
  const Array array = given;
  int* at = array.data + (i64{row} * array.row_stride + column * array.column_stride);
  __builtin_assume(__isGlobal(at));  // or no read of shared memory could pass the stores
  if (array.data) at[0] = value;
  if (array.is_wide) at[1] = value >> 31;
}
DEVICE void write(const Array& array, int row, int column, float value) {
  write(array, row, column, __float_as_int(value));
}

// The row that the scores of one of the entry's nodes go to.
DEVICE int scores_row(const Launch& launch, int node = row().node) {
  return (is_engine(launch) ? row().logits_row : row().place) - row().node + node;
}

DEVICE float as_reported(const Launch& launch, float logprob) { return max_or_nan(logprob, launch.out.least_logprob); }

DEVICE void write_column(const Launch& launch, const Outputs::Columns& to, int column, int id, float logprob) {
  write(to.ids, scores_row(launch), column, id),
      write(to.logprobs, scores_row(launch), column, as_reported(launch, logprob));
}

// The value, or 0. Lanes choose theirs by this, since they would take the ways of a branch one after another.
DEVICE int only_if(bool condition, int value) { return -condition & value; }

DEVICE void write_pick_value(const Launch& launch, const Pick& pick, int node, int index) {
  write(launch.out.of_pick[index], scores_row(launch, node), 0,
        only_if(index == Outputs::kId, pick.token) | only_if(index == Outputs::kRank, pick.rank) |
            only_if(index == Outputs::kLogprob, __float_as_int(as_reported(launch, pick.logprob))) |
            only_if(index == Outputs::kRawLogprob, __float_as_int(pick.raw_logprob)));
}

DEVICE void write_for_entry(const Launch& launch, int which, int column, int value) {
  write(launch.out.by_entry[which], row().entry, column, value);
}

// How an entry's step ended.
struct Outcome {
  int count, token, finish, error;

  // For the arrays before Outputs::kTokens, and else 0.
  DEVICE int value_for(int which) const {
    const int rejected = count ? max(row().num_rows - count, 0) : 0;
    return only_if(which == StatusRow::COUNT, count) | only_if(which == StatusRow::FINISH, finish) |
           only_if(which == StatusRow::ERROR, error) | only_if(which == Outputs::kRejected, rejected) |
           only_if(which == Outputs::kLastToken, token);
  }

  // By one warp, a value a lane: all outputs but the scores, for one token or with a count of 0 for none.
  DEVICE void write_all(const Launch& launch) const {
    const int which = min(lane(), Outputs::kBeams), column = lane() - which, nodes = launch.batch.nodes;
    const bool for_engine = is_engine(launch);
    const int value = value_for(which) | only_if(which == Outputs::kRowTokens, token) |
                      only_if(which == Outputs::kTokens, token | -(!count & !for_engine)) |
                      only_if(which == Outputs::kNodes, only_if(for_engine, row().logits_row) | -!count);
    if (column < kBeamColumns) write_for_entry(launch, which, column, value);
#pragma unroll 1
    for (int depth = 1 + lane(); UNLIKELY(depth < nodes); depth += 32) {
      write_for_entry(launch, Outputs::kTokens, depth, -1);
      if (depth < launch.out.num_depths) write_for_entry(launch, Outputs::kNodes, depth, -1);
    }
  }
};

// By one thread, after an engine's `count` tokens. One that failed is token 0, since an engine cannot go without.
DEVICE_CALL void close_for_engine(const Launch& launch, int count, int error) {
  const int first = row().place - row().node;
  if (error) {
    atomicAdd(launch.engine.failures + error, 1);
    write(launch.out.kept_count, first + count - 1, 0, 1), write(launch.out.kept_ids, first + count - 1, 0, 0);
  }
#pragma unroll 1
  for (int depth = count; depth < launch.batch.nodes; ++depth) write(launch.out.kept_count, first + depth, 0, 0);
}
DEVICE bool needs_closing(const Launch& launch, int error) {
  return is_engine(launch) & ((error != 0) | (launch.out.kept_count.data != nullptr));
}
