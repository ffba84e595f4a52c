"""TRL's `GRPOTrainer` on this sampler, which it trains on the distribution that the tokens were drawn from."""

import copy
import inspect
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor
from trl.trainer.utils import entropy_from_logits

from trt_sampler.common import checks
from trt_sampler.integrations.params import from_generation_config
from trt_sampler.integrations.transformers import generate
from trt_sampler.integrations.transformers.keywords import KEYWORDS
from trt_sampler.rl import Rollout, replay_logprobs
from trt_sampler.rl.policy import Policy
from trt_sampler.rl.rollout import position_ids

__all__ = ["GRPOTrainer"]

_TESTED_VERSION = "1.20"
_DEFAULT_KEPT_IDS = 512
_SET_HERE = ("seed", "logprobs", "logprobs_mode", "return_kept_ids")
_NOT_SCORED = -100  # the label of a prompt's tokens and of padding
_MOST_BANNED_MASS = 0.999  # beyond it, fp32 says too little of the mass that is left


@dataclass(frozen=True)
class _KeptSets:
    """A batch's sets, aligned with its `input_ids`.

    TRL pads, shuffles and splits lists of ids with the rest of a batch, and has no place for more. So each set travels
    behind two numbers: `-1 - count`, which is neither an id nor TRL's padding, and its offset.

    counts:  [B, L]; 0 where nothing was drawn, as at a tool's result.
    offsets: [B, L], how many tokens the turn had before this one.
    ids:     [B, L, width], and none of a set that overflowed.
    """

    counts: Tensor
    offsets: Tensor
    ids: Tensor

    @staticmethod
    def packed(ids: np.ndarray, count: int, offset: int) -> np.ndarray:
        return np.concatenate([[-1 - count, offset], ids[: count if count <= len(ids) else 0]], dtype=np.int64)

    @classmethod
    def unpacked(cls, packed: Tensor, labels: Tensor) -> "_KeptSets":
        is_drawn = (packed[..., 0] < -1) & (labels != _NOT_SCORED)
        return cls((-1 - packed[..., 0]) * is_drawn, packed[..., 1] * is_drawn, packed[..., 2:])

    @property
    def overflowed(self) -> Tensor:
        return self.counts > self.ids.shape[2]


class GRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`. This sampler's own settings go in the config's `generation_kwargs`.

    replay: whether a token's logprob is taken as the sampler's was: within its kept set, and after any biases and
            penalties. If not, it is over the model's whole vocabulary, as in TRL.

    Raises ValueError, at the latest with the first batch, for a config that would generate without this sampler or that
    could not be replayed; and RuntimeError if TRL lacks what it relies on, or turns out not to call the sampler.
    """

    def __init__(self, *args: Any, replay: bool = True, **kwargs: Any) -> None:
        _require_hooks()
        self.replay = checks.boolean("replay", replay)
        _refuse_bypasses(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        self._own = {name: value for name, value in (self.args.generation_kwargs or {}).items() if name in KEYWORDS}
        self._width = checks.integer("max_kept_ids", self._own.pop("max_kept_ids", _DEFAULT_KEPT_IDS), low=1)
        self._vocab_size = self.model.config.get_text_config().vocab_size
        self._takes_positions = _takes_positions(self.model)
        # transformers adds the model's own config only when it generates, so the first batch is checked again.
        asked = {name: getattr(self.generation_config, name) for name in ("do_sample", "top_k", "typical_p")}
        unlimited = replace(from_generation_config(asked), max_tokens=None)
        self._set_policy(Policy(replace(unlimited, **self._own)))

    def _set_policy(self, policy: Policy) -> None:
        top_k = 1 if policy.params.greedy else policy.params.top_k or 0
        can_overflow = min(top_k if top_k > 0 else self._vocab_size, self._vocab_size) > self._width
        if self.replay:
            policy.require_replayable(self._width if can_overflow else None, ", or set replay=False")
        self._policy = policy

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[list[Any], list[Any], list[Any] | None]:
        """TRL prepares the inputs and the model as usual, and its call of `generate` is taken over."""
        model, rollouts = self.accelerator.unwrap_model(self.model_wrapped), []
        model_generate, was_patched = model.generate, "generate" in vars(model)

        def generate_here(*, generation_config: Any, **inputs: Any) -> Tensor:
            config = copy.copy(generation_config)
            config.return_dict_in_generate = True
            keywords = self._keywords(len(inputs["input_ids"]))
            output = model_generate(**inputs, **keywords, generation_config=config, custom_generate=generate)
            rollouts.append(output.rollout)
            return output.sequences

        model.generate = generate_here
        try:
            super()._generate_single_turn(*args, **kwargs)
        finally:
            del model.generate
            if was_patched:
                model.generate = model_generate
        if len(rollouts) != 1:
            raise RuntimeError(f"TRL {trl.__version__} called trt_sampler {len(rollouts)} times for a batch, not once")
        self._set_policy(rollouts[0].policies[0])
        return self._as_lists(rollouts[0])

    def _keywords(self, num_prompts: int) -> dict[str, Any]:
        return {
            **self._own,
            "seed": torch.randint(1 << 62, (num_prompts,), device="cpu"),  # even if the model's config has one
            "logprobs": 0,
            "logprobs_mode": "processed",
            "max_kept_ids": self._width if self.replay else None,
            "tokenizer": self._tokenizer,
        }

    def _as_lists(self, rollout: Rollout) -> tuple[list[Any], list[Any], list[Any] | None]:
        """The tokens, logprobs and kept sets, as TRL takes them from vLLM."""
        assert rollout.logprobs is not None
        lengths = rollout.completion_mask.sum(1).tolist()
        self._log_metric("trt_sampler/tokens", sum(lengths))
        tokens, logprobs = (
            [row[:length] for row, length in zip(values.tolist(), lengths, strict=True)]
            for values in (rollout.completion_ids, rollout.logprobs)
        )
        if rollout.kept_ids is None or rollout.kept_counts is None:
            return tokens, logprobs, None
        ids, counts = rollout.kept_ids.cpu().numpy(), rollout.kept_counts.cpu().numpy()
        self._log_metric("trt_sampler/overflow_ratio", float((counts > ids.shape[2]).sum() / sum(lengths)))
        sets = [list(map(_KeptSets.packed, ids[row], counts[row], range(length))) for row, length in enumerate(lengths)]
        return tokens, logprobs, sets

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_per_token_logps_and_entropies(partial(self._score, model), *args, **kwargs)

    def _score(self, model: Any, *, labels: Tensor, support_ids: Tensor | None = None, **inputs: Any) -> Any:
        """Stands in for the model where TRL scores tokens. TRL's fused head serves wherever it is exact."""
        if self._takes_positions:  # without them, padding would shift a prompt from where it was generated
            inputs.setdefault("position_ids", position_ids(inputs["attention_mask"]))
        if support_ids is None:
            return model(**inputs, labels=labels)
        sets = _KeptSets.unpacked(support_ids, labels)
        if not self._policy.changes_logits:
            if not sets.overflowed.any():
                undrawn = labels.clamp(min=-1).where(sets.counts == 0, -1)  # such a token is its own set
                return model(**inputs, labels=labels, support_ids=torch.cat([undrawn[..., None], sets.ids], 2))
            if (outputs := self._score_unfiltered(model, labels, sets, inputs)) is not None:
                return outputs
        return self._score_from_logits(model, labels, sets, inputs)

    def _score_unfiltered(self, model: Any, labels: Tensor, sets: _KeptSets, inputs: dict[str, Any]) -> Any:
        """On the fused head, if each set is one token or the vocabulary less a few banned ids. Otherwise None."""
        always, early = self._policy.bans()
        is_early, had_choice = sets.offsets < (self._policy.params.min_tokens or 0), sets.counts > 1
        is_whole = sets.counts == self._vocab_size - len(always) - len(early) * is_early
        if len(always) + len(early) > self._width or (had_choice & ~is_whole).any():
            return None
        banned = labels.new_tensor([always + [-1] * len(early), always + early])[is_early.long()]
        outputs = model(**inputs, labels=labels, score_ids=banned if banned.numel() else None)
        if banned.numel():
            mass = (outputs.score_log_probs.exp() * ((banned >= 0) & had_choice[..., None])[:, 1:]).sum(2)
            if mass.max() > _MOST_BANNED_MASS:
                return None
            outputs.log_probs = outputs.log_probs - (-mass).log1p()
        outputs.log_probs = outputs.log_probs * had_choice[:, 1:]
        return outputs

    def _score_from_logits(self, model: Any, labels: Tensor, sets: _KeptSets, inputs: dict[str, Any]) -> Any:
        scored, policy = labels != _NOT_SCORED, self._policy
        start = max(int(scored.any(0).int().argmax()), 1)
        del inputs["fused_lm_head"]
        outputs = model(**inputs, use_cache=False, logits_to_keep=labels.shape[1] - start + 1)
        logits = adjusted = outputs.logits[:, start - labels.shape[1] - 1 : -1]
        if policy.changes_logits or policy.bans_tokens:
            ids, mask = inputs["input_ids"], inputs["attention_mask"]
            prompts = [row[real != 0] for row, real in zip(ids[:, :start], mask[:, :start], strict=True)]
            by_position = (each[:, start:] for each in (ids, sets.offsets, sets.overflowed))
            adjusted = torch.stack(list(map(policy.adjusted, logits, prompts, *by_position)))
        logprobs = replay_logprobs(
            adjusted,
            labels[:, start:],
            temperature=policy.temperature,
            kept_ids=sets.ids[:, start:],
            kept_counts=sets.counts[:, start:],
        )
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._entropy_bonus_enabled):
            entropy = entropy_from_logits(logits.float() / self.temperature) * scored[:, start:]
        log_probs, entropy = (torch.nn.functional.pad(values, (start - 1, 0)) for values in (logprobs, entropy))
        return SimpleNamespace(log_probs=log_probs, entropy=entropy, aux_loss=getattr(outputs, "aux_loss", None))


def _takes_positions(model: Any) -> bool:
    """A model that also reads images numbers its positions by rules of its own."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    is_text = model.config.get_text_config() is model.config
    return is_text and "position_ids" in inspect.signature(model.forward).parameters


def _require_hooks() -> None:
    base = trl.GRPOTrainer
    missing = [name for name in ("_generate_single_turn", "_log_metric") if not hasattr(base, name)]
    scoring = getattr(base, "_get_per_token_logps_and_entropies", None)
    if scoring is None or "sampling_mask" not in inspect.signature(scoring).parameters:
        missing.append("_get_per_token_logps_and_entropies(sampling_mask=...)")
    if missing:
        raise RuntimeError(
            f"trt_sampler relies on GRPOTrainer's {', '.join(missing)}, which TRL {trl.__version__} lacks. "
            f"It was tested with TRL {_TESTED_VERSION}"
        )


def _refuse_bypasses(arguments: dict[str, Any]) -> None:
    config = arguments.get("args")
    others = [name for name in ("use_vllm", "use_transformers_continuous_batching") if getattr(config, name, False)]
    if arguments.get("rollout_func") is not None:
        others.append("rollout_func")
    if others:
        raise ValueError(f"with {', '.join(others)}, TRL would generate without trt_sampler")
    if taken := [name for name in _SET_HERE if name in (getattr(config, "generation_kwargs", None) or ())]:
        raise ValueError(f"generation_kwargs must not hold {', '.join(taken)}, which this trainer sets")
