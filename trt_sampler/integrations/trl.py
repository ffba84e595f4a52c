"""TRL's `GRPOTrainer` on this sampler, which it trains within the sets that the tokens were drawn from."""

import copy
import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor
from trl.trainer.utils import entropy_from_logits

from trt_sampler.common import checks
from trt_sampler.integrations.transformers import generate
from trt_sampler.integrations.transformers.keywords import KEYWORDS
from trt_sampler.rl import Rollout, replay_logprobs

__all__ = ["GRPOTrainer"]

_TESTED_VERSION = "1.20"
_DEFAULT_KEPT_IDS = 512
_SET_HERE = ("seed", "logprobs", "logprobs_mode", "return_kept_ids")
_NOT_SCORED = -100  # the label of a prompt's tokens and of padding


class GRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`. This sampler's own settings go in the config's `generation_kwargs`.

    replay: whether a token's logprob is taken within its kept set, as the sampler's was. If not, it is over the whole
            vocabulary, as in TRL.

    Raises ValueError for a config that would generate without this sampler or whose kept sets could not be replayed,
    and RuntimeError for a version of TRL that lacks what it relies on or that turns out not to call the sampler.
    """

    def __init__(self, *args: Any, replay: bool = True, **kwargs: Any) -> None:
        _require_hooks()
        self.replay = checks.boolean("replay", replay)
        _refuse_bypasses(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        if self.replay:
            self._require_listed_sets()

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
        return self._as_lists(rollouts[0])

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_per_token_logps_and_entropies(partial(self._score, model), *args, **kwargs)

    def _require_listed_sets(self) -> None:
        """A set that overflowed is replayed as the best tokens, which typical and XTC may have dropped."""
        typical_p = self.generation_config.typical_p or self.model.generation_config.typical_p or 1
        names = ["typical_p"] * (typical_p < 1) + ["xtc_probability"] * bool(self._own().get("xtc_probability"))
        most = self.generation_config.top_k or self.model.config.get_text_config().vocab_size
        if names and most > self._width():
            raise ValueError(
                f"{' and '.join(names)} can drop the best tokens, so replay needs every kept set in full: "
                f"set a top_k of at most max_kept_ids={self._width()}, or replay=False"
            )

    def _own(self) -> dict[str, Any]:
        return {name: value for name, value in (self.args.generation_kwargs or {}).items() if name in KEYWORDS}

    def _width(self) -> int:
        """TRL gives every set a column, so a set of one token must never count as overflowed."""
        return checks.integer("max_kept_ids", self._own().get("max_kept_ids", _DEFAULT_KEPT_IDS), low=1)

    def _keywords(self, num_prompts: int) -> dict[str, Any]:
        return {
            **self._own(),
            "seed": torch.randint(1 << 62, (num_prompts,), device="cpu"),  # even if the model's config has one
            "logprobs": 0,
            "logprobs_mode": "processed",
            "max_kept_ids": self._width() if self.replay else None,
            "tokenizer": self._tokenizer,
        }

    def _as_lists(self, rollout: Rollout) -> tuple[list[Any], list[Any], list[Any] | None]:
        """The tokens, logprobs and kept sets, as TRL takes them from vLLM.

        TRL pads, shuffles and splits the sets with the rest of a batch, but has no place for their sizes. So a set that
        overflowed travels as the one entry `-1 - count`, which is neither an id nor TRL's padding.
        """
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
        sets = [
            [
                (listed[:count] if count <= len(listed) else np.array([-1 - count])).astype(np.int64)
                for listed, count in zip(ids[row], counts[row, :length], strict=False)
            ]
            for row, length in enumerate(lengths)
        ]
        return tokens, logprobs, sets

    def _score(self, model: Any, *, labels: Tensor, support_ids: Tensor | None = None, **inputs: Any) -> Any:
        """Stands in for the model where TRL scores tokens. TRL's fused head serves unless a set overflowed."""
        if support_ids is None:
            return model(**inputs, labels=labels)
        scored, first = labels != _NOT_SCORED, support_ids[..., 0]
        overflowed = scored & (first < -1)
        if not overflowed.any():
            return model(**inputs, labels=labels, support_ids=support_ids.clamp(min=-1))
        if (-1 - first[scored] >= self.model.config.get_text_config().vocab_size).all():  # no filter removed a token
            return model(**inputs, labels=labels)

        del inputs["fused_lm_head"]
        start = int(scored.any(0).int().argmax())
        outputs = model(**inputs, use_cache=False, logits_to_keep=labels.shape[1] - start + 1)
        logits = outputs.logits[:, start - labels.shape[1] - 1 : -1]
        counts = (-1 - first).where(overflowed, (support_ids >= 0).sum(-1))
        logprobs = replay_logprobs(
            logits,
            labels[:, start:],
            temperature=self.temperature,
            kept_ids=support_ids[:, start:],
            kept_counts=counts[:, start:],
        )
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._entropy_bonus_enabled):
            entropy = entropy_from_logits(logits.float() / self.temperature) * scored[:, start:]
        log_probs, entropy = (torch.nn.functional.pad(values, (start - 1, 0)) for values in (logprobs, entropy))
        return SimpleNamespace(log_probs=log_probs, entropy=entropy, aux_loss=getattr(outputs, "aux_loss", None))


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
