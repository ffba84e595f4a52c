"""Which fields of the extension's `Call` each of a step's tensors fills. cpp/abi/launch.h has the fields."""

from trt_sampler.backends.launcher import Fields
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.engine_tensors import ChainDrafts, EngineInputs, EngineOutputs, TreeDrafts

BY_KEYWORD = {
    "logits": Fields(
        "logits_data", dtype="logits_dtype", shape=("logits_num_rows", "host_logits_width"), strides=("logits_stride",)
    ),
    "draft_rows": Fields(
        "drafts_rows",
        dtype="drafts_dtype",
        shape=("", "", "drafts_width"),
        strides=("drafts_entry_stride", "drafts_stride"),
    ),
    "columns": Fields(has_columns=True),
    "first_numbers": Fields("filtered_first_numbers", shape=("filtered_num_offsets",)),
}
"""Any other keyword is the name of the only field that it fills."""

_ROWS = {
    "logits": BY_KEYWORD["logits"],
    "bitmask": Fields("overrides_bitmask", shape=("", "overrides_bitmask_stride")),
    "processed_logits": Fields("overrides_processed", shape=("overrides_num_processed",)),
    "processed_rows": Fields("overrides_processed_rows"),
}
BY_ATTRIBUTE: dict[type, dict[str, Fields]] = {
    StepInputs: {
        **_ROWS,
        "slots": Fields("batch_slots", shape=("batch_size",)),
        "logits_rows": Fields("logits_first_rows"),
        "vocab_offset": Fields("host_vocab_offset"),
        "num_nodes": Fields("batch_nodes"),
        "draft_ids": Fields("drafts_ids", shape=("", "drafts_count")),
        "draft_parents": Fields("drafts_parents"),
        "draft_columns": Fields("drafts_columns"),
    },
    StepOutputs: {
        "new_tokens": Fields("step_new_tokens"),
        "status": Fields("step_status", strides=("step_status_stride",)),
        "accepted_tokens": Fields("step_accepted_tokens"),
        "accepted_nodes": Fields("step_accepted_nodes"),
        "scores": Fields("step_scores", shape=("", "step_scores_width")),
        "num_top": Fields("step_num_top"),
        "kept_ids": Fields("step_kept_ids", shape=("", "step_kept_width")),
        "beams": Fields("step_beams"),
    },
    EngineInputs: {
        **_ROWS,
        "columns": BY_KEYWORD["columns"],
        "slots": Fields("batch_slots", is_wide="engine_slots_are_wide"),
        "num_slots": Fields("table_num_slots"),
        "lengths": Fields(column="length"),
        "seed": Fields(column="seed"),
        "depth": Fields(column="draft_depth"),
        "records": Fields("table_records", shape=("", "table_record_ints")),
        "given": Fields("overrides_tokens"),
    },
    EngineOutputs: {
        "tokens": Fields("results_tokens"),
        "counts": Fields("results_counts"),
        "rejected": Fields("results_rejected"),
        "errors": Fields("results_errors"),
        "logprob_ids": Fields("results_logprob_ids"),
        "logprobs": Fields("results_logprobs"),
        "ranks": Fields("results_ranks"),
        "kept_counts": Fields("results_kept_counts"),
        "kept_ids": Fields("results_kept_ids", shape=("", "results_kept_width")),
        "kept_masks": Fields("engine_kept_masks"),
        "row_tokens": Fields("results_row_tokens"),
        "emitted_rows": Fields("results_emitted_rows", shape=("", "results_emitted_width")),
    },
    TreeDrafts: {
        "input_ids": Fields("drafts_ids", is_wide="engine_inputs_are_wide"),
        "first_children": Fields("engine_first_children"),
        "next_siblings": Fields("engine_next_siblings"),
    },
    ChainDrafts: {
        "first_rows": Fields("logits_first_rows"),
        "input_ids": Fields("drafts_ids", shape=("engine_num_inputs",)),
        "input_indices": Fields("engine_input_indices"),
        "logits": BY_KEYWORD["draft_rows"],
    },
}


def fields_by_attribute(kind: type) -> dict[str, Fields]:
    """The table of this class, or of the one that it derives from. That of None is empty."""
    return next((BY_ATTRIBUTE[base] for base in kind.__mro__ if base in BY_ATTRIBUTE), {})


def fields_by_keyword(name: str) -> Fields:
    return BY_KEYWORD.get(name) or Fields(name)
