// What the whole block does together: changes to what it shares, and reductions.

// Thread 0 makes the change, after every thread has read the old values and before any reads the new ones.
template <class Change>
DEVICE void update_shared(Change change) {
  __syncthreads();
  if (threadIdx.x == 0) change();
  __syncthreads();
}

// Every thread calls it and gets the result. 0 must be the operation's neutral value.
template <class Op, class T>
DEVICE T block_reduce(T x) {
  T* results = reinterpret_cast<T*>(scratch().by_warp);
  x = Op::in_warp(x);
  if (lane() == 0) results[warp()] = x;
  __syncthreads();
  x = lane() < kWarps ? results[lane()] : T{};
  __syncthreads();  // the next reduction overwrites the results
  return Op::in_warp(x);
}

// The sum over the threads before this one, and over all.
template <class T>
DEVICE T block_exclusive_sum(T x, T& total) {
  T* results = reinterpret_cast<T*>(scratch().by_warp);
  const T inclusive = warp_inclusive_sum(x);
  if (lane() == 31) results[warp()] = inclusive;
  __syncthreads();
  const T of_warp = lane() < kWarps ? results[lane()] : T{};
  __syncthreads();  // the next reduction overwrites the results
  total = Sum::in_warp(of_warp);
  return Sum::in_warp(lane() < warp() ? of_warp : T{}) + inclusive - x;
}
