// Passes over the picked strips, by one block.
//
// Cost: a block's 16 warps hide little latency, so an instruction in a visit costs a pass over 128,000 tokens about
//       0.12 us. A long pass over a usual row therefore goes by chunks, where all but two are cut by value alone.

using Bfloat16Chunk = Chunk<__nv_bfloat16>;

// Whether the logits can be loaded as they are, with only a ceiling to apply.
DEVICE bool is_usual(const Reader& reader) {
  const bool is_edited = reader.adjusts && (row().plan.adjusted || row().plan.lazy_penalties);
  return reader.dtype == kBfloat16 && is_regular(reader.logits, reader.span) && !is_edited;
}

DEVICE_CALL Bfloat16Chunk only_between(Bfloat16Chunk chunk, u32 index, Key floor, Key ceiling) {
  FOR_UNROLLED (v, kVectorsPerLane) {
    const auto vector = chunk.vectors[v];
    const u32 first = first_id_in(index, v), ahead = ceiling ? vector.reaching(ceiling + 1, first) : 0;
    chunk.vectors[v] = vector.without(ahead | ~vector.reaching(floor, first));
  }
  return chunk;
}

// Calls visit(vector, first id) for each vector of these strips, and perhaps of others, with -inf for the tokens below
// `floor`. A visit may end this thread's part by clearing `picked.count`. kIsRare leaves out the loop over chunks.
template <bool kIsRare = false, class Visit>
DEVICE void for_vectors(Strips strips, Picked& picked, Key floor, Visit visit) {
  constexpr u32 kManyStrips = 6 * kFewStrips;
  const Reader reader(strips.view);
  if (kIsRare || uniform((picked.listed() && picked.count <= kManyStrips) || !is_usual(reader))) {
    prefetch_many(picked, strips.view);
#pragma unroll 1
    for (u32 index = threadIdx.x / kLanesPerStrip; index < picked.count; index += kFewStrips) {
      const u32 first = own_vector_in(picked[index]);
      const Floats values = reader.eight(first, value_of(floor));
      visit(LIKELY(u32(id_of(floor)) >= first + kVector - 1) ? values.cut_at(value_of(floor))
                                                             : values.without(~values.reaching(floor, first)),
            first);
    }
    return;
  }
  if (picked.listed()) picked = Picked::all();
  const Key ceiling = reader.adjusts ? row().ceiling : 0;
  const u32 floor_chunk = u32(id_of(floor)) / kChunk, ceiling_chunk = u32(id_of(ceiling)) / kChunk;
#pragma unroll 1
  for (u32 index = warp() * kStripsPerChunk; index < picked.count; index += kWarps * kStripsPerChunk) {
    const u32 at = picked[index] / kStripsPerChunk;
    Bfloat16Chunk chunk = Bfloat16Chunk::of(
        at, [&](u32 first) { return Vector<__nv_bfloat16>::load_regular(reader.packed(), first, reader.span); });
    if (const u32 next = (at - kWarps) * kChunk + lane() * 2 * kStrip; lane() < 16 && reader.span.holds(next))
      prefetch(reader.packed() + next);
    if (UNLIKELY(at == floor_chunk || at == ceiling_chunk)) {
      chunk = only_between(chunk, at, floor, ceiling);
    } else if (UNLIKELY(ceiling)) {
      const float too_high = at < ceiling_chunk ? value_of(ceiling) : next_above(value_of(ceiling));
      FOR_UNROLLED (v, kVectorsPerLane) chunk.vectors[v] = chunk.vectors[v].cut_at<false>(too_high);
    }
    const float least = at > floor_chunk ? next_above(value_of(floor)) : value_of(floor);
    FOR_UNROLLED (v, kVectorsPerLane) visit(chunk.vectors[v].cut_at(least), first_id_in(at, v));
  }
}

// The same for all tokens that reach `floor`, from any state of the scratch. It empties the list.
DEVICE_CALL Picked pick_for_pass(Strips strips, Key floor) { return pick_afresh(strips, floor); }
template <class Visit>
DEVICE void for_reaching(Strips strips, Key floor, Visit visit) {
  Picked picked = pick_for_pass(strips, floor);
  for_vectors(strips, picked, floor, visit);
}

