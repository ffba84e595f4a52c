"""The extension: loading it, and launching its kernels.

It is a plain C library, so one build serves every Python and torch. A launch is one struct, whose
layout the library itself describes, so it is written down once, in cpp/layout.h.
"""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler import layout
from trt_sampler.args import MAX_SORTED, Args, largest
from trt_sampler.backends.reference.noise import STRIP
from trt_sampler.common.constants import BEAM_SEARCH_PAD_TOKEN, GREEDY_TEMPERATURE_THRESHOLD, MAX_TEMPERATURE
from trt_sampler.common.transfer import upload
from trt_sampler.layout import Acceptance, Header, Mode
from trt_sampler.step import Job, RowSettings, StepInputs, StepOutputs

LIBRARY = Path(__file__).with_name("libtrt_sampler.so")
_REBUILD = "Reinstall with `pip install --force-reinstall --no-deps .` in the source tree."
_C_TYPES = {"p": ctypes.c_uint64, "q": ctypes.c_int64, "i": ctypes.c_int32, "f": ctypes.c_float}
_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
_CONSTANTS = {
    "kBfloat16": _DTYPES[torch.bfloat16],
    "kFloat16": _DTYPES[torch.float16],
    "kFloat32": _DTYPES[torch.float32],
    "kPadToken": BEAM_SEARCH_PAD_TOKEN,
    "kStrip": STRIP,
    "kListCapacity": MAX_SORTED,
    "kHottest": MAX_TEMPERATURE,
    "kMaxNodes": 1 + largest("max_draft_len"),
    "kMaxBeams": largest("max_beam_width"),
}


class Extension:
    """The loaded library. Loading needs no GPU."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = library = ctypes.PyDLL(str(path))  # calls are too short to be worth releasing the GIL
        except OSError as error:
            raise RuntimeError(f"the CUDA extension did not load: {error}. {_REBUILD}") from error
        self.path = path
        library.trt_sampler_describe.restype = ctypes.c_char_p
        described: dict[str, list[list[str]]] = {}
        for line in library.trt_sampler_describe().decode().splitlines():
            group, *fields = line.split()
            described.setdefault(group, []).append(fields)
        self.architectures = ", ".join(f"sm_{int(arch) // 10}" for (arch,) in described["Architecture"])
        self.Launch: Any = _structure(described["Launch"])
        _check_agreement(described, self.Launch)
        self.configure, self.launch = library.trt_sampler_configure, library.trt_sampler_launch
        self.trace_beams = library.trt_sampler_trace_beams
        for function in (self.configure, self.launch, self.trace_beams):
            function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p  # an error, or None
        self.post = library.trt_sampler_post
        self.post.argtypes, self.post.restype = [ctypes.c_int, *[ctypes.c_void_p] * 4, ctypes.c_size_t], ctypes.c_char_p


@cache
def load_extension() -> Extension:
    """Raises RuntimeError, with the fix, where the library is missing or stale."""
    return Extension(LIBRARY)


class NativeMailbox:
    """Pinned memory for one step's results, with the event that says they have arrived."""

    def __init__(self, words: int, device: torch.device) -> None:
        self._is_due = False
        self._post, self._device = load_extension().post, device.index
        self._memory = torch.zeros(words, dtype=torch.int32, device="cpu", pin_memory=True)
        self._array = self._memory.numpy()
        self._arrived = torch.cuda.Event()
        self._arrived.record(torch.cuda.current_stream(device))  # torch makes the event when it is first recorded
        self._addresses = self._arrived.cuda_event, self._memory.data_ptr()

    def post(self, buffer: Tensor) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        error = self._post(self._device, stream, *self._addresses, buffer.data_ptr(), buffer.nbytes)
        self._is_due = True
        if error is not None:
            raise RuntimeError(f"copying a step's results to the host failed: {error.decode()}")

    def collect(self) -> np.ndarray:
        self._arrived.synchronize()
        self._is_due = False
        return self._array

    def __del__(self) -> None:
        # torch does not know of the copy, and would hand the memory out again while it is still on its way.
        if self._is_due:
            with suppress(RuntimeError):
                self._arrived.synchronize()


