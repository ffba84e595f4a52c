"""What this package needs of transformers beyond its public API, and the check that it is all there."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import transformers as hf
from transformers.generation import utils

TESTED_VERSIONS = "5.17 to 5.27"

_METHODS = (
    "_extract_generation_mode_kwargs",
    "_prefill",
    "_update_model_kwargs_for_generation",
    "_valid_auto_compile_criteria",
)
_CONFIG_FIELDS = ("_eos_token_tensor", "_pad_token_tensor")
_CALLER_ARGUMENTS = ("assistant_model", "logits_processor", "streamer", "synced_gpus")
_TOKENIZERS = ("tokenizer", "assistant_tokenizer")


def arguments_of_generate(model: Any, config: Any) -> dict[str, Any]:
    """What the user gave `model.generate`. Raises RuntimeError if transformers lacks something that we rely on.

    transformers hands a callable `custom_generate` neither the streamer nor the assistant, and mixes the user's
    processors with its own. Dropping a streamer would hang its reader, so they are read from the calling frame.
    """
    code, frame = inspect.unwrap(hf.GenerationMixin.generate).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise RuntimeError("do not call this function: pass it, as model.generate(..., custom_generate=generate)")
    missing = [
        *(f"{type(model).__name__}.{name}" for name in _METHODS if not hasattr(model, name)),
        *(f"GenerationConfig.{name}" for name in _CONFIG_FIELDS if not hasattr(config, name)),
        *(f"generate's argument {name}" for name in _CALLER_ARGUMENTS if name not in frame.f_locals),
        *(() if hasattr(utils, "ALL_CACHE_NAMES") else ["generation.utils.ALL_CACHE_NAMES"]),
    ]
    if missing:
        raise RuntimeError(
            f"trt_sampler relies on {', '.join(missing)}, which transformers {hf.__version__} lacks. "
            f"It was tested with transformers {TESTED_VERSIONS}"
        )
    return {name: frame.f_locals[name] for name in _CALLER_ARGUMENTS}


def accept_keywords(function: Callable[..., Any], names: Iterable[str]) -> None:
    """Has transformers pass these keywords on to `function`, and the tokenizers too.

    It passes only those that the function's signature names, and takes all others to be the model's.
    """
    *declared, rest = inspect.signature(function).parameters.values()
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in (*names, *_TOKENIZERS)]
    function.__signature__ = _RestoringSignature([*declared, *added, rest])  # type: ignore[attr-defined]


class _RestoringSignature(inspect.Signature):
    """transformers takes the tokenizers out of a call's keywords, reads this signature, and then keeps only what is
    still among the keywords. So it loses them, and fails on `stop_strings` before it calls us. Its reading of the
    signature is the only code of ours that runs in between, so that is where they are put back.
    """

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:  # type: ignore[override]
        frame = inspect.currentframe()
        reader = frame and frame.f_back
        if reader and reader.f_code.co_name == "_extract_generation_mode_kwargs":
            keywords, taken = reader.f_locals.get("kwargs", {}), reader.f_locals.get("generation_mode_kwargs", {})
            keywords.update({name: taken[name] for name in _TOKENIZERS if name in taken})
        return super().parameters
