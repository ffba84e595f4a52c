"""The sampler that SGLang calls once a step, with logits that it has already penalised, masked and biased."""

import functools
import hashlib
import logging
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers import sampler as stock
from sglang.srt.runtime_context import get_device, get_parallel, get_spec, process_model_config
from torch import Tensor

from trt_sampler.integrations.plug_in import SGLANG
from trt_sampler.integrations.sglang import kept_sets, known, logprobs, self_check
from trt_sampler.integrations.sglang.launcher import Launcher

logger = logging.getLogger(__package__)

_INHERITED = ("cp_sync_group", "enable_deterministic", "output_logprob_processor", "tp_sync_group")


class FusedSampler(stock.Sampler):
    """It draws every token in one launch, and leaves the logits as they are."""

    def __init__(self) -> None:
        super().__init__()
        SGLANG.require_members(self, _INHERITED)
        self._tempers_logprobs = not stock.SGLANG_RETURN_ORIGINAL_LOGPROB
        device = torch.device(get_device().device)
        vocab_size = process_model_config().vocab_size
        self._launcher = Launcher(vocab_size, device, self._shared_seed(device), self._tempers_logprobs, logger)
        if SGLANG.is_new():
            theirs = stock.Sampler()
            SGLANG.require_nothing_unknown(known.NAMES, known.survey_sampler(theirs))
            self_check.run(self, theirs, vocab_size, device)
        _announce(device, get_spec().speculative_algorithm)

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int] | None],
        positions: Tensor,
    ) -> Tensor:
        """Returns int64 [B]. SGLang passes `logprob_logits` only with a watermark, which start-up refuses."""
        logits, info = logits_output.next_token_logits, sampling_info
        if not logits.shape[0]:  # an idle rank, under data-parallel attention
            return logits.new_empty(0, dtype=torch.int64)

        num_top = None
        # Deterministic mode promises the very bits that scoring the same tokens as a prompt gives.
        if return_logprob and not self.enable_deterministic:
            num_top = logprobs.num_top_in_launch(info, top_logprobs_nums, token_ids_logprobs, self._tempers_logprobs)
        out = self._launcher.step(logits, info, positions, num_top, kept_sets.width_in_launch(info))
        tokens = out.tokens

        if num_top is not None:
            logprobs.write(out, top_logprobs_nums, logits_output)
        elif return_logprob:
            dense = logprobs.of_every_token(logits, info, self._tempers_logprobs)
            scores = self.output_logprob_processor.compute_logprobs(
                dense, top_logprobs_nums, token_ids_logprobs, tokens
            )
            scores.write_output_to(logits_output)

        kept = None if out.kept_counts is None else kept_sets.capture(out, logits, info)
        self._sync_token_ids_across_tp(tokens, info)  # in place
        if (rows := info.sampling_mask_batch_indices) is not None:
            with_logprobs = info.sampling_support_logprobs_capture_indices
            logits_output.sampling_mask_output = (
                self._build_greedy_sampling_mask_output(rows, tokens, with_logprobs)
                if kept is None
                else self._build_sampling_mask_output(tokens, kept, with_logprobs)
            )
        return tokens

    __call__ = forward  # a module's own call looks for hooks, which is felt in a step this short

    def _shared_seed(self, device: torch.device) -> int:
        """The same on the ranks that sample one batch, and unrelated on those that sample others.

        It has to be sent, since each node picks its own `random_seed`, and SGLang reconciles them only later.
        """
        identity = repr((get_device().random_seed, get_parallel().dp_rank, dist.get_rank()))
        digest = hashlib.blake2b(identity.encode(), digest_size=7).digest()
        seed = torch.tensor([int.from_bytes(digest, "little")], device=device)
        for group in (self.tp_sync_group, self.cp_sync_group):
            if group is not None and dist.get_world_size(group) > 1:
                dist.broadcast(seed, dist.get_global_rank(group, 0), group)
        return int(seed)


@functools.cache  # a draft model's runner builds a sampler too
def _announce(device: torch.device, algorithm: str | None) -> None:
    if algorithm:
        logger.warning("%s With %s it has no part in a step that verifies drafts.", SGLANG.greeting(device), algorithm)
    else:
        logger.info(SGLANG.greeting(device))
