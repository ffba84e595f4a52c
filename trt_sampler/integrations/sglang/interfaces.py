"""What the plug-in relies on in SGLang. An owner is a module of `sglang.srt` or a class, and spaces part the names."""

import inspect
import pkgutil
from typing import Any, NamedTuple

from trt_sampler.integrations.plug_in import SGLANG


class Interfaces(NamedTuple):
    """signatures: the parameters of what the plug-in calls or takes the place of.
    members:    what it reads or writes.
    calls:      for a function, the hooked names that it must still use, or those hooks would have no effect.
    """

    signatures: dict[str, dict[str, str]]
    members: dict[str, str]
    calls: dict[str, str]

    def require(self) -> None:
        for owner, signatures in self.signatures.items():
            SGLANG.require_signatures(find(owner), {name: words.split() for name, words in signatures.items()})
        for owner, members in self.members.items():
            SGLANG.require_members(find(owner), members.split())
        for caller, names in self.calls.items():
            if unused := sorted({*names.split()} - {*inspect.unwrap(find(caller)).__code__.co_names}):
                raise SGLANG.refusal(f"its {caller} no longer uses {unused[0]}, so a hook would have no effect")


def find(owner: str) -> Any:
    try:
        return pkgutil.resolve_name(f"sglang.srt.{owner}")
    except (ImportError, AttributeError) as error:
        raise SGLANG.refusal(f"it has no usable sglang.srt.{owner} ({error})") from error


SAMPLING = Interfaces(
    {
        "layers.logprob_processor:LogprobResult": {"write_output_to": "logits_output"},
        "layers.logprob_processor:OutputLogprobProcessor": {
            "compute_logprobs": "logprobs top_logprobs_nums token_ids_logprobs batch_next_token_ids",
        },
        "layers.sampler": {
            "register_sampler_backend": "backend factory",
            "_SamplingMaskCapture": "weights token_ids selected_weight batch_rows",  # as `kept_sets.Capture` has
        },
        "layers.sampler:Sampler": {
            "_sync_token_ids_across_tp": "batch_next_token_ids sampling_info",
            "_build_sampling_mask_output": "batch_next_token_ids sampling_mask_capture support_capture_indices",
            "_build_greedy_sampling_mask_output": "batch_indices batch_next_token_ids support_capture_indices",
        },
        "managers.req:Req": {"request_discard": "reason", "request_finish": "reason"},
        "managers.scheduler:Scheduler": {
            "process_batch_result": "batch result",
            "still_in_batch": "req",
            "_pp_prepare_tensor_dict": "result batch",
            "_pp_prep_batch_result": "batch mb_metadata pp_outputs",
        },
        "sampling.grammar_mask": {"apply_grammar_mask": "logits sampling_info"},
        "sampling.logit_bias": {"LogitBiasEntries": "token_ids values"},
        "sampling.penalties": {
            "_stop_token_ids": "req vocab_size",
            "PenaltyTables": "counts lens params stop_token_ids",
        },
        "sampling.penalties:PenaltyRows": {"commit": "token_ids accept_mask"},
        "sampling.sampling_params_pool:SamplingParamsPool": {"write": "reqs"},
        "sampling.sampling_pipeline:SamplingPipeline": {
            "sample": "logits_output forward_batch observer graph_token_ids uncommitted_output_ids",
        },
    },
    {
        "layers.logits_processor:LogitsProcessorOutput": """next_token_logits next_token_logprobs sampling_mask_output
            next_token_top_logprobs_val next_token_top_logprobs_idx gather_vocab_shard""",
        "layers.sampler": "SGLANG_RETURN_ORIGINAL_LOGPROB",
        "managers.req:Req": "logit_bias_entries set_finish_with_abort",
        "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor": "resolve_output_ids",
        "sampling.sampling_batch_info:SamplingBatchInfo": """temperatures penalties facts sampling_mask_batch_indices
            sampling_mask_top_ks sampling_support_logprobs_capture_indices""",
        "sampling.sampling_batch_info:SamplingFacts": """all_greedy grammar penalties logit_bias sanitize
            custom_logit_processor""",
        "sampling.sampling_pipeline:SamplingPipeline": "sampler watermark compute_logprobs_only",
    },
    {
        "managers.scheduler:Scheduler._finish_generate_request": "_add_request_to_queue",
        "managers.scheduler:Scheduler.event_loop_normal": "run_batch process_batch_result",
        "model_executor.model_runner:ModelRunner.sample": "sampling_pipeline",
        "sampling.sampling_params_pool:SamplingParamsPool.admit": "write",
    },
)
VERIFYING = Interfaces(
    {
        "managers.scheduler_components.internal_state:SchedulerInternalStateController": {
            "_validate_accept_threshold": "key value"
        },
        "sampling.grammar_mask": {"build_verify_grammar_mask": "grammars tree vocab_size device"},
        "sampling.sampling_pipeline:SamplingPipeline": {"bind_verify": "batch rows"},
        "sampling.sampling_pipeline:VerifyStep": {
            "adjust": "logits_output host_tree barrier",
            "commit": "accept logits_output",
        },
        "speculative.eagle_worker_common": {
            "eagle_sample": """verify_input batch logits_output logits sampling_info watermark uno_target_max_top_k
                simulated_acc_len simulated_acc_len_rng sparse_bonus_argmax local_keys"""
        },
    },
    {"speculative.eagle_info:EagleVerifyInput": "retrieve_next_token retrieve_next_sibling max_tree_depth tree_topk"},
    {
        "speculative.eagle_post_verify_graphs:_sample": "eagle_sample",
        "speculative.eagle_worker_common:accept_draft_tree": "eagle_sample",
        "speculative.eagle_worker_common:run_eagle_verify": "sampling_pipeline bind_verify accept_draft_tree",
    },
)
DRAFTING = Interfaces(
    {
        "speculative.eagle_worker_v2:EagleDraftWorker": {
            "draft_forward": "forward_batch greedy",
            "_draft_extend_for_decode": "batch batch_result iteration_ids",
            "_run_draft_extend_for_prefill": """batch target_hidden_states next_token_ids mm_input_embeds iteration_ids
                write_cols""",
        },
    },
    {"speculative.eagle_info:EagleDraftInput": "topk_index"},
    {
        "speculative.eagle_worker_v2:EagleDraftWorker.draft": "draft_forward",
        "speculative.eagle_worker_v2:EagleDraftWorker.draft_forward": "draft_runner forward",
        "speculative.eagle_worker_v2:EagleDraftWorker._draft_extend_for_decode": "draft_runner forward execute",
        "speculative.eagle_worker_v2:EagleDraftWorker._draft_extend_for_prefill": "_run_draft_extend_for_prefill",
        "speculative.eagle_worker_v2:EAGLEWorkerV2.forward_batch_generation": "_draft_extend_for_decode",
    },
)
