// Ends a sequence whose last tokens are copies of one block, unless it is thinking.

struct Repetition {
  TRT_SAMPLER_FIELDS((int, min_pattern) (int, max_pattern) (int, pattern_count) (int, loops_from));
};
TRT_SAMPLER_FEATURE(Repetition, "repetition", 0);

// The whole block calls these.
DEVICE bool may_loop() { return has<Repetition>() && row().position + 1 >= parameters<Repetition>().loops_from; }

DEVICE bool completes_loop(int position, int token) {
  const Repetition& loop = parameters<Repetition>();
  const int first = row().header.prompt_length;
  const int longest = min(loop.max_pattern, (position + 1 - first) / loop.pattern_count);
  return position + 1 >= loop.loops_from && longest >= loop.min_pattern &&
         has_repeat({first, position, -1, 0, position - longest, position - loop.min_pattern + 1,
                     loop.pattern_count - 1, token});
}
