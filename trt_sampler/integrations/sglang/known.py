"""The names in SGLang that bear on sampling, and that the plug-in honours, refuses, or can safely leave to SGLang.

Add a name only once you have read what it does. `python -m tests.engines.try_release sglang` lists the new ones.
"""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.sampling.sampling_params import SamplingParams

from trt_sampler.integrations import plug_in

NAMES: plug_in.Names = {
    "1.0.1": {
        "PenaltyStatePool": "device free_indices kinds num_indices pending_init pending_params tables vocab_size",
        "Sampler": """
            cp_sync_group enable_deterministic output_logprob_processor rl_on_policy_target sampling_mask_max_tokens
            tp_sync_group use_ascend_backend use_log_softmax_logprob
        """,
        "SamplingParams": """
            beam_width custom_params ebnf ebnf_full_assistant frequency_penalty ignore_eos is_normalized json_schema
            logit_bias max_new_tokens min_new_tokens min_p n no_stop_trim presence_penalty regex repetition_penalty
            sampling_seed skip_special_tokens spaces_between_special_tokens stop stop_regex stop_regex_max_len
            stop_regex_strs stop_str_max_len stop_strs stop_token_ids stream_interval structural_tag temperature top_k
            top_p watermark
        """,
        "SamplingParamsPool": """
            has_seed_host logit_bias_store penalty_indices_host penalty_state_pool table top_ks_host uses_min_p_host
            uses_top_p_host watermark_candidates_host
        """,
        "ServerArgs": """
            disaggregation_max_top_logprobs_num dsa_paged_mqa_logits_backend enable_custom_logit_processor
            enable_deterministic_inference enable_watermark mlx_enable_sampling preferred_sampling_params
            prefill_delayer_kv_high_watermark prefill_delayer_token_usage_low_watermark random_seed
            remote_instance_weight_loader_seed_instance_ip remote_instance_weight_loader_seed_instance_service_port
            remote_instance_weight_loader_start_seed_via_transfer_engine sampling_backend sampling_defaults
            sampling_mask_max_tokens speculative_accept_threshold_acc speculative_accept_threshold_single
            speculative_adaptive speculative_adaptive_config speculative_algorithm speculative_attention_mode
            speculative_boundary_reduction speculative_draft_attention_backend speculative_draft_kv_cache_dtype
            speculative_draft_load_format speculative_draft_model_path speculative_draft_model_quantization
            speculative_draft_model_revision speculative_draft_sink_size speculative_draft_window_size
            speculative_dsa_topk_backend speculative_eagle_topk speculative_enable_w4a4_mxfp4_megamoe
            speculative_moe_a2a_backend speculative_moe_runner_backend speculative_ngram_capacity
            speculative_ngram_external_corpus_max_tokens speculative_ngram_external_corpus_path
            speculative_ngram_external_sam_budget speculative_ngram_match_type speculative_ngram_max_bfs_breadth
            speculative_ngram_max_trie_depth speculative_ngram_min_bfs_breadth speculative_num_draft_tokens
            speculative_num_steps speculative_token_map speculative_use_block_verification
            speculative_use_rejection_sampling watermark_algorithm watermark_config watermark_context_history_size
            watermark_context_window watermark_default_enabled watermark_enforce_all watermark_key watermark_key_b
            watermark_keys watermark_max_probability watermark_mixing_probability watermark_ngram_len
            watermark_num_candidates watermark_skip_first_ngram_calls
        """,
        "environ": """
            SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_COMPARISON_TEST SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM
            SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_FALLBACK_VARIANT SGLANG_CHECK_KV_PAGE_INVARIANTS
            SGLANG_DETERMINISTIC_NCCL_NCHANNELS SGLANG_DFLASH_EAGER_DRAFT_SAMPLER SGLANG_DSA_INDEXER_BF16_LOGITS
            SGLANG_DSA_MQA_LOGITS_FREE_MEM_FRACTION SGLANG_DSA_TOPK_FLASHINFER_DETERMINISTIC
            SGLANG_DSV4_FP4_LOGITS_BUDGET_MB SGLANG_ENABLE_DETERMINISTIC_FLASHINFER_BI_KERNELS
            SGLANG_ENABLE_DETERMINISTIC_INFERENCE SGLANG_ENABLE_DISAGG_SAMPLING_MASK SGLANG_ENABLE_FAST_INPUT_LOGPROBS
            SGLANG_ENABLE_LILICORR_SAMPLING SGLANG_ENABLE_LOGPROB_CHUNK SGLANG_ENABLE_NAN_LOGITS_CHECK
            SGLANG_FP8_PAGED_MQA_LOGITS_TORCH SGLANG_INVARIANT_CHECK SGLANG_LILICORR_REQUIRE_SAMPLING
            SGLANG_LOGPROB_CHUNK_SIZE SGLANG_OPT_DSV41_BF16_INDEX_LOGITS SGLANG_OPT_SPEC_COMPACT_VERIFY_SAMPLING
            SGLANG_OPT_SPEC_FUSED_TOP_P_MASS SGLANG_OPT_USE_FUSED_DRAFT_SAMPLE SGLANG_OPT_USE_GUMBEL_SAMPLE
            SGLANG_RESIZE_RESAMPLE SGLANG_RETURN_ORIGINAL_LOGPROB SGLANG_ROCM_MUSE_SHARDED_GREEDY_LOGITS
            SGLANG_SANITIZE_NAN_LOGITS SGLANG_TRACE_LOGITS_E2E SGLANG_TRACE_LOGITS_E2E_SYNC SGLANG_TRACE_SAMPLER_E2E
        """,
    },
}


def survey_settings(server_args: Any) -> plug_in.Survey:
    return (
        plug_in.survey_options(server_args, plug_in.ABOUT_SAMPLING)
        | plug_in.survey_options(server_args, "^speculative_(?!(dflash|dfly|domino|dspark)_)")  # those verify alone
        | plug_in.survey_variables(vars(type(envs)))
        | plug_in.survey_request(SamplingParams)
    )


def survey_sampler(sampler: Any, pool: Any) -> plug_in.Survey:
    """Of SGLang's own `Sampler` and `SamplingParamsPool`. The hook on `write` is ours."""
    return plug_in.survey_state([sampler, pool, pool.penalty_state_pool], skip=[*vars(torch.nn.Module()), "write"])