class NativeKernels:
    """Allocates the workspaces and proves the kernel by launching it. After that, jobs allocate nothing."""

    def __init__(self, args: Args, records: Tensor, beam_parents: Tensor) -> None:
        self._extension = load_extension()
        self._device = device = records.device
        self._verifies_blocks = args.acceptance == "block"
        self._base = base = self._extension.Launch(
            device=device.index,
            vocab_size=args.vocab_size,
            records=records.data_ptr(),
            record_words=records.shape[1],
            num_slots=len(records),
            beam_parents=beam_parents.data_ptr(),
            beam_steps=beam_parents.shape[1],
            max_nodes=1 + args.max_draft_len,
            # A penalty or an n-gram can touch each token of the history, and a bias or a word one more.
            max_edits=min(
                args.max_seq_len + args.max_draft_len + args.max_logit_bias + args.max_stop_words + args.max_bad_words,
                args.vocab_size,
            )
            if len(records)
            else 0,
            max_beam_candidates=args.max_beam_width + args.max_stop_words,
            greedy_below=GREEDY_TEMPERATURE_THRESHOLD,
            acceptance=Acceptance.named(args.acceptance),
            relaxed_top_n=args.relaxed_topk,
            relaxed_margin=args.relaxed_delta,
        )
        self._call(self._extension.configure, base)
        self._workspace = torch.zeros(base.workspace_bytes, dtype=torch.uint8, device=device)
        base.workspace = self._workspace.data_ptr()
        self._tables = (records, beam_parents)
        if not torch.cuda.is_current_stream_capturing():
            self._prove()

    def run(self, job: Job) -> None:
        batch, out = job.batch, job.out
        logits = batch.logits
        launch = self._extension.Launch.from_buffer_copy(self._base)
        launch.mode, launch.num_entries = job.mode, batch.slots.shape[0]
        launch.logits, launch.logits_stride, launch.dtype = (
            logits.data_ptr(),
            logits.stride(0),
            _DTYPES[logits.dtype],
        )
        launch.num_rows, launch.num_columns = logits.shape
        launch.vocab_offset, launch.slots = batch.vocab_offset, batch.slots.data_ptr()
        if batch.logits_rows is not None:
            launch.logits_rows = batch.logits_rows.data_ptr()
        if batch.bitmask is not None:
            launch.bitmask, launch.bitmask_stride = batch.bitmask.data_ptr(), batch.bitmask.shape[1]
        if batch.processed_logits is not None and batch.processed_rows is not None:
            launch.processed, launch.num_processed = (
                batch.processed_logits.data_ptr(),
                len(batch.processed_logits),
            )
            launch.processed_rows = batch.processed_rows.data_ptr()
        if job.tokens is not None:
            launch.given_tokens = job.tokens.data_ptr()
        if job.candidates is not None:
            launch.candidates, launch.num_candidates = job.candidates.data_ptr(), job.candidates.shape[-2] - 1
            launch.num_shards = len(job.candidates)
        if job.settings is not None:
            _bind_settings(launch, job.settings)
        _bind_outputs(launch, out)
        addresses = None if batch.draft_ids is None else _bind_drafts(launch, batch)
        if self._verifies_blocks and job.mode is Mode.SAMPLE and (launch.draft_rows or addresses is not None):
            launch.mode = Mode.WEIGH
            self._call(self._extension.launch, launch)
            launch.mode = job.mode
        self._call(self._extension.launch, launch)

    def make_mailbox(self, words: int) -> NativeMailbox:
        return NativeMailbox(words, self._device)

    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        launch = self._extension.Launch.from_buffer_copy(self._base)
        launch.slots, launch.num_entries = slots.data_ptr(), len(slots)
        launch.indirection = out.data_ptr()
        launch.num_rows, launch.num_columns = out.shape
        self._call(self._extension.trace_beams, launch)

    def _call(self, function: Any, launch: Any) -> None:
        launch.stream = torch._C._cuda_getCurrentRawStream(launch.device)
        error = function(ctypes.addressof(launch))
        if error is not None:
            raise RuntimeError(
                f"the CUDA extension failed on {torch.cuda.get_device_name(self._device)}: {error.decode()}. "
                f"It was built for {self._extension.architectures}; TRT_SAMPLER_CUDA_ARCHS sets that at install time."
            )

    def _prove(self) -> None:
        slots = torch.full((1,), -1, dtype=torch.int32, device=self._device)
        logits = torch.zeros(1, self._base.vocab_size, dtype=torch.float32, device=self._device)
        self.run(Job(Mode.SAMPLE, StepInputs(logits=logits, slots=slots), StepOutputs(new_tokens=slots.clone())))
        self.trace_beams(slots, slots.clone()[None])
        if self._base.num_slots:  # a stateless call, which has none, must not wait even the first time
            torch.cuda.current_stream(self._device).synchronize()


