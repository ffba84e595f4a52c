"""The function that `model.generate` calls once it has prepared the inputs, the cache and the config."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from trt_sampler.integrations.transformers.decoder import Decoder
from trt_sampler.integrations.transformers.loops import sample, search_beams
from trt_sampler.integrations.transformers.pool import admitted
from trt_sampler.integrations.transformers.settings import Settings
from trt_sampler.request import Request


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    seed: int | None = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `custom_generate`. It returns what `model.generate` would.

    seed: given to `model.generate`, or else in its config, it is every prompt's `SamplingParams.seed`. Without it
          each prompt takes one from torch's default generator, so `transformers.set_seed` repeats a run.

    Raises ValueError, before the model runs, for a setting that it does not support; and RuntimeError for a
    row with a NaN or with nothing left to draw.
    """
    caller = _arguments_of_generate()
    if caller["assistant_model"] is not None:
        raise ValueError("trt_sampler does not support assistant_model in generate(): use trt_sampler.speculative")
    if model._extract_generation_mode_kwargs(None, {}, caller["synced_gpus"], None, None).get("synced_gpus"):
        raise ValueError("trt_sampler does not support synced_gpus=True, which FSDP and ZeRO-3 imply")
    settings = Settings(
        generation_config, logits_processor, caller["logits_processor"], stopping_criteria, input_ids.shape[1], seed
    )
    streamer, beams = caller["streamer"], settings.params.use_beam_search
    if beams and streamer is not None:
        raise ValueError("trt_sampler does not support streamer with num_beams > 1")

    with Decoder(model, input_ids, generation_config, model_kwargs) as decoder:
        vocab_size = decoder.logits.shape[1]
        params = settings.params_for(vocab_size)
        prompts = decoder.prompts(every=params.num_slots)
        seeds = [params.seed] * len(prompts)
        if params.seed is None and not params.greedy:
            seeds = torch.randint(1 << 62, (len(prompts),), device="cpu").tolist()
        processors = [settings.next_processed_row] if beams and settings.processors else None
        requests = [
            Request(prompt, replace(params, seed=own_seed), logits_processors=processors)
            for prompt, own_seed in zip(prompts, seeds, strict=True)
        ]
        with admitted(requests, vocab_size, decoder.logits.device) as sampler:
            if beams:
                return search_beams(decoder, sampler, requests, settings)
            return sample(decoder, sampler, requests, settings, streamer)


def _arguments_of_generate() -> dict[str, Any]:
    """What the user gave `model.generate`.

    transformers hands a callable `custom_generate` neither the streamer nor the assistant, and mixes the user's
    processors with its own. Dropping a streamer would hang its reader, so they are read from the calling frame.
    """
    code, frame = inspect.unwrap(GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("do not call this function: pass it, as model.generate(..., custom_generate=generate)")
    return {name: frame.f_locals[name] for name in ("streamer", "assistant_model", "synced_gpus", "logits_processor")}