// The sum of term(vector, first id) over those vectors.
template <bool kIsRare = false, class Term>
DEVICE auto sum_picked(Strips strips, Picked picked, Key floor, Term term) {
  decltype(term(Floats{}, 0)) sum = 0;
  for_vectors<kIsRare>(strips, picked, floor, [&](const auto& vector, u32 first) { sum += term(vector, first); });
  return block_reduce<Sum>(sum);
}

template <class T>
DEVICE float weight_of(const Vector<T>& vector, Softmax softmax) {
  return vector.sum([&](float value) { return softmax.weight(value); });
}

// A floor at -inf is reached by all ids up to its own, and by the finite logits after those.
DEVICE_CALL int count_reaching(Strips strips, Key floor) {
  const int surely = floor < kAnyFinite ? id_of(floor) + 1 : 0;
  floor = max(floor, kAnyFinite);
  return surely + sum_picked(strips, pick_afresh(strips, floor), floor, [&](const auto& vector, int first) {
           return u32(__popc(vector.finite() >> min(max(surely - first, 0), kVector)));
         });
}

// Adds key_at(i) to the list for each set bit i. Returns false if there is no room.
template <class KeyAt>
DEVICE bool append_to_list(u32 bits, KeyAt key_at) {
  if (!bits) return true;
  int at = atomicAdd(&scratch().num_listed, __popc(bits));
  if (at + __popc(bits) > kListCapacity) return false;
#pragma unroll 1
  for (; bits; bits &= bits - 1) scratch().list[at++] = key_at(__ffs(bits) - 1);
  return true;
}

// Both of these list the picked strips' tokens with a key of `floor` or more, in any order, and return their count.
// A count past the capacity means that the list is of no use.
DEVICE int list_from_few(View view, Picked picked, Key floor) {
  const Reader reader(view);
  const u32 index = threadIdx.x / kLanesPerStrip, first = own_vector_in(picked[index]);
  if (UNLIKELY(reader.adjusts) && index < picked.count) {
    const Floats values = adjusted_values_inline(first, value_of(floor));
    append_to_list(values.reaching(floor, first), [&](u32 i) { return make_key(values.at(i), first + i); });
  }
#pragma unroll 1
  for (u32 bits = index < picked.count && !reader.adjusts ? reader.at_least(first, value_of(floor)) : 0; bits;) {
    const u32 i = 31 - __clz(bits);
    bits ^= 1 << i;
    const Key key = make_key(load_float(reader.logits, reader.dtype, first + i), first + i);
    if (key < floor) continue;
    const int at = atomicAdd(&scratch().num_listed, 1);
    if (at < kListCapacity) scratch().list[at] = key;
  }
  __syncthreads();
  return scratch().num_listed;
}

DEVICE_CALL int list_from_many(Strips strips, Picked picked, Key floor) {
  const auto append = [&](const auto& vector, u32 bits, u32 first) {
    if (!append_to_list(bits, [&](u32 i) { return make_key(vector.at(i), first + i); })) picked.count = 0;
  };
  const Reader reader(strips.view);
  if (uniform(reader.adjusts || !is_usual(reader) || !picked.listed())) {
    for_vectors(strips, picked, floor, [&](const auto& vector, u32 first) { append(vector, vector.finite(), first); });
  } else {
    prefetch_many(picked, kRaw);
#pragma unroll 1
    for (u32 index = threadIdx.x / kLanesPerStrip; index < picked.count; index += kBatch * kFewStrips) {
      u32 firsts[kBatch];
      Vector<__nv_bfloat16> vectors[kBatch];
      FOR_UNROLLED (i, kBatch) {
        const u32 at = index + i * kFewStrips, first = own_vector_in(scratch().picked[at]);
        firsts[i] = at < picked.count ? first : reader.span.end;
        vectors[i] = Vector<__nv_bfloat16>::load_regular(reader.packed(), firsts[i], reader.span);
      }
      FOR_UNROLLED (i, kBatch) append(vectors[i], vectors[i].reaching(floor, firsts[i]), firsts[i]);
    }
  }
  __syncthreads();
  return scratch().num_listed;
}
