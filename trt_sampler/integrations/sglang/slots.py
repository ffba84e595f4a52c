"""The settings of each of SGLang's request slots, and the `EngineSampler` that is bound to them.

SGLang moves its tables of counts and biases as they grow, and a CUDA graph cannot follow that. So the kernel reads one
small table that never moves, and finds there each slot's numbers and the addresses of its lists.
"""

import random
from typing import Any

import numpy as np
import torch
from sglang.srt.layers import sampler as stock
from sglang.srt.runtime_context import get_exec, process_model_config
from sglang.srt.sampling.penalties import _stop_token_ids
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.engine import Binding, EngineSampler, EngineState
from trt_sampler.integrations.sglang import extras
from trt_sampler.integrations.sglang.hooks import wrap

_MAX_LIST_IDS = 4096  # of one request's bias and stop ids
_DETERMINISTIC_SEED = 42  # SGLang's, for a request that has none

# Fields of `EngineState`, by dtype.
_DRAW = {"i8": "seeds", "f4": "temperature top_p min_p", "i4": "top_k must_repeat prefill_lengths"}
_EDITS = {
    "i8": "output_counts bias_ids biases early_ids",
    "f4": "repetition_penalty frequency_penalty presence_penalty",
    "i4": "penalties_first num_biases num_early_ids min_lengths",
}
_ROW = np.dtype([(name, kind) for kind in _DRAW for name in f"{_DRAW[kind]} {_EDITS[kind]}".split()], align=True)


