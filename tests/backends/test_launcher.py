"""The host's half of a launch, without a GPU: the extension fills in its struct from tensors on the CPU."""

import ctypes
import itertools
from functools import partial

import pytest
import torch

from trt_sampler.backends import BackendConfig, launcher, load_extension
from trt_sampler.backends.cuda import CudaBackend
from trt_sampler.backends.library import DTYPES
from trt_sampler.backends.protocol import ForDraw
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState
from trt_sampler.layout import Mode, Ties
from trt_sampler.ops import guard
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.step import StepInputs, StepOutputs, columns


@pytest.fixture
def launches(mocker):
    """Receives each launch's struct, in place of the GPU."""
    extension, structs = load_extension(), []

    def call(function, *arguments):
        if not function.same_as(extension.configure):
            structs.append(extension.Guard() if function.same_as(extension.guard) else extension.Call())
            extension.fill(ctypes.addressof(structs[-1]), ctypes.sizeof(structs[-1]), *arguments)

    mocker.patch.object(launcher, "_raw_stream", return_value=0)
    mocker.patch.object(launcher.Launcher, "bind", lambda _, function, first: partial(call, function, first))
    mocker.patch(
        "torch.cuda.is_current_stream_capturing", return_value=True
    )  # the backend then launches nothing itself
    return structs


@pytest.fixture
def backend(launches, mocker):
    device = mocker.Mock(index=0)
    zeros = torch.zeros
    mocker.patch("torch.zeros", lambda *shape, device=None, **options: zeros(*shape, **options))
    return CudaBackend(BackendConfig(vocab_size=8, num_slots=4, max_drafts=2), device, None)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def assert_fields(struct, **expected):
    expected = {name: each.data_ptr() if isinstance(each, torch.Tensor) else each for name, each in expected.items()}
    assert {name: getattr(struct, name) for name in expected} == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_view_is_passed_by_its_own_address_and_strides(backend, launches, dtype):
    logits = torch.ones(7, 24, dtype=dtype, requires_grad=True)[1::2, 3:13]
    out = StepOutputs(new_tokens=ints(3), status=ints(4, 5)[:, :3])
    backend.sample(StepInputs(logits=logits, slots=(slots := ints(3))), out)
    assert_fields(
        launches[0],
        **{"logits_data": logits, "logits_stride": 48, "logits_dtype": DTYPES[dtype], "logits_num_rows": 3},
        **{"host_logits_width": 10, "batch_slots": slots, "batch_size": 3, "batch_nodes": 1},
        **{
            "batch_mode": Mode.SAMPLE,
            "step_new_tokens": out.new_tokens,
            "step_status_stride": 5,
            "table_vocab_size": 8,
        },
    )


def test_a_launch_inherits_nothing_from_the_one_before(backend, launches):
    inputs, out = StepInputs(logits=torch.ones(2, 8), slots=ints(2)), StepOutputs(new_tokens=ints(2))
    backend.sample(inputs, out)
    inputs.bitmask = ints(2, 3)
    backend.sample(inputs, out, given := ints(2))
    assert_fields(launches[1], overrides_bitmask=inputs.bitmask, overrides_bitmask_stride=3, overrides_tokens=given)
    inputs.bitmask = None
    backend.sample(inputs, out)
    assert bytes(launches[2]) == bytes(launches[0])


@pytest.mark.parametrize("count", [0, 1, columns.MAX_COLUMNS, columns.MAX_COLUMNS + 1])
def test_columns_are_counted_and_never_overrun_their_list(backend, launches, count):
    fields = columns.of(top_k=7) * count
    backend.sample_rows(torch.ones(2, 8), fields, StepOutputs(new_tokens=ints(2)))
    found = bytes(launches[0].columns)
    assert int.from_bytes(found[:8], "little") == count
    assert found[8:] == (fields if count <= columns.MAX_COLUMNS else b"").ljust(len(found) - 8, b"\0")


def test_rows_without_records_are_their_own_slots(backend, launches):
    logits, out, tokens = torch.ones(3, 8), torch.ones(3, 8), ints(3)
    backend.sample_rows(logits, b"", StepOutputs(new_tokens=tokens), given := ints(3))
    backend.filter_rows(logits, b"", out, Ties.KEPT, True, for_draw := ForDraw(ints(3), ints(1).long()))
    backend.filter_rows(logits, b"", out, Ties.ALL_KEPT, False)
    for struct, mode in zip(launches, (Mode.STATELESS, Mode.FILTER, Mode.FILTER), strict=True):
        assert_fields(struct, batch_mode=mode, logits_data=logits, batch_size=3, table_num_slots=3)
    assert_fields(launches[0], step_new_tokens=tokens, overrides_tokens=given)
    assert_fields(launches[1], filtered_rows=out, filtered_ties=Ties.KEPT, filtered_as_probs=1, filtered_num_offsets=1)
    assert_fields(launches[1], filtered_is_bad=for_draw.is_bad, filtered_first_numbers=for_draw.first_numbers)
    assert_fields(launches[2], filtered_ties=Ties.ALL_KEPT, filtered_as_probs=0, filtered_is_bad=0)


