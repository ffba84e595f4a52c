// Makes top-p's mass a share of more than the other filters leave: of the best k tokens, or of the whole row.

struct TopPBase {
  TRT_SAMPLER_FIELDS((int, top_p_base));

  DEVICE Use settle(int) const { return top_p_base != MassBase::FILTERED && has<TopP>() ? kOn : kOff; }
};
TRT_SAMPLER_FEATURE(TopPBase, "top_p_base", kFilter | Trait::kFromTensors);

DEVICE bool top_p_weighs_row() {
  return has<TopPBase>() && (parameters<TopPBase>().top_p_base == MassBase::ROW || !(has<TopK>() | has<TopNSigma>()));
}
