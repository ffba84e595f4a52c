// The workspace in global memory: a lock for each lease, then the arrays below, then the leases.

struct BeamCandidate {
  float cumulative, logprob;
  int token : 24, finish : 8;
};

DEVICE int& arrivals_of(const Launch& launch, int slot) {
  return reinterpret_cast<int*>(launch.workspace.memory + launch.workspace.arrivals_at)[slot];
}
DEVICE Verdict* verdicts_of(const Launch& launch, int slot) {
  return reinterpret_cast<Verdict*>(launch.workspace.memory + launch.workspace.verdicts_at) +
         static_cast<i64>(slot) * launch.workspace.max_nodes;
}
DEVICE u32* ratios_of(const Launch& launch, int slot) {
  return reinterpret_cast<u32*>(launch.workspace.memory + launch.workspace.ratios_at) +
         static_cast<i64>(slot) * launch.workspace.max_nodes;
}
DEVICE BeamCandidate* beam_candidates_of(const Launch& launch, int slot) {
  return reinterpret_cast<BeamCandidate*>(launch.workspace.memory + launch.workspace.beam_candidates_at) +
         static_cast<i64>(slot) * launch.workspace.max_beam_candidates;
}

// A lease is overflow room for one block: spilled tables, then edit values and tallies. There is one for each
// block that can be resident at once, so the search ends. Called by one thread.
DEVICE void take_lease(const Launch& launch) {
  int* locks = reinterpret_cast<int*>(launch.workspace.memory);
  int index = blockIdx.x % launch.workspace.num_resident;
  while (atomicCAS(locks + index, 0, 1)) index = (index + 1) % launch.workspace.num_resident;
  __threadfence();
  row().lease_index = index;
  row().lease = launch.workspace.memory + launch.workspace.leases_at + index * launch.workspace.lease_bytes;
}

[[noreturn]] DEVICE void exit_thread() {
  asm volatile("exit;");
  __builtin_unreachable();
}

DEVICE_EXIT void return_lease() {
  __syncthreads();  // no thread may still be using it
  if (threadIdx.x) exit_thread();
  __threadfence();
  atomicExch(reinterpret_cast<int*>(shared_launch().workspace.memory) + row().lease_index, 0);
  exit_thread();
}

// Every thread ends here.
[[noreturn]] DEVICE void leave() {
  if (UNLIKELY(row().lease)) return_lease();
  exit_thread();
}