@pytest.fixture
def engine(backend, mocker):
    mocker.patch("trt_sampler.engine.sampler.make_backend", return_value=backend)
    mocker.patch.multiple("trt_sampler.backends.cuda", _raw_stream=lambda index: 0, _is_capturing=lambda: False)
    backend.wait_for_launches = lambda own_stream: None  # the sampler outlives the patches
    return EngineSampler(vocab_size=8, max_slots=4, max_drafts=2, device="cpu", seed=1)


def columns_of(struct):
    found = bytes(struct.columns)
    return found[8:][: len(columns.SAMPLE_IS_SLOT) * int.from_bytes(found[:8], "little")]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("size", [1, 3])
def test_each_step_of_a_form_launches_with_its_own_tensors(engine, launches, size, dtype):
    binding, steps = engine.bind(EngineState(top_k=ints(4))), []
    for _ in range(8):  # the later ones have their outputs allocated together
        logits, positions, slots = torch.ones(size, 8), ints(2 * size).to(dtype)[::2], ints(size).to(dtype)
        steps.append((logits, positions, slots, engine.step(binding, logits, positions=positions, slots=slots)))
    seeds = set()
    for struct, (logits, positions, slots, out) in zip(launches, steps, strict=True):
        assert_fields(struct, logits_data=logits, batch_slots=slots, engine_slots_are_wide=dtype is torch.int64)
        assert_fields(
            struct, results_tokens=out.tokens, results_errors=out.errors, batch_size=size, engine_length_bias=1
        )
        seeds.add(seed := list(columns.unpack(columns_of(struct)))[-2].source)
        assert columns_of(struct) == binding.columns + columns.of(by_entry=True, seed=seed, length=positions)
    assert len(seeds) == len(steps)


def test_a_step_that_differs_from_a_prepared_one_is_checked(engine, launches):
    binding, logits = engine.bind(EngineState()), torch.ones(3, 8)
    drafts = ChainDrafts(first_rows=ints(2), input_ids=ints(5))
    engine.step(binding, logits, lengths=ints(1), drafts=drafts)
    assert_fields(launches[0], drafts_ids=drafts.input_ids, engine_num_inputs=5, drafts_count=2, batch_nodes=3)
    for wrong, message in (
        ({"logits": logits[:, :7]}, "logits must have vocab_size"),
        ({"logits": logits.to("meta")}, "logits must be on device"),
        ({"logits": logits.tolist()}, "logits must be a tensor"),
        ({"lengths": ints(1).float()}, "lengths must have dtype"),
        ({"positions": ints(1)}, "either lengths or positions"),
        ({"drafts": ChainDrafts(first_rows=ints(3), input_ids=ints(5))}, "first_rows must have shape"),
        ({"drafts": 5}, "drafts must be a ChainDrafts"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.step(binding, **{"logits": logits, "lengths": ints(1), "drafts": drafts} | wrong)
    assert len(launches) == 1


def test_a_guard_takes_each_filter_as_a_number_or_a_tensor(launches, mocker):
    mocker.patch.object(guard, "_launch", guard._launch.__wrapped__)
    rows, top_k, top_p = torch.ones(3, 8), torch.ones(6, dtype=torch.int64)[::2], torch.ones(3)
    limits = guard.limit(rows, FilterArgs(0.5, top_k, 0.25), offset := torch.tensor([5]))
    assert_fields(launches[0], num_rows=3, width=8, temperatures=0, temperature=0.5, top_ps=0, top_p=0.25)
    assert_fields(launches[0], top_ks=top_k, top_k_stride=2, top_ks_are_wide=1, offsets=offset, num_offsets=1)
    assert_fields(launches[0], first_numbers=limits.first_numbers, safe_top_k=limits.top_k, safe_top_p=limits.top_p)
    probs, is_bad, _ = guard.normalize(rows, FilterArgs(1.0, 5, top_p))
    assert_fields(launches[1], rows=rows, stride=8, out=probs, is_bad=is_bad, top_ks=0, top_k=5, top_ps=top_p)
    guard.mark_bad_rows(is_bad, tokens := ints(3), None)
    assert_fields(launches[2], num_rows=3, is_bad=is_bad, tokens=tokens, out=0)


def test_a_form_tells_layouts_apart_and_ignores_addresses():
    form_of = load_extension().form_of
    values = [None, 3, ints(), ints(2, 4)[:, :2], ints(4, 2).T, ints(4)[::2], *map(ints, range(40))]
    values += [ints(rows, width) for rows in range(1, 9) for width in range(1, 9)]
    values += [ints(2).to(dtype) for dtype in (torch.int64, *DTYPES)]
    pairs = list(itertools.product(values, repeat=2))
    assert len({form_of(*pair) for pair in pairs}) == len(pairs)
    assert form_of(ints(2, 3), None) == form_of(ints(3, 3)[1:], None)
