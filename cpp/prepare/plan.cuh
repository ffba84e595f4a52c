// Planning a row: from its header and the launch to what the block has to do.

enum Need { kNothing, kFinish, kLogits };

DEVICE int wanted_scores(const Launch& launch, Flags flags) {
  return flags & kFlag<Scores> && launch.out.has_scores ? parameters<Scores>().score_flags : 0;
}

// Whether its sequence has ended, or an engine has not finished its prefill.
DEVICE bool is_idle(const Launch& launch) {
  const Header& header = row().header;
  return is_engine(launch) ? header.length + max(row().num_rows, 1) <= header.prefill_length : header.finish;
}

// All that a plain launch does without: the other modes, drafts, given tokens and processed rows.
DEVICE Need plan_mode(const Launch& launch) {
  Header& header = row().header;
  const RowOverrides& given = launch.overrides;
  if (given.processed_rows && row().logits_row >= 0) {
    const int index = given.processed_rows[row().logits_row];
    if (index >= 0 && index < given.num_processed)
      row().processed = given.processed + static_cast<i64>(index) * launch.table.vocab_size;
  }
  if (is_engine(launch) && row().processed)
    header.flags &= ~kAdjustingFlags | row().extra_flags;  // the engine has applied its own
  if (has<Beams>()) {
    if (proposes(launch)) return kNothing;
    if (is_mode<Mode::SAMPLE>(launch)) return row().node ? kNothing : kLogits;
  }
  if (row().depth < 0) return kNothing;
  if (row().is_chain && verifies(launch)) plan_verification(launch);
  if (is_mode<Mode::ELECT>(launch) || has<Beams>()) return kFinish;
  if (given.tokens && !row().has_draft) {
    row().token = given.tokens[row().place];
    row().is_given = is_engine(launch) || row().span.holds(row().token);  // an engine scores any id
  }
  return row().is_given && !wanted_scores(launch, header.flags) ? kFinish : kLogits;
}

DEVICE Flags flags_at(int position) {
  Flags flags = row().header.flags;
  for_each_feature<Trait::kExpires>(
      ~Flags{}, [&](const auto& feature, Flags flag) { flags &= feature.has_expired(position) ? ~flag : ~Flags{}; });
  return flags;
}

// Whether the row is a running request's that has only the commonest settings, in a launch that adds nothing to them.
DEVICE bool has_fast_plan(const Launch& launch) {
  const bool exists = has_tensor_params(launch) ? is_slot(launch, row().slot) & !row().error & (row().logits_row >= 0)
                                                : row().record != nullptr;
  const bool is_common = !(flags_at(row().header.length) & ~kFlagsWith<Trait::kFast>);
  return launch.route.is_plain && exists & is_common & !is_idle(launch) & !launch.overrides.bitmask;
}

// An engine reports a row that is greedy by its temperature as one that no filter has touched.
DEVICE bool keeps_whole_row(const Launch& launch, int scores) {
  return is_engine(launch) && row().is_cold && scores & (Score::PROCESSED | Score::KEPT_IDS);
}

// Whether the kept set is needed after the draw.
DEVICE bool reports_kept(int scores) {
  return (scores & (Score::PROCESSED | Score::KEPT_IDS)) | row().has_draft | row().proposal.listed;
}

