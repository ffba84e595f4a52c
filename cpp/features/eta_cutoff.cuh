// The same as the epsilon cutoff, at min(eta, sqrt(eta) exp(-entropy)).

struct EtaCutoff {
  TRT_SAMPLER_FIELDS((float, eta_cutoff));

  DEVICE Use settle(int) const { return eta_cutoff > 0 ? kOn : kOff; }

  template <class Set>
  DEVICE void refine(Set set) const {
    const float log_eta = logf(fminf(eta_cutoff, 1));
    set.keep_from(fminf(log_eta, log_eta / 2 - set.entropy()));
  }
};
TRT_SAMPLER_FEATURE(EtaCutoff, "eta_cutoff", kLateFilter | Trait::kNeedsEntropy);
