"""The sampler's side of the sampling loop: its steps, and the scores that they leave on the device."""

import torch
from torch import Tensor

from trt_sampler.common.transfer import upload
from trt_sampler.integrations.transformers.plan import GeneratePlan
from trt_sampler.integrations.transformers.runner import ModelRunner
from trt_sampler.request import Request
from trt_sampler.rl.rollout import Rollout, with_scores
from trt_sampler.sampler import TorchSampler
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.outputs import step_layout


class SamplerSteps:
    """Holds the requests' slots, in the order of the model's rows."""

    def __init__(self, sampler: TorchSampler, requests: list[Request], plan: GeneratePlan) -> None:
        self.slots = upload([slot for request in requests for slot in request.slots], sampler.device)
        self._sampler, self._processors, self._params = sampler, plan.processors, requests[0].params
        self._policy = plan.policy(self._params)
        self._num_kept = plan.max_kept_ids if self._params.return_kept_ids else 0
        self._kept: list[tuple[StepOutputs, int]] = []

    def run(self, runner: ModelRunner, drafts: list[int]) -> tuple[StepOutputs, Tensor]:
        """One launch. Returns its outputs, and each node's logits as transformers' processors left them."""
        device, params = self._sampler.device, self._params
        raw = logits = runner.logits_by_node()
        if self._processors:
            logits = runner.processed(self._processors, drafts)
        inputs = StepInputs(logits=logits.to(device), slots=self.slots)
        if drafts:
            inputs.draft_ids = upload(drafts, device)[None]
        if self._processors and params.wants_scores and params.logprobs_mode != "processed":
            inputs.logits, inputs.processed_logits = raw, inputs.logits.float().contiguous()
            inputs.processed_rows = torch.arange(len(raw), dtype=torch.int32, device=device)
        widths = params.logprobs or 0, len(params.logprob_token_ids or ()), self._num_kept
        _, out = step_layout(len(self.slots), 1 + len(drafts), params.wants_scores, *widths, False).allocate(device)
        self._sampler.step(inputs, out)
        return out, logits

    def keep_scores(self, out: StepOutputs, node: int) -> None:
        """Notes that this node of each entry gave the next token."""
        if out.scores is not None:
            self._kept.append((out, node))

    def rollout(self, runner: ModelRunner, lengths: Tensor) -> Rollout | None:
        """None unless scores were asked for. `lengths` counts each row's generated tokens."""
        if not self._kept:
            return None
        size, device, steps = len(self.slots), runner.ids.device, len(self._kept)

        def by_position(name: str) -> Tensor:
            columns = [getattr(out, name).unflatten(0, (size, -1))[:, node] for out, node in self._kept]
            return torch.stack(columns, 1).flatten(0, 1).to(device)

        scores = by_position("scores")
        kept_ids = scores[:, :0] if self._params.return_kept_ids else None
        if self._num_kept:
            kept_ids = by_position("kept_ids")
        rollout = Rollout(
            prompt_ids=runner.ids[:, :-steps].long(),
            prompt_mask=runner.prompt_mask.long(),
            completion_ids=runner.ids[:, -steps:].long(),
            completion_mask=(torch.arange(steps, device=device) < lengths[:, None]).long(),
            failed=torch.zeros(size, dtype=torch.bool, device=device),  # a bad row has raised
            policies=(self._policy,) * size,
        )
        return with_scores(rollout, scores, kept_ids)
