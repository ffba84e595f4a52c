"""The public face of the ops, and the only importer of `trt_sampler.ops`.

`__all__` is the public API. The names imported `as` themselves serve the rest of this package.
Importing this module imports no FlashInfer and touches no GPU.
"""

from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN, GREEDY_TEMPERATURE_THRESHOLD
from trt_sampler.ops.arguments import checked_rows as checked_rows
from trt_sampler.ops.arguments import sanitize_top_k
from trt_sampler.ops.arguments import seed_and_offset as seed_and_offset
from trt_sampler.ops.drawer import FlashInferDrawer as FlashInferDrawer
from trt_sampler.ops.gate import flashinfer_version as flashinfer_version
from trt_sampler.ops.gate import require_flashinfer as require_flashinfer
from trt_sampler.ops.rejection import get_rejected_indices, sample_rejected
from trt_sampler.ops.stages import (
    compute_probs_from_logits,
    filter_logits,
    softmax_op,
    top_k_mask_logits_op,
    top_p_renorm_probs_op,
)
from trt_sampler.ops.torch_only import (
    greedy_search_sampling_batch,
    safely_apply_temperature_inplace,
    top_k_top_p_sampling_batch,
)
from trt_sampler.ops.unified import (
    sampling_batch_spec_dec_one_model,
    sampling_batch_spec_dec_one_model_for_rejection,
    sampling_from_probs_op,
    top_k_sampling_from_probs_op,
    top_k_top_p_sampling_from_logits_op,
    top_p_sampling_from_probs_op,
)
from trt_sampler.ops.warm_up import warm_up_flashinfer as warm_up_flashinfer

__all__ = [
    "BEAM_SEARCH_PAD_TOKEN",
    "GREEDY_TEMPERATURE_THRESHOLD",
    "compute_probs_from_logits",
    "filter_logits",
    "get_rejected_indices",
    "greedy_search_sampling_batch",
    "safely_apply_temperature_inplace",
    "sample_rejected",
    "sampling_batch_spec_dec_one_model",
    "sampling_batch_spec_dec_one_model_for_rejection",
    "sampling_from_probs_op",
    "sanitize_top_k",
    "softmax_op",
    "top_k_mask_logits_op",
    "top_k_sampling_from_probs_op",
    "top_k_top_p_sampling_batch",
    "top_k_top_p_sampling_from_logits_op",
    "top_p_renorm_probs_op",
    "top_p_sampling_from_probs_op",
]
