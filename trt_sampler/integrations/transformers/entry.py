"""The function that `model.generate` calls once it has prepared the inputs, the cache and the config."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from trt_sampler.integrations.transformers import hooks
from trt_sampler.integrations.transformers.drafting import drafter_for
from trt_sampler.integrations.transformers.keywords import KEYWORDS, SamplerKeywords
from trt_sampler.integrations.transformers.loops import sample, search_beams
from trt_sampler.integrations.transformers.padding import pad_on_left
from trt_sampler.integrations.transformers.plan import GeneratePlan
from trt_sampler.integrations.transformers.pool import admitted
from trt_sampler.integrations.transformers.runner import ModelRunner
from trt_sampler.request import Request


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    seed: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `custom_generate`. It returns what `model.generate` would.

    `model.generate` then also takes `max_kept_ids` and the fields of `SamplingParams`. With scores among them, it
    needs `return_dict_in_generate=True`, and its result has an `rl.Rollout` as `rollout`.

    seed: given to `model.generate`, or else in its config: one `SamplingParams.seed` for all prompts, or a list with
          one for each. Without it each prompt takes one from torch's default generator, so `transformers.set_seed`
          repeats a run.

    Raises ValueError, before the model runs, for a setting that it does not support; and RuntimeError for a
    row with a NaN or with nothing left to draw, and for a version of transformers that lacks what it relies on.
    """
    config, (num_rows, prompt_length) = generation_config, input_ids.shape
    caller = hooks.arguments_of_generate(model, config)
    if model._extract_generation_mode_kwargs(None, {}, caller["synced_gpus"], None, None).get("synced_gpus"):
        raise ValueError("trt_sampler does not support synced_gpus=True, which FSDP and ZeRO-3 imply")
    if model_kwargs.pop("assistant_tokenizer", None) is not None:
        raise ValueError("trt_sampler does not support assistant_tokenizer: the models must share a tokenizer")
    model_kwargs.pop("tokenizer", None)  # transformers has made the stop strings' criterion with it
    model_kwargs["seed"] = seed
    keywords = SamplerKeywords(model_kwargs, config, num_rows)
    plan = GeneratePlan(
        config, logits_processor, caller["logits_processor"], stopping_criteria, prompt_length, keywords
    )
    streamer, beams = caller["streamer"], plan.params.use_beam_search
    if beams and streamer is not None:
        raise ValueError("trt_sampler does not support streamer with num_beams > 1")
    drafter = drafter_for(model, caller["assistant_model"], config, num_rows)
    if not model.config.is_encoder_decoder:
        input_ids = pad_on_left(input_ids, model_kwargs)

    with ModelRunner(model, input_ids, config, model_kwargs, drafted_by=drafter.name if drafter else None) as runner:
        vocab_size = runner.logits.shape[1]
        params = plan.params_for(vocab_size)
        processors = [plan.next_processed_row] if beams and plan.processors else None
        requests = [
            Request(prompt, replace(params, seed=own_seed), logits_processors=processors)
            for prompt, own_seed in zip(runner.prompts(params.num_slots), keywords.seeds(params.greedy), strict=True)
        ]
        with admitted(requests, vocab_size, runner.logits.device, drafter.max_drafts if drafter else 0) as sampler:
            if beams:
                return search_beams(runner, sampler, requests, plan)
            return sample(runner, sampler, requests, plan, streamer, drafter)


hooks.accept_keywords(generate, [name for name in KEYWORDS if name != "seed"])