def _bind_outputs(launch: Any, out: StepOutputs) -> None:
    launch.new_tokens = out.new_tokens.data_ptr()
    if out.status is not None:
        launch.status = out.status.data_ptr()
    if out.accepted_tokens is not None:
        launch.accepted_tokens = out.accepted_tokens.data_ptr()
    if out.accepted_nodes is not None:
        launch.accepted_nodes = out.accepted_nodes.data_ptr()
    if out.scores is not None:
        launch.scores, launch.scores_width, launch.num_top = (
            out.scores.data_ptr(),
            out.scores.shape[1],
            out.num_top,
        )
    if out.kept_ids is not None:
        launch.kept_ids, launch.kept_width = out.kept_ids.data_ptr(), out.kept_ids.shape[1]
    if out.beams is not None:
        launch.beams = out.beams.data_ptr()


def _bind_drafts(launch: Any, batch: StepInputs) -> Tensor | None:
    """Returns the table of addresses that it made, if any, for the caller to hold until the launch."""
    assert batch.draft_ids is not None
    launch.draft_ids, launch.num_drafts = batch.draft_ids.data_ptr(), batch.draft_ids.shape[1]
    if batch.draft_parents is not None:
        launch.draft_parents = batch.draft_parents.data_ptr()
    if batch.draft_columns is not None:
        launch.draft_columns = batch.draft_columns.data_ptr()
    given = batch.draft_distributions
    if isinstance(given, Tensor):
        launch.draft_rows, launch.draft_dtype, launch.draft_width = (
            given.data_ptr(),
            _DTYPES[given.dtype],
            given.shape[2],
        )
        launch.draft_entry_stride, launch.draft_stride = given.stride()[:2]
        launch.draft_rows_are_logits = batch.draft_probs is None
    elif given is not None and any(rows is not None for rows in given):
        launch.draft_dtype = _DTYPES[torch.float32]
        launch.draft_width = launch.draft_stride = next(rows.shape[1] for rows in given if rows is not None)
        pairs = [value for rows in given for value in ((0, 0) if rows is None else (rows.data_ptr(), len(rows)))]
        addresses = upload(pairs, batch.draft_ids.device, torch.int64)
        launch.draft_addresses = addresses.data_ptr()
        return addresses
    return None


def _bind_settings(launch: Any, settings: RowSettings) -> None:
    for name in ("temperature", "top_k", "top_p", "min_p"):
        value = getattr(settings, name)
        if isinstance(value, Tensor):
            setattr(launch, f"{name}_rows", value.data_ptr())
        else:
            setattr(launch, name, value)
    launch.flags = settings.flags
    if settings.seed is not None and settings.offset is not None:
        launch.seeds, launch.offsets, launch.num_seeds = (
            settings.seed.data_ptr(),
            settings.offset.data_ptr(),
            len(settings.seed),
        )


def _structure(fields: list[list[str]]) -> type[ctypes.Structure]:
    return type("Launch", (ctypes.Structure,), {"_fields_": [(name, _C_TYPES[kind]) for name, kind, _ in fields]})


def _check_agreement(described: dict[str, list[list[str]]], launch: Any) -> None:
    """A library built from other sources must fail here, and not by misreading a record or overrunning a list."""
    constants = {name: float(value) for name, value in described.get("Constant", ())}
    found: dict[str, object] = {name: constants.get(name) for name in _CONSTANTS} | {
        "Launch": [(name, int(offset)) for name, _, offset in described["Launch"]],
        "Header": [(name, _C_TYPES[kind], int(offset)) for name, kind, offset in described["Header"]],
    }
    expected: dict[str, object] = _CONSTANTS | {
        "Launch": [(name, getattr(launch, name).offset) for name, _ in launch._fields_],
        "Header": [(field[0], field[1], getattr(Header, field[0]).offset) for field in Header._fields_],
    }
    for group in described.keys() - {"Architecture", "Constant", *found}:
        found[group] = [(name, int(value)) for name, value in described[group]]
        expected[group] = [(member.name, member.value) for member in getattr(layout, group, ())]
    for group in found:
        if found[group] != expected[group]:
            raise RuntimeError(f"the CUDA extension is from another version: its {group} differs. {_REBUILD}")
