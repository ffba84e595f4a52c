"""The two decoding loops. The model keeps all its rows to the end, and the sampler skips the finished ones."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common.transfer import upload
from trt_sampler.integrations.transformers.drafting import Drafter
from trt_sampler.integrations.transformers.plan import GeneratePlan
from trt_sampler.integrations.transformers.runner import ModelRunner
from trt_sampler.integrations.transformers.steps import SamplerSteps
from trt_sampler.layout import RowError, StatusRow
from trt_sampler.request import Request
from trt_sampler.sampler import TorchSampler
from trt_sampler.speculative import SpecWorkerBase


def sample(
    runner: ModelRunner,
    sampler: TorchSampler,
    requests: list[Request],
    plan: GeneratePlan,
    streamer: Any,
    drafter: Drafter | None,
) -> Any:
    """Greedy decoding and sampling: one launch and one wait for the device a forward pass.

    With a drafter there is one row, and a pass can give it several tokens. Criteria and the streamer see each in turn.
    """
    steps, size = SamplerSteps(sampler, requests, plan), len(runner.ids)
    worker = SpecWorkerBase(sampler)
    running, lengths = np.ones(size, bool), np.zeros(size, np.int64)
    drafts: list[int] = []
    while True:
        out, logits = steps.run(runner, drafts)
        assert out.status is not None
        status = out.status.cpu().numpy()
        for row in np.flatnonzero(status[StatusRow.ERROR] * (running | (not plan.pads)))[:1]:
            raise RuntimeError(f"row {row} of the batch failed: {RowError(status[StatusRow.ERROR, row]).message}")

        for node in range(status[StatusRow.COUNT].max()):
            if node:
                runner.accept_draft()
            tokens = (out.new_tokens if out.accepted_tokens is None else out.accepted_tokens[:, node]).to(runner.ids)
            steps.keep_scores(out, node)
            if plan.wants_scores:
                runner.record("scores", _warped(runner, logits[node :: 1 + len(drafts)], tokens, plan))
            if plan.pad_id is not None and plan.pads and not running.all():
                tokens = tokens.masked_fill(upload(~running, tokens.device, torch.bool), plan.pad_id)
            runner.append(tokens)
            lengths += running
            if plan.criteria:
                running &= ~plan.criteria(runner.ids, runner.recorded.get("scores")).cpu().numpy()
            if streamer is not None:
                streamer.put(tokens.cpu())
            if not running.any():
                break
        runner.drop_drafts()
        running &= status[StatusRow.FINISH] == 0
        if not running.any():
            break
        if drafter:
            budget = min(drafter.max_drafts, (plan.params.max_tokens or 0) - int(lengths[0]) - 1)
            text = requests[0].prompt_ids + runner.ids[0, -lengths[0] :].tolist()
            drafts = drafter.draft(worker, steps.slots, text, budget)
        runner.advance(drafts)
    if streamer is not None:
        streamer.end()
    return runner.result(runner.ids, rollout=steps.rollout(runner, upload(lengths, runner.ids.device)))


def search_beams(runner: ModelRunner, sampler: TorchSampler, requests: list[Request], plan: GeneratePlan) -> Any:
    width, prompts = plan.params.num_slots, runner.ids
    groups = np.arange(len(prompts)).reshape(-1, width)  # each request's rows
    fill = plan.pad_id or 0
    steps: list[tuple[np.ndarray, np.ndarray]] = []
    while True:
        live = [at for at, request in enumerate(requests) if not request.finished]
        own = groups[live]
        rows = own.ravel() if steps else own[:, 0]
        if plan.processors or plan.wants_scores:
            scores = plan.processors(runner.ids, runner.float_logits().log_softmax(-1))
            if plan.wants_scores:
                runner.record("scores", scores)
            if plan.processors:
                plan.processed_rows.extend(scores[row] for row in rows.tolist())
        logits = runner.logits
        if len(rows) < len(logits):
            logits = logits.index_select(0, upload(rows, sampler.device))
        state = sampler.sample_async([requests[at] for at in live], logits)
        sampler.update_requests(state)
        for at in live:
            if requests[at].error is not None:
                raise RuntimeError(f"prompt {at} of the batch failed: {requests[at].error}")

        # A dead beam shadows its request's best one, so that processors see only prefixes that they allowed.
        beams = torch.stack([state.parents, state.new_tokens]).cpu().numpy().reshape(2, -1, width)
        own_parents, own_tokens = np.where(beams[0] < 0, beams[:, :, :1], beams)
        parents, tokens = groups.flatten(), np.full(groups.size, fill)
        parents[own], tokens[own] = own[:, :1] + own_parents.clip(min=0), own_tokens
        steps.append((parents, tokens))
        runner.reorder(upload(parents, prompts.device, torch.int64))
        runner.append(upload(tokens, prompts.device))
        timed_out = plan.criteria and plan.criteria(runner.ids, None).all()
        if timed_out or all(request.finished for request in requests):
            return _beam_result(runner, prompts, requests, steps, plan)
        runner.advance()


def _warped(runner: ModelRunner, logits: Tensor, tokens: Tensor, plan: GeneratePlan) -> Tensor:
    """transformers' `scores`. Its top-p breaks ties in another order, so it is kept from removing the drawn token."""
    scores, drawn = logits if plan.processors else runner.float_logits(), tokens[:, None]
    for warper in plan.warpers:
        before, scores = scores.gather(1, drawn), warper(runner.ids, scores)
        after = scores.gather(1, drawn)
        scores = scores.scatter(1, drawn, after.where(after > -math.inf, before))
    return scores


def _beam_result(
    runner: ModelRunner,
    prompts: Tensor,
    requests: list[Request],
    steps: list[tuple[np.ndarray, np.ndarray]],
    plan: GeneratePlan,
) -> Any:
    """A prompt with too few hypotheses gets rows of padding for the rest, with a score of -inf."""
    width, count = plan.params.num_slots, plan.params.n
    shape = (len(requests) * count, len(steps))
    tokens, indices = np.full(shape, plan.pad_id or 0), np.full(shape, -1, np.int32)
    scores = np.full(shape[0], -math.inf, np.float32)
    for at, request in enumerate(requests):
        if len(request.outputs) < count and plan.pad_id is None:
            raise RuntimeError(f"prompt {at} has too few hypotheses, and there is no pad_token_id to fill the rest")
        for place, output in enumerate(request.outputs, at * count):
            path = output.token_ids
            tokens[place, : len(path)], scores[place] = path, output.score
            row = at * width
            for step, (token, (parents, chosen)) in enumerate(zip(path, steps, strict=False)):
                indices[place, step] = row
                row = int(((parents == row) & (chosen == token)).argmax())
    length = int((indices >= 0).sum(1).max())
    generated = torch.from_numpy(tokens[:, :length]).to(prompts)
    return runner.result(
        torch.cat([prompts[::width].repeat_interleave(count, 0), generated], 1),
        sequences_scores=torch.from_numpy(scores).to(prompts.device) if plan.wants_scores else None,
        beam_indices=torch.from_numpy(indices[:, :length]).to(prompts.device),
    )
