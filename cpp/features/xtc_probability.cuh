// XTC: now and then drops the likely tokens, all but the last of them.

struct XtcProbability {
  TRT_SAMPLER_FIELDS((float, xtc_probability) (float, xtc_threshold));

  DEVICE Use settle(int) const { return xtc_probability > 0 ? kOn : kOff; }

  // The coin is tossed before a watermark replaces the noise.
  DEVICE void prepare() {
    if (threadIdx.x == 0 && !row().noise(Purpose::XTC | row().header.epoch << 8).passes(xtc_probability))
      xtc_probability = 0;
  }

  template <class Set>
  DEVICE void refine(Set set) const {
    if (xtc_probability > 0) set.drop_all_but_last_from(xtc_threshold < 0 ? -INFINITY : logf(xtc_threshold));
  }
};
TRT_SAMPLER_FEATURE(XtcProbability, "xtc_probability", kLateFilter | Trait::kPrepares);
