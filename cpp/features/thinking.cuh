// Forces the end of a thinking block whose budget is spent, or which loops.

struct Thinking {
  TRT_SAMPLER_FIELDS((u64, latest_tag) (List<int>, start_ids) (List<int>, closing_ids) (int, num_start_ids)
                     (int, num_closing_ids) (int, num_end_ids) (int, thinking_budget));

  // Leaves the latest tag itself in `latest_tag`.
  DEVICE void prepare() {
    const auto add_ids = [&](IdFilter filter) {  // the last of each tag, and the exits
      const int* last = items(start_ids) + num_start_ids - 1;
      filter.add(last, items(closing_ids) - last), filter.add(items(closing_ids) + num_closing_ids - 1, 1);
    };
    int odd_ones[2] = {};
    const u32 tag = greatest_by_memo(latest_tag, 0, add_ids,
                                     [&](int at, int token, u32 found) { return tag_at(at, token, found, odd_ones); });
    if (threadIdx.x == 0) latest_tag = tag;
    const int position = row().position, opened = tag / 2 - 1 + num_start_ids;
    bool is_due = position - opened >= thinking_budget;
    if (!opens(tag) || has<Forced>() || !(is_due || may_loop())) return;
    u32 done = 0;
#pragma unroll 1
    for (int count = 1 + threadIdx.x; uniform(count < num_closing_ids); count += kThreads)
      if (ends_with_in_warp(items(closing_ids), count < num_closing_ids ? count : -1, 0)) done = count;
    done = block_reduce<Max>(done);
#pragma unroll 1
    for (int end = max(position - int(done), opened); end <= position && !is_due; ++end)  // forcing breaks the loop
      is_due = completes_loop(end - 1, token_at(end - 1));
    if (is_due) force(items(closing_ids)[done]);
  }

  DEVICE bool is_open_after(int token) const {
    int odd_ones[2] = {};
    return opens(tag_at(row().position, token, latest_tag, odd_ones));
  }

 private:
  static DEVICE bool opens(u32 tag) { return tag && tag % 2 == 0; }

  // The later of `tag` and one that this token completes. A tag is twice where it begins, plus 2, or 3 for an end.
  // Looping text fails each time at the same place in a tag, so that one is tried first.
  DEVICE u32 tag_at(int at, int token, u32 tag, int (&odd_ones)[2]) const {
    FOR_UNROLLED (is_end, 2) {
      const int others = (is_end ? num_end_ids : num_start_ids) - 1, own = 2 * (at - others) + 2 + is_end;
      const int* ids = is_end ? items(closing_ids) + num_closing_ids - num_end_ids : items(start_ids);
      if (__ldg(ids + others) != token || own <= int(tag) || at < others) continue;
      int &index = odd_ones[is_end], left = others;
#pragma unroll 1
      for (; left && token_at(at - others + index) == __ldg(ids + index); --left)
        index = index + 1 < others ? index + 1 : 0;
      if (!left) tag = own;
    }
    // An exit is an end of one token. The exits lie between the two lists.
#pragma unroll 1
    for (const int* id = items(start_ids) + num_start_ids; id < items(closing_ids); ++id)
      if (__ldg(id) == token) tag = max(tag, u32(2 * at + 3));
    return tag;
  }
};
TRT_SAMPLER_FEATURE(Thinking, "thinking", Trait::kPrepares | Trait::kInEngines);

// A loop ends the sequence only outside a thinking block. The whole block of threads calls it.
DEVICE_CALL int loop_reason(int token) {
  const bool ends =
      completes_loop(row().position, token) && !(has<Thinking>() && parameters<Thinking>().is_open_after(token));
  return ends ? FinishReason::REPETITION : 0;
}
