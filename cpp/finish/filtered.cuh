// Writing the kept set as a row, of logits or of probabilities. trt_sampler/backends/reference/filtered.py is the
// specification.
//
// Idea: here the filters keep ties, so the set is all logits from some value on. The first block finds that value, and
//       each block of the cluster then writes the chunks that it streamed, reading only the strips that reach it.

DEVICE Key with_ties(Key floor) { return floor_at(floor >> 32); }

// Sets `row().kept` by top-k and top-p. Its mass may be left for kept_mass().
DEVICE_CALL void find_kept_with_ties() {
  const Strips strips = Strips::of(kAdjusted);
  const int k = top_k();
  const int sorted = k && k <= kListCapacity / 2 ? sort_best(strips, k + k / 4 + 8, kAnyFinite) : 0;
  const Key floor = sorted ? with_ties(scratch().list[min(k, sorted) - 1])
                    : k    ? with_ties(best_by_count(strips, kAnyFinite, k).floor)
                           : kAnyFinite;
  if (sorted && scratch().list[sorted - 1] < floor) {  // the list has all of the ties
    trim_any_list(listed_from(floor, sorted), sorted, row().softmax(), 0);
  } else {
    has<TopP>() ? find_nucleus(floor, mass_from(floor)) : set_kept(floor, 0);
  }
  if (!has<TopP>()) return;
  const Kept kept = row().kept;
  const Key last = max(with_ties(kept.floor), floor);
  const int count = kept.count && scratch().list[kept.sorted - 1] < last ? listed_from(last, kept.sorted) : 0;
  if (count && count == kept.count) return;
  __syncthreads();  // the set has been read
  if (threadIdx.x == 0) row().kept = {last, 0, count};
  __syncthreads();
}

// Sets `row().cut` for a row that is not bad, and draws from it if the launch proposes.
DEVICE_CALL void filter_row(const Launch& launch) {
  int token = 0;
  if (row().plan.streams && !streamed_error()) {
    const float top = row().softmax().top;
    if (row().plan.greedy && (launch.filtered.ties != Ties::ALL_KEPT || row().is_cold)) {
      if (!is_warp(0)) return;
      token = best_token(row().tops[kAdjusted]);
      if (lane() == 0) row().cut = {INFINITY, top, 1, is_narrow() ? __ldg(launch.narrow.columns + token) : token};
    } else {
      row().plan.greedy ? set_kept(floor_at(ordered(top)), 0) : find_kept_with_ties();
      const float scale = launch.filtered.as_probs ? 1 / from_mass(kept_mass()) : 1;
      if (threadIdx.x == 0) row().cut = {value_of(row().kept.floor), top, scale, -1};
      if (proposes(launch)) token = race_in_kept(row().purpose);
    }
  }
  if (proposes(launch) && threadIdx.x == 0) emit_draft(launch, token, !row().plan.streams || streamed_error());
}

// A lane writes kCount neighbours at once, which must divide the width and suit the alignment.
template <class In, class Out, int kCount, bool kAsProbs>
DEVICE_CALL void write_share(Cut cut, Out* out, u32 width) {
  struct alignas(kCount * sizeof(In)) Read {
    In at[kCount];
  };
  struct alignas(kCount * sizeof(Out)) Written {
    Out at[kCount];
  };
  const Share share = Share::of(Cluster().rank, Cluster().size, row().span);
  const In* logits = reinterpret_cast<const In*>(row().logits);
  const Softmax softmax{cut.top, row().inverse_temperature};
  const u16* best = Tables::of_row().best(kAdjusted);
  const u32 least_entry = cut.least < INFINITY ? ordered(cut.least) >> 16 : ~0u;
  const bool reads_all = is_narrow() && cut.least < INFINITY;  // its tables do not go by columns
#pragma unroll 1
  for (u32 chunk = share.first; chunk * kChunk < width; chunk += share.stride) {
#pragma unroll 1
    for (u32 start = chunk * kChunk + lane() * kCount; start < (chunk + 1) * kChunk; start += kBatch * 32 * kCount) {
      Read read[kBatch];
      u32 was_read = 0;
      FOR_UNROLLED (i, kBatch) {
        const u32 first = start + i * 32 * kCount;
        if (first < width && (reads_all || best[first / kStrip] >= least_entry))
          read[i] = *reinterpret_cast<const Read*>(logits + first), was_read |= 1 << i;
      }
      FOR_UNROLLED (i, kBatch) {
        const u32 first = start + i * 32 * kCount;
        Written written;
        FOR_UNROLLED (j, kCount) written.at[j] = Out(kAsProbs ? 0.f : -INFINITY);
        if (was_read >> i & 1) {
          FOR_UNROLLED (j, kCount) {
            const float value = read[i].at[j];
            if (value >= cut.least) written.at[j] = Out(kAsProbs ? softmax.weight(value) * cut.scale : value);
          }
        }
        if (first < width) *reinterpret_cast<Written*>(out + first) = written;
      }
    }
  }
  __syncthreads();  // the only token overwrites what some thread wrote
  if (cut.only >= 0 && threadIdx.x == 0 &&
      Share::rank_for(cut.only / kChunk, Cluster().size, row().span) == Cluster().rank)
    out[cut.only] = kAsProbs ? Out(1.f) : Out(float(logits[cut.only]));
}

template <class In, class Out, bool kAsProbs>
DEVICE void write_share_as(Cut cut, char* rows, u32 width) {
  constexpr int kCount = sizeof(uint4) / sizeof(Out);
  Out* out = reinterpret_cast<Out*>(rows) + static_cast<i64>(row().place) * width;
  const bool is_aligned = is_regular(row().logits, {0, width}) && is_regular(out, {});
  is_aligned ? write_share<In, Out, kCount, kAsProbs>(cut, out, width)
             : write_share<In, Out, 1, kAsProbs>(cut, out, width);
}

// By every block of the cluster, after the first has done filter_row(). A row that has no cut is a bad one. It
// keeps nothing, or token 0 if something is drawn from it.
DEVICE_CALL void write_filtered_row(const Launch& launch) {
  const Cluster cluster;
  __syncthreads();
  if (cluster.size > 1) {
    cluster.share();
    const uint4 regs = Cluster::read(&row().cut, 0, true);
    cluster.part();
    if (threadIdx.x == 0) reinterpret_cast<uint4&>(row().cut) = regs;
    __syncthreads();
  }
  const Filtered& out = launch.filtered;
  const bool is_bad = !row().cut.scale, is_drawn_from = out.is_bad || proposes(launch);
  const Cut cut = is_bad ? Cut{INFINITY, 0, 0, is_drawn_from ? 0 : -1} : row().cut;
  if (out.is_bad && cluster.rank == 0 && threadIdx.x == 0) {
    out.is_bad[row().place] = is_bad;
    if (row().place < out.num_offsets) out.first_numbers[row().place] = row().header.seed * kNumbersPerDraw;
  }
  const u32 width = is_narrow() ? launch.narrow.width : row().span.end;
  with_dtype(row().dtype, [&](auto zero) {
    using In = decltype(zero);
    if (launch.filtered.as_probs) return write_share_as<In, float, true>(cut, launch.filtered.rows, width);
    write_share_as<In, In, false>(cut, launch.filtered.rows, width);
  });
}
