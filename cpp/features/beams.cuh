// A beam's settings, and the state of its search. finish/beams.cuh makes the step.

struct Beams {
  TRT_SAMPLER_FIELDS((List<int>, widths) (List<float>, hypotheses) (int, num_widths) (int, first_slot)
                     (int, num_beams) (float, length_penalty) (float, diversity_rate) (int, early_stopping)
                     (float, cumulative) (int, num_hypotheses) (int, agreed));
};
TRT_SAMPLER_FEATURE(Beams, "beams", 0);

DEVICE Beams& beams_of(const Launch& launch, int slot) { return parameters<Beams>(record_of(launch, slot)); }

// Whether `slots[index]` is beam `index` of the request whose `count` slots start at `slots[0]`.
DEVICE bool is_beam_of_group(const Launch& launch, const int* slots, int index, int count) {
  if (!is_slot(launch, slots[index])) return false;
  const Beams& beams = beams_of(launch, slots[index]);
  return beams.first_slot == slots[0] && header_of(launch, slots[index]).sample == index && beams.num_beams == count;
}
