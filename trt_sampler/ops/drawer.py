"""The draw of `backend="flashinfer"`."""

import torch
from torch import Tensor

from trt_sampler.common.constants import NUMBERS_PER_DRAW
from trt_sampler.ops import cake, flashinfer, operators
from trt_sampler.ops.arguments import checked_filters, checked_rows
from trt_sampler.ops.gate import KernelBuildError
from trt_sampler.ops.warm_up import warm_up_flashinfer

_FIRST_CAKE_OFFSET = 1 << 62  # Cake counts on the host, far from where the device's count will ever be


class FlashInferDrawer:
    """Draws plain sampled rows through Cake where it serves them, and else as the unified ops do.

    Construction builds and launches all that `draw` can reach, and allocates Cake's workspace for good.
    It raises ImportError without FlashInfer, and RuntimeError if the kernels do not build.
    """

    def __init__(self, device: torch.device | str, vocab_size: int, max_rows: int, seed: int) -> None:
        self._vocab_size = vocab_size
        self._max_rows = max_rows
        self._cake_seed = seed % (1 << 63)
        self._cake_offset = _FIRST_CAKE_OFFSET
        self._workspace: cake.Workspace | None = None
        try:
            warm_up_flashinfer(device, vocab_size, on_build_failure="raise")
            # Outside inference mode, so that `draw` may advance the offset both in and out of it.
            with torch.inference_mode(False):
                self._seed = torch.full((1,), self._cake_seed, dtype=torch.int64, device=device)
                self._offset = torch.zeros_like(self._seed)
            if self._seed.is_cuda:
                self._warm_up()
                flashinfer.wait(self._seed.device)
        except KernelBuildError as error:
            error.args = (f'{error} backend="flashinfer" cannot run without them, whatever on_build_failure says.',)
            raise

    def draw(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, *, top_k_max: int | None
    ) -> Tensor:
        """One token a row, as int32 [rows], or -1 for a bad row, whose error the step's own kernel then finds.

        logits:      [rows <= max_rows, vocab_size] in bf16, fp16 or fp32, any strides, read only.
        temperature: fp32 [rows]. No row may be greedy.
        top_k:       int32 [rows], 0 for off.
        top_p:       fp32 [rows], 1 for off.
        top_k_max:   the largest k if every row has one, else None.
        Never syncs. Every call, and every replay of a captured call, draws with new noise.
        """
        logits = checked_rows("logits", logits)
        if len(logits) > self._max_rows or logits.shape[1] != self._vocab_size:
            raise ValueError(
                f"logits must have shape [<= {self._max_rows}, {self._vocab_size}], got {list(logits.shape)}"
            )
        filters = checked_filters(logits, temperature, top_k, top_p)
        if (
            top_k_max is not None
            and self._workspace is not None
            and not torch.cuda.is_current_stream_capturing()
            and cake.serves(logits, top_k_max)
        ):
            tokens = cake.draw(logits, filters, top_k_max, self._workspace, self._cake_seed, self._cake_offset)
            self._cake_offset += NUMBERS_PER_DRAW
        else:
            tokens, _ = operators.draw_from_logits(logits, filters, self._seed, self._offset, True)
            self._offset += 1
        return tokens

    def _warm_up(self) -> None:
        logits = self._seed.new_zeros(1, self._vocab_size, dtype=torch.float32)
        half = logits.new_full((1,), 0.5)
        self.draw(logits, half, logits.new_zeros(1, dtype=torch.int32), half, top_k_max=None)
        if not cake.serves(logits, 1):
            return
        self._workspace = cake.make_workspace(self._max_rows, logits.device)
        for top_k_max in (2, cake.MAX_TOP_K):  # a small k takes one kernel, a large one may take two
            top_k = logits.new_full((1,), top_k_max, dtype=torch.int32)
            self.draw(logits, half, top_k, half, top_k_max=top_k_max)
