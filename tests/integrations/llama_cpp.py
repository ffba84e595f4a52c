"""llama.cpp's own samplers through ctypes, with no model. The signatures are those of build 9222."""

import ctypes
import math
import os
from ctypes import c_float, c_int32, c_size_t, c_uint32, c_void_p

import numpy as np
import pytest

VARIABLE = "TRT_SAMPLER_TEST_LIBLLAMA"
CONTEXT = 4096
DEFAULTS = {  # the server's. In build 9222, DRY's window was still the whole context.
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    **{"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "top_n_sigma": -1, "typical_p": 1},
    **{"xtc_probability": 0, "xtc_threshold": 0.1, "min_keep": 0},
    **{"repeat_last_n": 64, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    **{"dry_multiplier": 0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 64},
}
# Each request key of tools/server/server-schema.cpp, and those that the chat endpoint adds.
KEYS = """
verbose timings_per_token stream stream_options cache_prompt return_tokens return_progress sse_ping_interval n_predict
max_completion_tokens max_tokens n_indent n_keep n_discard n_cmpl n n_cache_reuse t_max_predict_ms response_fields top_k
top_p min_p top_n_sigma xtc_probability xtc_threshold typical_p temperature dynatemp_range dynatemp_exponent
repeat_last_n repeat_penalty frequency_penalty presence_penalty dry_multiplier dry_base dry_allowed_length
dry_penalty_last_n mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay seed n_probs logprobs min_keep
backend_sampling post_sampling_probs lora dry_sequence_breakers json_schema grammar grammar_type grammar_lazy
chat_format reasoning_format generation_prompt parse_tool_calls chat_parser continue_final_message echo preserved_tokens
grammar_triggers reasoning_control reasoning_budget_tokens reasoning_budget_start_tag reasoning_budget_end_tags
reasoning_budget_end_tag reasoning_budget_message logit_bias ignore_eos stop samplers messages tools tool_choice
response_format parallel_tool_calls add_generation_prompt chat_template_kwargs reasoning_effort thinking_budget_tokens
""".split()  # noqa: SIM905
TOKEN = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", ctypes.c_int64), ("sorted", ctypes.c_bool))


def load():
    """Skips the test that calls it unless the library is named."""
    if not os.environ.get(VARIABLE):
        pytest.skip(f"needs {VARIABLE}, the path of libllama.so from conda-forge's llama.cpp=9222=cpu*")
    return ctypes.CDLL(os.environ[VARIABLE])


def _arguments(body):
    """For each name in `samplers`, the end of its constructor's name, and its arguments."""
    least, floats = c_size_t(body["min_keep"]), {name: c_float(x) for name, x in body.items() if name != "samplers"}
    window = c_int32(CONTEXT if body["repeat_last_n"] == -1 else body["repeat_last_n"])  # the server does this
    penalties = (floats[f"{name}_penalty"] for name in ("repeat", "frequency", "presence"))
    dry = floats["dry_multiplier"], floats["dry_base"], body["dry_allowed_length"], body["dry_penalty_last_n"]
    return {
        "penalties": ("penalties", window, *penalties),
        "dry": ("dry", None, CONTEXT, *dry, None, c_size_t(0)),  # breakers would need a vocabulary
        "top_n_sigma": ("top_n_sigma", floats["top_n_sigma"]),
        "top_k": ("top_k", body["top_k"]),
        "typ_p": ("typical", floats["typical_p"], least),
        "top_p": ("top_p", floats["top_p"], least),
        "min_p": ("min_p", floats["min_p"], least),
        "xtc": ("xtc", floats["xtc_probability"], floats["xtc_threshold"], least, c_uint32(0)),
        "temperature": ("temp_ext", floats["temperature"], c_float(0), c_float(1)),
    }


def chain_probs(library, body, row, history):
    """The distribution that llama.cpp draws from, by token id. Its server feeds the prompt to the samplers too."""
    body = DEFAULTS | body
    tokens = np.array([(token, logit, 0) for token, logit in enumerate(row.tolist()) if logit > -math.inf], TOKEN)
    candidates, arguments = Candidates(tokens.ctypes.data, len(tokens), -1, False), _arguments(body)
    for name in body["samplers"]:
        make = getattr(library, f"llama_sampler_init_{arguments[name][0]}")
        make.restype = c_void_p
        sampler = c_void_p(make(*arguments[name][1:]))
        for token in history:
            library.llama_sampler_accept(sampler, token)
        library.llama_sampler_apply(sampler, ctypes.byref(candidates))
        library.llama_sampler_free(sampler)
    left = np.frombuffer(ctypes.string_at(candidates.data, candidates.size * TOKEN.itemsize), TOKEN)
    weights = np.zeros(len(row))
    weights[left["id"]] = np.exp(left["logit"].astype(np.float64) - left["logit"].max())
    return weights / weights.sum()
