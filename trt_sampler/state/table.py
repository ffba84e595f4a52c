"""The table of slot records on the device, and which slots are free."""

import ctypes
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN
from trt_sampler.common.transfer import staging, upload
from trt_sampler.layout import HEADER_WORDS, Header
from trt_sampler.params import SamplingParams
from trt_sampler.state import bans, beams, bias, draw, penalties, scores, words
from trt_sampler.state.progress import Progress
from trt_sampler.state.record import Record

# The kernel reads the first words along with the header, so they must come right after it.
_FEATURES = (words, draw, penalties, bias, bans, scores, beams)


class NoFreeSlots(ValueError):
    """The request needs more slots than are free now."""


class SlotTable:
    """Owns the slots. All writes are queued on the current stream, and none waits for it."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self._args, self._device = args, device
        size = HEADER_WORDS + sum(feature.capacity(args) for feature in _FEATURES) + args.max_seq_len
        size += -size % 32  # records start on a cache line
        self.records = torch.zeros(args.max_num_sequences, size, dtype=torch.int32, device=device)
        # A lone beam is always its own parent, so width 1 needs no table.
        self.beam_parents = torch.full(
            (args.max_num_sequences, args.max_seq_len if args.max_beam_width > 1 else 0),
            BEAM_SEARCH_PAD_TOKEN,
            dtype=torch.int16,
            device=device,
        )
        self._embedding_biases: dict[int, torch.Tensor] = {}
        self._free = list(range(args.max_num_sequences))[::-1]
        self.records[:, Header.finish.offset // 4] = -1  # steps skip a slot that holds no request

    @property
    def num_free(self) -> int:
        return len(self._free)

    def encode(self, params: SamplingParams, prompt: np.ndarray, progress: Progress) -> Record:
        """Checks the settings against the limits. Changes nothing."""
        args, record = self._args, Record()
        header = record.header
        if len(prompt) >= args.max_seq_len:
            raise ValueError(
                f"prompt_ids has {len(prompt)} tokens: max_seq_len={args.max_seq_len} leaves no room for more"
            )
        checks.in_vocabulary("prompt_ids", prompt.max(initial=0), args.vocab_size)
        header.prompt_length = len(prompt)
        header.max_length = min(len(prompt) + (params.max_tokens or args.max_seq_len), args.max_seq_len)
        header.min_length = min(len(prompt) + (params.min_tokens or 0), header.max_length)
        if any(progress.outputs):
            _check_outputs(progress, header.max_length - len(prompt), args.vocab_size)
        for feature in _FEATURES:
            feature.encode(record, params, args)
        header.tokens_at = record.append(prompt)
        count = params.num_slots
        if count > len(self._free):
            raise NoFreeSlots(
                f"the request needs {count} slots (n, best_of), and {len(self._free)} of "
                f"max_num_sequences={args.max_num_sequences} are free"
            )
        return record

    def admit(self, record: Record, params: SamplingParams, seed: int, progress: Progress) -> tuple[int, ...]:
        """Writes what `encode` built into free slots, and returns them."""
        slots = tuple(self._free[: -params.num_slots - 1 : -1])
        header = record.header
        header.seed = seed % 2**64
        header.first_slot = slots[0]
        header.num_hypotheses = len(progress.hypotheses)
        embedding_bias = None
        if params.embedding_bias is not None:
            embedding_bias = params.embedding_bias.detach()
            if embedding_bias.device != self._device or embedding_bias.dtype != torch.float32:
                embedding_bias = embedding_bias.to(self._device, torch.float32, non_blocking=self.records.is_cuda)
            embedding_bias = embedding_bias.contiguous()
            header.embedding_bias = embedding_bias.data_ptr()

        self._write(slots, record, progress)

        del self._free[-len(slots) :]
        for slot in slots:
            # Kept until the slot's next owner, so that no record ever holds a dangling address.
            self._embedding_biases.pop(slot, None)
            if embedding_bias is not None:
                self._embedding_biases[slot] = embedding_bias
        return slots

    def release(self, slots: Sequence[int]) -> None:
        """Costs no device work: the next owner's record replaces all that a step reads."""
        self._free += slots[::-1]

    def read(self, slots: torch.Tensor, *fields: str) -> list[torch.Tensor]:
        """Header fields of these slots, gathered on the device. A slot out of range reads another's."""
        headers = self.records[:, :HEADER_WORDS].index_select(0, slots.clamp(0, len(self.records) - 1))
        views = {ctypes.c_int32: headers, ctypes.c_float: headers.view(torch.float32)}
        kinds: dict[str, Any] = {field[0]: field[1] for field in Header._fields_}
        return [views[kinds[name]][:, getattr(Header, name).offset // 4].contiguous() for name in fields]

    def _write(self, slots: tuple[int, ...], record: Record, progress: Progress) -> None:
        header = record.header
        host = staging((len(slots), record.size + max(map(len, progress.outputs))), self._device)
        rows = host.numpy()
        for sample, (row, output) in enumerate(zip(rows, progress.outputs, strict=True)):
            header.sample = sample
            header.length = header.prompt_length + len(output)
            header.finish = progress.finishes[sample] if progress.finishes else 0
            header.cumulative = progress.cumulatives[sample] if progress.cumulatives else 0.0
            record.write(row[: record.size])
            if output:
                row[record.size : record.size + len(output)] = output
        if progress.hypotheses:
            rows[0, header.hypotheses_at :].view(np.float32)[: len(progress.hypotheses)] = progress.hypotheses

        if len(slots) == 1 and progress.parents is None:
            size = self.records.shape[1]
            self.records.as_strided(rows.shape, (size, 1), slots[0] * size).copy_(host, non_blocking=True)
            return
        index = upload(slots, self._device).long()
        self.records[:, : rows.shape[1]].index_copy_(0, index, host.to(self._device, non_blocking=True))
        if progress.parents is not None and self.beam_parents.shape[1]:
            steps = upload(progress.parents, self._device).to(torch.int16)
            self.beam_parents[:, : steps.shape[1]].index_copy_(0, index, steps)


def _check_outputs(progress: Progress, room: int, vocab_size: int) -> None:
    """They may come from a sampler with other limits. One that goes on needs room for another token."""
    for output, finished in zip_longest(progress.outputs, progress.finishes):
        checks.in_vocabulary("output_ids", max(output, default=0), vocab_size)
        if len(output) + (not finished) > room:
            raise ValueError(f"output_ids has {len(output)} tokens, and max_tokens and max_seq_len allow only {room}")
