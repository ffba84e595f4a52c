"""The model's side of the loop: forward passes, the cache, and what `return_dict_in_generate` reports."""

from contextlib import ExitStack, nullcontext
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.generation import utils

from trt_sampler.common import checks

_OUTPUTS = {  # by (beams, encoder-decoder)
    (False, False): utils.GenerateDecoderOnlyOutput,
    (False, True): utils.GenerateEncoderDecoderOutput,
    (True, False): utils.GenerateBeamDecoderOnlyOutput,
    (True, True): utils.GenerateBeamEncoderDecoderOutput,
}


class Decoder:
    """Entering it runs the prompt. `logits` are then always those of the token after `ids`."""

    logits: Tensor

    def __init__(self, model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> None:
        self.ids = input_ids
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._mask = model_kwargs.get("decoder_attention_mask" if self._has_encoder else "attention_mask")
        self._beams = config.num_beams > 1
        compiled = not self._beams and model._valid_auto_compile_criteria(model_kwargs, config)
        self._forward = model.get_compiled_call(config.compile_config) if compiled else model
        self._exit_stack = ExitStack()
        self.recorded: dict[str, tuple[Any, ...]] = {}

    def __enter__(self) -> "Decoder":
        self._take(self._model._prefill(self.ids, self._config, self._kwargs))
        # Some versions switch a mixture of experts to other kernels for decoding.
        self._exit_stack.enter_context(getattr(self._model, "_optimize_model_for_decode", nullcontext)())
        return self

    def __exit__(self, *error: object) -> None:
        self._exit_stack.close()

    def prompts(self, every: int) -> list[Tensor]:
        """The prompt of every so many rows, without padding and without ids that the logits have no column for."""
        ids = self.ids[::every].cpu()
        real = (ids >= 0) & (ids < self.logits.shape[1])
        if self._mask is not None and 0 < ids.shape[1] <= self._mask.shape[1]:
            real &= self._mask[::every, -ids.shape[1] :].cpu() != 0
        return [row[keep] for row, keep in zip(ids, real, strict=True)]

    def float_logits(self) -> Tensor:
        """A copy, as transformers' processors expect it."""
        return self.logits.to(self.ids.device, torch.float32, copy=True)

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

    def advance(self) -> None:
        inputs = self._model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1 if self._kwargs["use_cache"] else None, **self._kwargs
        )
        self._take(self._forward(**inputs, return_dict=True))

    def record(self, name: str, value: Any) -> None:
        self.recorded[name] = (*self.recorded.get(name, ()), value)

    @property
    def returns_dict(self) -> bool:
        return bool(self._config.return_dict_in_generate)

    def result(self, sequences: Tensor, **beam_fields: Tensor | None) -> Any:
        if not self.returns_dict:
            return sequences
        output = _OUTPUTS[self._beams, self._has_encoder]
        values: dict[str, Any] = {**self.recorded, **beam_fields}
        if self._has_encoder:
            for kind in self._recorded_kinds():
                values[f"encoder_{kind}"] = self._kwargs["encoder_outputs"].get(kind)
        if (name := self._cache_name()) is not None:  # the field's name depends on transformers' version
            values[next(f.name for f in fields(output) if f.name in utils.ALL_CACHE_NAMES)] = self._kwargs[name]
        return output(sequences=sequences, **values)

    def _take(self, outputs: Any) -> None:
        self._kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self._kwargs, is_encoder_decoder=self._has_encoder
        )
        logits = outputs.logits[:, -1]
        self.logits = logits if logits.dtype in checks.FLOAT_DTYPES else logits.float()
        if not self.returns_dict:
            return
        if self._config.output_logits:
            self.record("logits", self.float_logits())
        for kind in self._recorded_kinds():
            name = f"decoder_{kind}" if self._has_encoder else kind
            self.record(name, getattr(outputs, name))
        if self._has_encoder and self._config.output_attentions:
            self.record("cross_attentions", outputs.cross_attentions)

    def _recorded_kinds(self) -> list[str]:
        return [kind for kind in ("attentions", "hidden_states") if getattr(self._config, f"output_{kind}")]

    def _cache_name(self) -> str | None:
        return next((name for name in utils.ALL_CACHE_NAMES if self._kwargs.get(name) is not None), None)
