"""Checks the first of an engine's steps that has a new form, and works out all that follows from the form."""

from dataclasses import dataclass, replace

import torch

from trt_sampler.backends import Backend, BackendConfig
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine.prepared import PreparedStep
from trt_sampler.features import Flag
from trt_sampler.layout import Mode, Score
from trt_sampler.step import columns
from trt_sampler.step.checks import check_bitmask, check_logits, check_processed
from trt_sampler.step.draft_vocabulary import DraftVocabulary
from trt_sampler.step.engine_tensors import ChainDrafts, EngineForm, EngineInputs, EngineOutputs, TreeDrafts
from trt_sampler.step.outputs import OutputLayout, Shapes

INDEX_DTYPES = (torch.int32, torch.int64)
_OUTPUT_DTYPES = {
    "tokens": torch.int64,
    "logprob_ids": torch.int64,
    "logprobs": torch.float32,
    "ranks": torch.int64,
    "kept_masks": torch.uint8,
}
_ALIGNMENT = 4  # Triton compiles an engine's kernel again for a pointer that is not aligned to 16 bytes


@dataclass(frozen=True)
class StepChecker:
    """Its methods raise ValueError on a wrong shape, dtype, device or number.

    blank: the form of a step without drafts or scores, but for its size.
    """

    backend: Backend
    config: BackendConfig
    device: torch.device
    blank: EngineForm
    logprob_flags: int
    draft_vocabulary: DraftVocabulary | None

    def step(
        self,
        inputs: EngineInputs,
        has_positions: bool,
        logprobs: int | None,
        named_logprobs: int,
        max_kept_ids: int | None,
        flat: bool,
        split_logprobs: bool,
        max_tokens: int | None,
    ) -> PreparedStep:
        vocab_size, drafts = self.config.vocab_size, inputs.drafts
        form = self._check_rows(inputs, has_positions, vocab_size)
        size, rows = form.size, inputs.logits.shape[0]
        shapes: Shapes = {}
        most_slots = self.config.num_slots
        if isinstance(drafts, TreeDrafts):
            form.nodes = self._check_tree(drafts, size, rows)
            form.length_bias += form.nodes - 1  # to the length of a chain's last row
            shapes["row_tokens"] = (rows,)
            shapes["emitted_rows"] = size, checks.integer("max_tokens", max_tokens or form.nodes, 1, form.nodes)
        elif drafts is not None:
            most_slots, form.nodes = self._check_chains(drafts, size, rows), 1 + self.config.max_drafts
        if flat and drafts is not None:
            raise ValueError("a step with drafts cannot give flat tokens")
        shapes["tokens"] = (size,) if flat else (size, form.nodes)

        flags = num_top = 0
        if logprobs is not None or named_logprobs:
            flags, num_top = self.logprob_flags, self._check_num_top(logprobs or 0)
            form.logprobs_width = 1 + max(num_top, checks.integer("named_logprobs", named_logprobs))
            form.splits_logprobs = bool(split_logprobs)
        if max_kept_ids is not None:
            flags, places = flags | Score.KEPT_IDS, size * form.nodes
            shapes["kept_counts"] = (places,)
            shapes["kept_ids"] = places, checks.integer("max_kept_ids", max_kept_ids, 1, MAX_SORTED)
            shapes["kept_masks"] = places, (vocab_size + 7) // 8
        form.columns = columns.of(score_flags=flags, num_top=num_top) if flags else b""
        return self._prepare(form, inputs, shapes, most_slots)

    def draft(self, inputs: EngineInputs, has_positions: bool) -> PreparedStep:
        narrow = self.draft_vocabulary
        form = self._check_rows(inputs, has_positions, self.config.vocab_size if narrow is None else 0)
        form.mode = Mode.ENGINE_PROPOSE
        if narrow is not None:
            narrow.check_width("logits", inputs.logits)
            form.narrow = narrow.map
        if isinstance(depth := inputs.depth, torch.Tensor):
            shape = (1 if len(depth) == 1 else form.size,)
            checks.tensor("depth", depth, shape, self.device, INDEX_DTYPES, contiguous=False)
        return self._prepare(form, inputs, {"tokens": (form.size,)}, self.config.num_slots)

    def score(self, inputs: EngineInputs, logprobs: int) -> PreparedStep:
        size, num_top = inputs.num_slots, self._check_num_top(logprobs)
        check_logits(inputs.logits, size, self.config.vocab_size, self.device)
        flags = self.logprob_flags & (Score.LOGPROBS | Score.LOGITS)
        fields = columns.of(flags=Flag.SCORES, score_flags=flags, num_top=num_top)
        form = replace(self.blank, size=size, columns=fields, logprobs_width=1 + num_top)
        return self._prepare(form, inputs, {"tokens": (size,)}, size)

    def _prepare(self, form: EngineForm, inputs: EngineInputs, shapes: Shapes, most_slots: int) -> PreparedStep:
        rows, width = inputs.logits.shape[0], form.logprobs_width
        shapes["counts"] = shapes["rejected"] = shapes["errors"] = (form.size,)
        if width:
            shapes["logprob_ids"] = shapes["logprobs"] = (rows * width,) if form.splits_logprobs else (rows, width)
            shapes["ranks"] = (rows,)
        form.outputs, form.drafts = tuple(shapes), type(inputs.drafts)
        return PreparedStep(
            self.backend.prepare_for_engine(form),
            OutputLayout(EngineOutputs, shapes, _OUTPUT_DTYPES, _ALIGNMENT),
            inputs.logits.stride(1) != 1,
            form.size if inputs.slots is None else 0,
            most_slots,
        )

    def _check_rows(self, inputs: EngineInputs, has_positions: bool, least_width: int) -> EngineForm:
        """Returns the form so far."""
        device, vocab_size, lengths = self.device, self.config.vocab_size, inputs.lengths
        if lengths is None:
            raise ValueError("give either lengths or positions")
        name = "positions" if has_positions else "lengths"
        checks.tensor(name, lengths, (None,), device, INDEX_DTYPES, contiguous=False)
        size = lengths.shape[0]
        rows = len(check_logits(inputs.logits, size if inputs.drafts is None else None, least_width, device))
        if inputs.slots is not None:
            checks.tensor("slots", inputs.slots, (size,), device, INDEX_DTYPES)
        if inputs.bitmask is not None:
            check_bitmask(inputs.bitmask, rows, vocab_size, device)
        check_processed(inputs.processed_logits, inputs.processed_rows, rows, vocab_size, device)
        return replace(self.blank, size=size, length_bias=int(has_positions))

    def _check_num_top(self, logprobs: int) -> int:
        return checks.integer("logprobs", logprobs, 0, min(MAX_SORTED, self.config.vocab_size))

    def _check_tree(self, tree: TreeDrafts, size: int, rows: int) -> int:
        """Returns its width."""
        checks.tensor("input_ids", tree.input_ids, (size, None), self.device, INDEX_DTYPES)
        width = checks.integer("the width of input_ids", tree.input_ids.shape[1], 1, 1 + self.config.max_drafts)
        if rows != size * width:
            raise ValueError(f"logits must have {size * width} rows for these drafts, got {rows}")
        if tree.first_children is not None or tree.next_siblings is not None:
            for name in ("first_children", "next_siblings"):
                checks.tensor(name, getattr(tree, name), (size, width), self.device, (torch.int64,))
        return width

    def _check_chains(self, drafts: ChainDrafts, size: int, rows: int) -> int:
        """Returns how many slots they can serve."""
        device, config, logits = self.device, self.config, drafts.logits
        checks.tensor("first_rows", drafts.first_rows, (size + 1,), device)
        checks.tensor("input_ids", drafts.input_ids, (None,), device)
        if drafts.input_indices is not None:
            checks.tensor("input_indices", drafts.input_indices, (rows,), device, (torch.int64,))
        if logits is None:
            return config.num_slots
        shape = None, config.max_drafts, None
        checks.tensor("drafts.logits", logits, shape, device, checks.FLOAT_DTYPES, contiguous=False)
        if logits.stride(2) != 1 or not 0 < logits.shape[2] <= config.vocab_size:
            raise ValueError(
                f"drafts.logits must have 1 to {config.vocab_size} adjacent columns, "
                f"got shape {list(logits.shape)} and strides {logits.stride()}"
            )
        return logits.shape[0]
