// Reporting the kept set.

// The best ids first, and then -1. It takes and returns how many of the row's best tokens the list holds.
DEVICE int write_best_kept(const Outputs& out, int count, int sorted) {
  const int written = min(count, out.num_kept);
  if (sorted < written) sorted = sort_best(Strips::of(kAdjusted), written, kAnyFinite);
  FOR_BLOCK (index, out.num_kept)
    write(out.kept_ids, row().place, index, index < written ? id_of(scratch().list[index]) : -1);
  return sorted;
}

// For an engine: the ids in ascending order, or a bit for each token where they are too many. It uses the list.
DEVICE void write_all_kept(const Launch& launch, int count) {
  if (count > launch.out.num_kept) {
    const int bytes = (launch.table.vocab_size + kVector - 1) / kVector;
    FOR_BLOCK (byte, bytes)
      launch.engine.kept_masks[i64{row().place} * bytes + byte] = Reader(kAdjusted)
                                                                      .eight(byte * kVector, value_of(row().kept.floor))
                                                                      .reaching(row().kept.floor, byte * kVector);
    return;
  }
  if (!row().kept.count) list_afresh(Strips::of(kAdjusted), row().kept.floor);
  __syncthreads();  // the list has been read
  FOR_BLOCK (index, count) scratch().list[index] = make_key(0.f, id_of(scratch().list[index]));
  __syncthreads();
  sort_list(count);
  FOR_BLOCK (index, count) write(launch.out.kept_ids, row().place, index, id_of(scratch().list[index]));
}

DEVICE_CALL int write_kept_set(const Launch& launch, int sorted) {
  const int count = row().kept.count ? row().kept.count : count_reaching(Strips::of(kAdjusted), row().kept.floor);
  if (threadIdx.x == 0) write(launch.out.kept_count, row().place, 0, count);
  return is_engine(launch) ? write_all_kept(launch, count), 0 : write_best_kept(launch.out, count, sorted);
}
