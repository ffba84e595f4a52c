"""The model's side of the loop: forward passes, the cache, and what `return_dict_in_generate` reports."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from transformers.generation import utils

from trt_sampler.common import checks
from trt_sampler.executor.cached_model import PLAIN_LAYERS
from trt_sampler.rl import Rollout

_OUTPUTS = {  # by (beams, encoder-decoder)
    (False, False): utils.GenerateDecoderOnlyOutput,
    (False, True): utils.GenerateEncoderDecoderOutput,
    (True, False): utils.GenerateBeamDecoderOnlyOutput,
    (True, True): utils.GenerateBeamEncoderDecoderOutput,
}


@dataclass
class DecoderOnlyOutputWithRollout(utils.GenerateDecoderOnlyOutput):
    rollout: Rollout | None = None


@dataclass
class EncoderDecoderOutputWithRollout(utils.GenerateEncoderDecoderOutput):
    rollout: Rollout | None = None


class ModelRunner:
    """Entering it runs the prompt. `logits` are then always those of the token after `ids`.

    drafted_by: the argument that asks for drafts, if any does. Raises ValueError if the cache cannot take them back.
    """

    logits: Tensor

    def __init__(
        self, model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any], drafted_by: str | None
    ) -> None:
        self.ids = input_ids
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._has_encoder = bool(model.config.is_encoder_decoder)
        mask = model_kwargs.get("decoder_attention_mask" if self._has_encoder else "attention_mask")
        self.prompt_mask = torch.ones_like(input_ids, dtype=torch.bool)
        if mask is not None and 0 < input_ids.shape[1] <= mask.shape[1]:
            self.prompt_mask = mask[:, -input_ids.shape[1] :].to(input_ids.device) != 0
        self._drafted_cache = self._croppable_cache(drafted_by) if drafted_by else None
        self._beams, self._returns_dict = config.num_beams > 1, config.return_dict_in_generate
        compiled = not self._beams and model._valid_auto_compile_criteria(model_kwargs, config)
        self._forward = model.get_compiled_call(config.compile_config) if compiled else model
        self._exit_stack = ExitStack()
        self.recorded: dict[str, tuple[Any, ...]] = {}

    def __enter__(self) -> "ModelRunner":
        self._take(self._model._prefill(self.ids, self._config, self._kwargs))
        if self._drafted_cache is not None:
            self._drafted_cache.activate_past_recording()  # a sliding window then keeps what a crop brings back
        # Some versions switch a mixture of experts to other kernels for decoding.
        self._exit_stack.enter_context(getattr(self._model, "_optimize_model_for_decode", nullcontext)())
        return self

    def __exit__(self, *error: object) -> None:
        self._exit_stack.close()

    def prompts(self, every: int) -> list[Tensor]:
        """The prompt of every so many rows, without padding and without ids that the logits have no column for."""
        ids = self.ids[::every].cpu()
        real = self.prompt_mask[::every].cpu() & (ids >= 0) & (ids < self.logits.shape[1])
        return [row[keep] for row, keep in zip(ids, real, strict=True)]

    def float_logits(self) -> Tensor:
        """A copy, as transformers' processors expect it."""
        return self.logits.to(self.ids.device, torch.float32, copy=True)

    def logits_by_node(self) -> Tensor:
        """The logits of the latest pass: each row's, or those of the one row and of each of its drafts."""
        return self._all_logits.flatten(0, 1)

    def processed(self, processors: Callable[[Tensor, Tensor], Tensor], drafts: list[int]) -> Tensor:
        """`logits_by_node`, after transformers' processors."""
        ids, logits = self._with(drafts), self._all_logits.to(self.ids.device, torch.float32, copy=True)
        nodes = [processors(ids[:, : self.ids.shape[1] + node], logits[:, node]) for node in range(1 + len(drafts))]
        return torch.cat(nodes) if drafts else nodes[0]

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens.to(self.ids)[:, None]], 1)

    def reorder(self, rows: Tensor) -> None:
        """Makes each row continue the one that `rows` names."""
        rows = rows.to(self.ids.device)
        self.ids = self.ids[rows]
        if (name := self._cache_name()) is None:
            return
        if hasattr(self._model, "_reorder_cache"):
            self._kwargs[name] = self._model._reorder_cache(self._kwargs[name], rows)
        else:
            self._kwargs[name].reorder_cache(rows)

    def advance(self, drafts: Sequence[int] = ()) -> None:
        """Runs the model on the latest token, and on the drafts that follow it."""
        kwargs, count = self._kwargs, 1 + len(drafts)
        for _ in drafts:
            kwargs = self._one_longer(dict(kwargs))
        inputs = self._model.prepare_inputs_for_generation(
            self._with(drafts), next_sequence_length=count if kwargs["use_cache"] else None, **kwargs
        )
        if drafts and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        self._take(self._forward(**inputs, return_dict=True), count)

    def accept_draft(self) -> None:
        """Goes on to the logits after the next draft, which must be the token that was appended last."""
        self._go_to(self._node + 1)

    def drop_drafts(self) -> None:
        """Takes the drafts that were not accepted out of the cache."""
        if self._drafted_cache is not None:
            self._drafted_cache.crop(self._node + 1 - self._all_logits.shape[1])

    def record(self, name: str, value: Any) -> None:
        self.recorded[name] = (*self.recorded.get(name, ()), value)

    def result(self, sequences: Tensor, rollout: Rollout | None = None, **beam_fields: Tensor | None) -> Any:
        if not self._returns_dict:
            return sequences
        output = _OUTPUTS[self._beams, self._has_encoder]
        values: dict[str, Any] = {**self.recorded, **beam_fields}
        if rollout is not None:
            output = EncoderDecoderOutputWithRollout if self._has_encoder else DecoderOnlyOutputWithRollout
            values["rollout"] = rollout
        if self._has_encoder:
            for kind in self._recorded_kinds():
                values[f"encoder_{kind}"] = self._kwargs["encoder_outputs"].get(kind)
        if (name := self._cache_name()) is not None:  # the field's name depends on transformers' version
            values[next(f.name for f in fields(output) if f.name in utils.ALL_CACHE_NAMES)] = self._kwargs[name]
        return output(sequences=sequences, **values)

    def _take(self, outputs: Any, num_nodes: int = 1) -> None:
        self._outputs, logits = outputs, outputs.logits[:, -num_nodes:]
        self._all_logits = logits if logits.dtype in checks.FLOAT_DTYPES else logits.float()
        self._go_to(0)
        if not self._returns_dict:
            return
        for kind in self._recorded_kinds():
            name = f"decoder_{kind}" if self._has_encoder else kind
            self.record(name, getattr(outputs, name))
        if self._has_encoder and self._config.output_attentions:
            self.record("cross_attentions", outputs.cross_attentions)

    def _go_to(self, node: int) -> None:
        self._node, self.logits, self._kwargs = node, self._all_logits[:, node], self._one_longer(self._kwargs)
        if self._returns_dict and self._config.output_logits:
            self.record("logits", self.float_logits())

    def _one_longer(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """With the mask, the positions and the like extended by a token."""
        return self._model._update_model_kwargs_for_generation(
            self._outputs, kwargs, is_encoder_decoder=self._has_encoder
        )

    def _with(self, drafts: Sequence[int]) -> Tensor:
        return torch.cat([self.ids, self.ids.new_tensor([drafts])], 1) if drafts else self.ids

    def _croppable_cache(self, drafted_by: str) -> Any:
        name = self._cache_name()
        if name is None or not self._kwargs["use_cache"]:
            raise ValueError(f"{drafted_by} needs a KV cache, and use_cache=True")
        cache = getattr(self._kwargs[name], "self_attention_cache", self._kwargs[name])
        if others := {type(layer).__name__ for layer in cache.layers} - PLAIN_LAYERS:
            raise ValueError(f"trt_sampler does not support {drafted_by} with a cache of {', '.join(sorted(others))}")
        return cache

    def _recorded_kinds(self) -> list[str]:
        return [kind for kind in ("attentions", "hidden_states") if getattr(self._config, f"output_{kind}")]

    def _cache_name(self) -> str | None:
        return next((name for name in utils.ALL_CACHE_NAMES if self._kwargs.get(name) is not None), None)
