"""The names in vLLM that bear on sampling, and that the plug-in honours, refuses, or can safely leave to vLLM.

Add a name only once you have read what it does. `python -m tests.engines.try_release vllm` lists a release's new ones.
"""

from typing import Any

from vllm import SamplingParams, envs

from trt_sampler.integrations import plug_in

NAMES: plug_in.Names = {
    "0.35.0": {
        "AttentionConfig": "indexer_logits_dtype indexer_sparse_logits",
        "BadWordsState": "bad_word_offsets bad_word_token_ids num_bad_words req_states",
        "LogitBiasState": """
            allowed_token_ids logit_bias logit_bias_token_ids min_lens num_allowed_token_ids num_logit_bias
            num_stop_token_ids prompt_len_np restore_when_all_masked stop_token_ids use_logit_bias
        """,
        "LogprobTokenIdsState": "max_num_reqs num_token_ids token_ids",
        "ModelConfig": "logits_processors logprobs_mode max_logprobs return_sampling_mask seed use_fp64_gumbel",
        "ObservabilityConfig": "kv_cache_metrics_sample",
        "ParallelConfig": "enable_batch_sharded_sampling",
        "PenaltiesState": """
            _new_penalties_reqs device frequency_penalty output_bin_counts presence_penalty prompt_bin_mask
            repetition_penalty req_states use_penalty
        """,
        "PromptLogprobsWorker": """
            device in_progress_prompt_logprobs logprobs_mode max_num_reqs num_prompt_logprobs prompt_logprob_start
            token_id_scores uses_prompt_logprobs
        """,
        "RejectionSampler": """
            enable_adaptive_verification fly_entropy_threshold fly_entropy_top_k fly_window_size num_speculative_steps
            sampler synthetic_conditional_rates use_block_verification watermark_key
        """,
        "Sampler": """
            compute_nans logits_processors logprob_token_ids_state logprobs_mode may_mask_logits needs_logits_processing
            num_speculative_tokens penalties_state req_states return_sampling_mask sampling_states thinking_budget_state
            trace_replay_state use_flashinfer use_fp64_gumbel use_xpu_sampler
        """,
        "SamplingParams": """
            allowed_token_ids bad_words detokenize extra_args flat_logprobs frequency_penalty ignore_eos
            include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n output_kind
            output_text_buffer_length presence_penalty prompt_logprob_start prompt_logprob_token_ids prompt_logprobs
            repetition_detection repetition_penalty routed_experts_prompt_start seed skip_clone
            skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
            stream_interval structured_outputs temperature thinking_token_budget top_k top_p trace_decode_token_ids
            watermarking
        """,
        "SamplingStates": "max_num_reqs min_p num_logprobs seeds seeds_set temperature top_k top_p vocab_size",
        "SchedulerConfig": "watermark",
        "SpeculativeConfig": """
            attention_backend code_revision draft_decode_context_parallel_size draft_enable_eplb
            draft_lm_head_quantization draft_load_config draft_model_config draft_parallel_config draft_sample_method
            draft_tensor_parallel_size dspark_draft_topk enable_adaptive_verification enforce_eager
            fly_entropy_threshold fly_entropy_top_k fly_window_size index_share_for_mtp_iteration kv_cache_dtype
            max_model_len method model moe_backend num_speculative_tokens num_speculative_tokens_per_batch_size
            parallel_drafting prefill_context_kv_only prompt_lookup_max prompt_lookup_min quantization
            rejection_sample_method revision speculator_options subfolder suffix_decoding_corpus_tokens
            suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
            suffix_decoding_min_token_prob synthetic_acceptance_length synthetic_acceptance_rates target_model_config
            target_parallel_config tensor_parallel_size use_local_argmax_reduction xpress_topc
        """,
        "ThinkingBudgetState": """
            _budget_dirty _reset_reqs cached_last_end cached_last_start cached_scan_pos device enabled max_num_reqs
            natural_reasoning_end_token_ids reasoning_end_token_ids reasoning_start_token_ids req_states
            thinking_token_budget use_thinking_budget
        """,
        "TraceReplayState": "device max_num_reqs req_states trace_len trace_token_ids",
        "VllmConfig": "watermark_config",
        "environ": """
            VLLM_BATCH_INVARIANT VLLM_COMPUTE_NANS_IN_LOGITS VLLM_RAISE_ON_LOGIT_NANS
            VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB VLLM_SPARSE_INDEXER_MAX_LOGITS_MB VLLM_USE_FLASHINFER_SAMPLER
            VLLM_XPU_USE_SAMPLER_KERNEL
        """,
    },
    "0.36.0": {
        "SamplingStates": "draft_temperature draft_temperature_scale",
        "SpeculativeConfig": "draft_temperature_scale prefill_skip_draft_verification",
    },
}


def survey(runner: Any, config: Any) -> plug_in.Survey:
    """The engine's options, and the state of the samplers that vLLM has built."""
    found = plug_in.survey_variables(envs.environment_variables) | plug_in.survey_request(SamplingParams)
    for name, options in {"": config, **vars(config)}.items():
        if hasattr(options, "__dataclass_fields__"):
            found |= plug_in.survey_options(options, "" if name == "speculative_config" else plug_in.ABOUT_SAMPLING)
    sampler, states = runner.sampler, runner.sampler.req_states
    owners = (
        *(sampler, sampler.sampling_states, *sampler.logits_processors[:3], sampler.logprob_token_ids_state),
        *(sampler.thinking_budget_state, sampler.trace_replay_state, runner.rejection_sampler),
        runner.prompt_logprobs_worker,
    )
    shared = (config, *vars(config).values(), states, *vars(states).values())
    return found | plug_in.survey_state([owner for owner in owners if owner is not None], shared)