// By one thread, with `row()` cleared and the header in place. Bitwise `&` and `|` keep it free of branches.
// kFast promises that has_fast_plan() holds, which lets most of this fold away.
template <bool kFast>
DEVICE void plan_row(const Launch& launch) {
  const bool is_plain = kFast || launch.route.is_plain;
  const Need need = kFast ? kLogits : is_idle(launch) ? kNothing : is_plain ? kLogits : plan_mode(launch);
  if (need == kNothing) return;
  const int position = row().header.length + (is_plain ? 0 : row().depth);
  Flags flags = kFast ? row().header.flags & kFlagsWith<Trait::kFast> : flags_at(position);
  const auto any = [&](Flags mask) { return (flags & mask) != 0; };
  const bool is_processed = !is_plain && row().processed, has_bitmask = !kFast && launch.overrides.bitmask;
  const bool is_given = !is_plain && row().is_given;
  const int scores = wanted_scores(launch, flags);

  const bool is_beam = any(kFlag<Beams>) & is_mode<Mode::SAMPLE>(launch);
  const bool wanted = (need == kLogits) & (!is_beam || parameters<Beams>().cumulative > -INFINITY);
  const bool is_unprocessed = any(kFlag<Processors>) & !is_processed;
  const bool streams =
      wanted & (row().logits_row >= 0) & !is_unprocessed & (kFast || !has_tensor_params(launch) || !row().error);
  const bool draws =
      streams & !is_beam & !is_given & (is_plain || !is_mode<Mode::NOMINATE>(launch)) & !writes_rows(launch);
  const bool greedy = !any(kFlag<Temperature>), is_wide = !greedy & !any(kFlag<TopK>);
  const bool refines = draws & any(kFlagsWith<Trait::kRefines>),
             needs_kept = (!kFast && reports_kept(scores)) | refines | writes_rows(launch);
  const bool scores_raw = (scores & (Score::LOGPROBS | Score::ENTROPY)) != 0 &
                          !(scores & (Score::PROCESSED | Score::LOGITS | Score::ADJUSTED));
  const bool sums_kept = is_wide & !any(kFlagsWith<Trait::kRaisesFloor>) & (needs_kept | any(kFlag<TopP>)) |
                         (any(kFlag<TopPBase>) && top_p_weighs_row()) | keeps_whole_row(launch, scores) |
                         ((scores & Score::ADJUSTED) != 0);

  const bool has_allowed = any(kFlag<AllowedIds>) && parameters<AllowedIds>().allowed_bitmask.at;
  if (has_allowed) row().allowed = items(parameters<AllowedIds>().allowed_bitmask), flags &= ~kFlag<AllowedIds>;
  const bool is_masked = has_bitmask | has_allowed | is_narrow(launch), is_leased = launch.workspace.tables_in_lease;
  bool has_table = false, looks_up_counts = false, walks_counts = false, is_lazy = false;
  if (UNLIKELY(any(kFlag<Penalties>))) {
    const Penalties& penalties = parameters<Penalties>();
    const bool keeps_prompt = any(kFlag<Beams>) & (penalties.start_for(position) == penalties.repetition_from);
    has_table = row().record && !any(kFlag<Beams>) && penalties.counted == row().header.length + 1;
    walks_counts = !has_table && !penalties.output_counts.at;
    looks_up_counts = !walks_counts || (keeps_prompt && penalties.counted);
    // A sum over the row can be bounded for top-p alone, unless so hot a row leaves too much of it in the tail.
    const bool can_bound =
        !(needs_kept | is_masked | is_processed | is_leased | any(kAdjustingFlags & ~kFlag<Penalties>) |
          any(kFlag<Forced> | kFlag<TopPBase> | kFlag<TopPDecay>) | (scores & Score::ADJUSTED) | !is_wide) &&
        parameters<Temperature>().temperature < 1.5f;
    is_lazy =
        looks_up_counts && draws && (!sums_kept || can_bound) && !any(kFlag<TopNSigma>) && penalties.only_lowers();
  }
  const bool shifted = is_beam & !is_processed & any(kFlagsWith<Trait::kChangesValues>);
  const bool has_edits = any(kFlagsWith<Trait::kEdits> & ~(walks_counts ? 0 : kFlag<Penalties>));
  const bool is_dense = is_processed | shifted | any(kFlag<EmbeddingBias>);

  Plan plan{};
  plan.tables_in_lease = is_leased;
  plan.active = true, plan.streams = streams, plan.is_beam = is_beam, plan.greedy = greedy;
  plan.has_edits = has_edits, plan.shifted = shifted, plan.is_dense = is_dense;
  plan.looks_up_counts = looks_up_counts, plan.lazy_penalties = is_lazy, plan.walks_counts = walks_counts;
  plan.adjusted = !shifted & (has_edits | is_dense | plan.streams_counts() | is_masked);
  plan.sums_raw = is_beam | scores_raw | ((scores & Score::RAW_LOGPROB) != 0);
  plan.sums_moment = scores_raw & ((scores & Score::ENTROPY) != 0);
  plan.sums_kept = sums_kept, plan.needs_kept = needs_kept, plan.draws = draws;
  plan.has_noise_bounds =
      draws & is_wide & !needs_kept & !(is_lazy & (plan.adjusted | is_leased | any(kFlag<TopP>) & !sums_kept));
  plan.has_preliminaries = plan.sums_raw | sums_kept & !is_lazy | any(kFlag<TopNSigma> | kFlag<MinTokens>);
  plan.has_table = has_table, plan.refines = refines,
  plan.sums_kept_moment = sums_kept & any(kFlagsWith<Trait::kNeedsEntropy>) & !any(kFlag<TopP>);
  plan.prepares = any(kFlagsWith<Trait::kPrepares | Trait::kNeedsEntropy>);
  plan.is_alone = draws & (is_plain || !(proposes(launch) || has_other_nodes() || row().proposal.listed));
  plan.commits_at_once = plan.is_alone & !scores & !refines & !any(kFlag<Repetition>);
  const float inverse_temperature = greedy ? 1 : __fdividef(1, parameters<Temperature>().temperature);
  row().plan = plan, row().counter = row().position = position, row().score_flags = scores;
  row().filter_temperature = any(kFlag<TemperatureLast>) ? 1 : parameters<Temperature>().temperature;
  row().inverse_temperature = any(kFlag<TemperatureLast>) ? 1 : inverse_temperature;
  row().raw_inverse_temperature = scores & Score::TEMPERED ? inverse_temperature : 1;
  if (!kFast) row().header.flags = flags;
  if (wanted & !streams && !row().error)
    row().error = row().logits_row < 0 ? RowError::MISPLACED : RowError::UNPROCESSED;
}