class Slots:
    """pool: SGLang's `SamplingParamsPool`.
    seed: gives each request without a seed its own. Ranks that sample one batch need the same.
    options: more arguments for the `EngineSampler`.
    """

    def __init__(self, pool: Any, seed: str, **options: Any) -> None:
        self.tempers_logprobs = not stock.SGLANG_RETURN_ORIGINAL_LOGPROB
        self.is_deterministic = get_exec().deterministic.enable_deterministic_inference
        self._pool, self._penalties, self._options = pool, pool.penalty_state_pool, options
        self._random, self._device = random.Random(seed), pool.table.values.device
        self._admitted: dict[int, Any] = {}  # the requests that the device has yet to hear of
        self._unusual: dict[int, Any] = {}
        self._lists: dict[int, Tensor] = {}  # these keep alive what the table points to
        self._tables = None
        self._no_counts = torch.zeros(self._penalties.vocab_size, dtype=torch.int32, device=self._device)
        self._rows = np.zeros(len(pool.penalty_indices_host), _ROW)
        self._rows["prefill_lengths"] = checks.INT32_MAX  # SGLang pads with slot 0, which thus draws nothing
        self._table = upload(self._words(), self._device)
        self.build(self._penalties.vocab_size)
        wrap(pool, "write", self._admit)

    def build(self, vocab_size: int) -> None:
        """For logits of this width."""
        self.sampler = sampler = EngineSampler(
            vocab_size=vocab_size,
            max_slots=len(self._rows),
            device=self._device,
            logprobs_mode="adjusted" if self.tempers_logprobs else "raw",
            top_p_base="row",
            max_list_ids=_MAX_LIST_IDS,
            **self._options,
        )
        self.extras = sampler.make_extras(extras.MAX_FORCED_IDS)
        states = EngineState(**self._columns(_DRAW)), EngineState(**self._columns(_DRAW), **self._columns(_EDITS))
        self._bindings = [[sampler.bind(state), sampler.bind(state, self.extras)] for state in states]
        self.binding_for_graphs = self._bindings[True][True]
        # CUDA loads a kernel at its first launch, and no request should wait for that.
        logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=self._device)
        sampler.step(self.binding_for_graphs, logits, lengths=self._no_counts[:1]).tokens.item()

    def binding(self, edits: bool) -> Binding:
        """`edits` says whether the launch is to apply penalties and biases. What is not bound costs no time."""
        return self._bindings[edits][bool(self.extras.slots)]

    def _admit(self, write: Any, requests: list[Any]) -> None:
        """This runs beside the step in flight, on another stream, so our writes wait for `refresh`."""
        write(requests)
        self._admitted.update((request.kv.req_pool_idx, request) for request in requests)
        if self.sampler.max_drafts:
            self._pool.has_seed_host[:] = False  # or SGLang would warn that speculation ignores seeds

    def refresh(self) -> None:
        """To be called before each step, on its stream."""
        tables = self._penalties.live_tables()
        if tables is self._tables and not self._admitted:
            return
        for slot, request in self._admitted.items():
            self._write(slot, request)
        self._admitted, self._tables = {}, tables
        addresses = self._rows["output_counts"]
        addresses[:] = self._no_counts.data_ptr()
        if tables is not None:
            counts, indices = tables.counts, self._pool.penalty_indices_host
            has_row = (indices >= 0) & (indices < len(counts))  # a slot keeps its index after its request has left
            addresses[has_row] = counts.data_ptr() + indices[has_row] * counts.stride(0) * counts.itemsize
        self._table.copy_(upload(self._words(), self._device))

    def has_unusual_request(self) -> bool:
        """Whether some request needs SGLang's own code for its penalties, biases or logprobs."""
        if self._unusual:
            self._unusual = {slot: request for slot, request in self._unusual.items() if not request.finished()}
        return bool(self._unusual) or self.sampler.vocab_size > self._penalties.vocab_size

    def _write(self, slot: int, request: Any) -> None:
        params, prompt_length = request.sampling_params, _prompt_length(request)
        seed = params.sampling_seed
        if seed is None:
            seed = _DETERMINISTIC_SEED if self.is_deterministic else self._random.getrandbits(63)
        bias_ids, biases = request.logit_bias_entries or (b"", b"")
        early_ids = _stop_token_ids(request, self._penalties.vocab_size) if params.min_new_tokens else []
        is_too_long = len(biases) // 4 + len(early_ids) > _MAX_LIST_IDS
        if is_too_long:
            bias_ids, biases, early_ids = b"", b"", []
        self._lists.pop(slot, None)
        if biases or early_ids:
            self._lists[slot] = upload(np.frombuffer(bias_ids + biases, np.int32).tolist() + early_ids, self._device)
        address = self._lists.get(slot, self._no_counts).data_ptr()
        row = {
            "seeds": seed,
            "must_repeat": self.is_deterministic or params.sampling_seed is not None,
            "penalties_first": True,
            "bias_ids": address,
            "biases": address + len(bias_ids),
            "num_biases": len(biases) // 4,
            "early_ids": address + len(bias_ids) + len(biases),
            "num_early_ids": len(early_ids),
            "min_lengths": min(prompt_length + params.min_new_tokens, checks.INT32_MAX),
            "prefill_lengths": 0,
            "output_counts": 0,  # `refresh` finds them
        }
        self._rows[slot] = tuple(row[name] if name in row else getattr(params, name) for name in _ROW.names or ())

        # Beside a row that samples, SGLang tempers the logprobs of a row with top_k=1. The launch never does.
        self._unusual.pop(slot, None)
        if is_too_long or (request.return_logprob and params.top_k == 1 and params.temperature != 1):
            self._unusual[slot] = request
        if (settings := extras.read(request)) is None:
            self.extras.clear(slot)
        else:
            self.extras.set(slot, settings, prompt_length=prompt_length)

    def _words(self) -> np.ndarray:
        return self._rows.view(np.int32).reshape(len(self._rows), -1)

    def _columns(self, fields: dict[str, str]) -> dict[str, Tensor]:
        dtypes = {"i8": torch.int64, "f4": torch.float32, "i4": torch.int32}
        offsets = {name: field[1] for name, field in (_ROW.fields or {}).items()}
        return {
            name: self._table.view(dtype)[:, offsets[name] // dtype.itemsize]
            for kind, dtype in dtypes.items()
            for name in fields[kind].split()
        }


def _prompt_length(request: Any) -> int:
    """As a batch's lengths count it, which is without an encoder's input."""
    inputs = request.multimodal_inputs
    is_encoded = inputs is not None and process_model_config().is_encoder_decoder
    return len(request.origin_input_ids) - (inputs.num_image_tokens or 0 if is_encoded else 0)
