// What a request wants to know about each draw. finish/scores.cuh works it out.

struct Scores {
  TRT_SAMPLER_FIELDS((List<int>, named_ids) (int, num_named) (int, num_top) (int, score_flags));

  DEVICE Use settle(int) const { return score_flags ? kOn : kOff; }
};
TRT_SAMPLER_FEATURE(Scores, "scores", Trait::kFromTensors);
