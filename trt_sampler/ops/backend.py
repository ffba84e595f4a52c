"""What both implementations of the ops do with checked arguments, and the choice between them."""

from typing import Protocol

from torch import Tensor

from trt_sampler.layout import Ties
from trt_sampler.ops import cuda_impl, torch_impl
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.ops.gate import require_flashinfer


class OpsBackend(Protocol):
    """Results are contiguous. A bad row gives token -1, probabilities of 0, and logits of -inf."""

    def mask_top_k(self, logits: Tensor, filters: FilterArgs) -> Tensor: ...

    def filter_logits(self, logits: Tensor, filters: FilterArgs) -> Tensor: ...

    def softmax(self, logits: Tensor, filters: FilterArgs) -> Tensor: ...

    def compute_probs(self, logits: Tensor, filters: FilterArgs, ties: Ties) -> Tensor: ...

    def renorm_top_p(self, weights: Tensor, filters: FilterArgs) -> Tensor: ...

    def draw_from_probs(
        self, weights: Tensor, filters: FilterArgs, seed: Tensor, offset: Tensor, check_nan: bool
    ) -> Tensor: ...

    def draw_from_logits(
        self, logits: Tensor, filters: FilterArgs, ties: Ties, seed: Tensor, offset: Tensor
    ) -> tuple[Tensor, Tensor]: ...


def ops_backend(rows: Tensor) -> OpsBackend:
    """The gate holds for both."""
    require_flashinfer()
    return cuda_impl if rows.is_cuda and rows.shape[0] else torch_impl
