from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from packaging.version import Version

from tests.ops.helpers import INF, NAN, assert_drawn_from, captured, probs_in_torch, randomness, seeded_logits
from tests.support import no_sync
from trt_sampler import sampling_utils as ops
from trt_sampler.ops import guard

DRAWS = 8000
PROBS = [0.05, 0.4, 0.0, 0.25, 0.2, 0.1]

# name: (whether it takes logits, its parameters, the weights that they leave of PROBS)
OPS = {
    "sampling_from_probs_op": (False, (), PROBS),
    "top_k_sampling_from_probs_op": (False, (3,), [0, 0.4, 0, 0.25, 0.2, 0]),
    "top_p_sampling_from_probs_op": (False, (0.9,), [0, 0.4, 0, 0.25, 0.2, 0.1]),
    "top_k_top_p_sampling_from_logits_op": (True, (3, 0.7), [0, 0.4, 0, 0.25, 0, 0]),
    "sampling_batch_spec_dec_one_model": (True, (0.5, 4, 0.9), [0, 0.16, 0, 0.0625, 0.04, 0]),
}


class Case:
    def __init__(self, name, device):
        self.op, self.device = getattr(ops, name), device
        self.takes_logits, self.parameters, self.expected = OPS[name]

    def rows(self, count):
        probs = torch.tensor(PROBS, device=self.device).repeat(count, 1)
        return probs.log() if self.takes_logits else probs

    def per_row(self, count):
        return [torch.full((count,), value, device=self.device) for value in self.parameters]

    def __call__(self, rows, **source):
        return self.op(rows, *self.parameters, **source)


@pytest.fixture(params=OPS)
def case(request, device):
    return Case(request.param, device)


@pytest.fixture(params=OPS)
def cuda_case(request):
    return Case(request.param, "cuda")


def test_draws_follow_the_filtered_distribution(case):
    tokens = case(case.rows(DRAWS), **randomness(case.device))
    assert (tokens.dtype, tokens.shape) == (torch.int32, (DRAWS,))
    assert_drawn_from(tokens, case.expected)
    assert torch.equal(tokens, case.op(case.rows(DRAWS), *case.per_row(DRAWS), **randomness(case.device)))


@pytest.mark.gpu
def test_a_few_wide_rows_follow_it_too(cuda_case):
    """FlashInfer draws from these with a cluster of blocks, each of which has a part of the row."""
    ids = torch.tensor([0, 16_031, 16_032, 70_000, 128_254, 128_255], device="cuda")
    rows = torch.full((32, 128_256), -INF if cuda_case.takes_logits else 0.0, device="cuda")
    rows[:, ids] = cuda_case.rows(32)
    tokens = torch.cat([cuda_case(rows, **randomness("cuda", offset=offset)) for offset in range(DRAWS // 32)])
    assert torch.isin(tokens, ids).all()
    assert_drawn_from(torch.searchsorted(ids, tokens.long()), cuda_case.expected)


@pytest.mark.parametrize("other", [{"offset": 1}, {"seed": 2}, {"seed": 1 + (1 << 32)}, {"seed": -1}], ids=str)
def test_neighbouring_seeds_and_offsets_are_independent(case, other):
    first = case(case.rows(DRAWS), **randomness(case.device))
    second = case(case.rows(DRAWS), **randomness(case.device, **other))
    expected = torch.tensor(case.expected)
    assert_drawn_from(first * len(PROBS) + second, expected.outer(expected).flatten())


def test_seed_and_offset_win_over_a_generator_and_nothing_is_written(case):
    rows, source = case.rows(64), randomness(case.device, seed=5, offset=7)
    generator = torch.Generator(case.device).manual_seed(3)
    state = generator.get_state()
    assert torch.equal(case(rows, generator=generator, **source), case(rows, **source))
    assert torch.equal(generator.get_state(), state)
    assert (source["seed"].item(), source["offset"].item()) == (5, 7)
    assert torch.equal(rows, case.rows(64))


def test_valid_rows_give_the_same_tokens_without_the_guard(case):
    probs = torch.tensor([1, 8, 0, 4, 2, 1], device=case.device).div(16).repeat(64, 1)  # their sum is exact
    rows, source = probs.log() if case.takes_logits else probs, randomness(case.device, offset=3)
    assert torch.equal(case(rows, check_nan=False, **source), case(rows, **source))
    with pytest.raises(ValueError, match="check_nan must be True or False"):
        case(rows, check_nan=None)


def test_without_the_guard_no_pass_is_made_but_parameters_keep_their_meaning(device, mocker):
    probs, zeros = torch.tensor(PROBS, device=device).repeat(DRAWS, 1), torch.zeros(DRAWS, device=device)
    mocker.patch.object(guard, "normalize", side_effect=AssertionError)
    source = randomness(device) | {"check_nan": False}
    assert_drawn_from(ops.top_k_sampling_from_probs_op(probs, zeros.int(), **source), PROBS)
    assert ops.top_p_sampling_from_probs_op(probs, zeros, **source).unique().tolist() == [1]


@pytest.mark.parametrize("varied", [("seed",), ("offset",), ("seed", "offset")], ids="+".join)
def test_a_row_draws_by_its_own_seed_and_offset(case, varied):
    rows, odd = case.rows(64), torch.arange(64, device=case.device) % 2
    source = randomness(case.device, 5, 5) | dict.fromkeys(varied, (5 + odd).repeat_interleave(2)[::2])
    if Version(ops.flashinfer_version()) < Version("0.7.2"):
        with pytest.raises(ValueError, match=r"for each row needs FlashInfer 0\.7\.2"):
            case(rows, **source)
        return
    shared = [
        case(rows, **randomness(case.device, **{"seed": 5, "offset": 5} | dict.fromkeys(varied, n))) for n in (5, 6)
    ]
    assert not torch.equal(shared[0][1::2], shared[1][1::2])
    assert torch.equal(case(rows, **source), shared[1].where(odd == 1, shared[0]))


@pytest.mark.parametrize("version", ["0.6.4", "0.7.1"])
@pytest.mark.parametrize("name", OPS)
def test_a_flashinfer_that_reads_only_the_first_seed_is_refused_one_for_each_row(mocker, name, version):
    mocker.patch.object(ops.require_flashinfer(), "__version__", version)
    case = Case(name, "cpu")
    with pytest.raises(ValueError, match=rf"0\.7\.2 or later, since {version} reads only the first"):
        case(case.rows(2), seed=torch.tensor([1]), offset=torch.tensor([0, 1]))


def test_the_op_for_rejection_returns_the_rows_that_it_drew_from(device):
    logits = seeded_logits(64, 300, device, torch.bfloat16)
    logits[1, 7] = NAN
    parameters = [[0.7, 1.0, 0.0, 1.5], [50, 0, 0, 1], [0.9, 1.0, 0.5, 0.8]]
    parameters = [torch.tensor(values, device=device).repeat(16) for values in parameters]
    tokens, probs = ops.sampling_batch_spec_dec_one_model_for_rejection(logits, *parameters, **randomness(device))
    torch.testing.assert_close(probs, probs_in_torch(logits, *parameters), rtol=1e-3, atol=1e-9)
    assert torch.equal(tokens, ops.sampling_batch_spec_dec_one_model(logits, *parameters, **randomness(device)))
    assert (tokens < 0).nonzero().tolist() == [[1]]
    assert probs.gather(1, tokens.long().clamp(min=0)[:, None]).count_nonzero() == 63


@pytest.mark.parametrize(("top_k", "top_p"), [(1, None), (None, 0.0)])
def test_without_a_temperature_the_narrowest_filter_still_keeps_ties(device, top_k, top_p):
    logits = torch.tensor([0.0, 2.0, 2.0], device=device).expand(DRAWS, 3)
    assert_drawn_from(ops.top_k_top_p_sampling_from_logits_op(logits, top_k, top_p, **randomness(device)), [0, 1, 1])


def test_a_generator_repeats_and_advances(case):
    rows, generator = case.rows(64), torch.Generator(case.device)
    first, second = case(rows, generator=generator.manual_seed(3)), case(rows, generator=generator)
    assert not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(case(rows), first)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"offset": None}, "offset=None"),
        ({"seed": None}, "seed=None"),
        ({"seed": 3}, "seed=3"),
        ({"seed": torch.tensor(3)}, r"seed=.* shape \[\]"),
        ({"offset": torch.tensor([3, 4, 5])}, r"\[1\] or \[2\] .* offset=.* shape \[3\]"),
        ({"offset": torch.tensor([3], dtype=torch.int32)}, "offset=.*int32"),
        ({"seed": torch.tensor([3], device="meta")}, "seed=.* on meta"),
    ],
)
@pytest.mark.parametrize("name", OPS)
def test_a_bad_seed_or_offset_is_named(name, source, message):
    case = Case(name, "cpu")
    with pytest.raises(ValueError, match=message):
        case(case.rows(2), **randomness("cpu") | source)


def test_bad_rows_give_minus_one_and_harm_no_other(case):
    rows = case.rows(64)
    expected = case(rows, **randomness(case.device))
    rows[1], rows[2, 4], rows[3, 4], rows[4] = NAN, NAN, INF, -INF if case.takes_logits else 0
    expected[1:5] = -1
    assert torch.equal(case(rows, **randomness(case.device)), expected)


def test_the_least_negative_probability_makes_a_row_bad(device):
    assert ops.sampling_from_probs_op(torch.tensor([[-1e-9, 0.5, 0.5]], device=device)).tolist() == [-1]


def test_strides_and_empty_batches(case):
    rows = case.rows(64)
    storage = torch.full((len(PROBS) + 2, 65), 9.0, device=case.device)
    view = storage.T[1:, 1:-1].copy_(rows)
    assert torch.equal(case(view, **randomness(case.device)), case(rows, **randomness(case.device)))
    assert case(rows[:0], **randomness(case.device)).shape == (0,)


def test_rows_need_not_sum_to_one(device):
    weights = torch.tensor([1, 0, 3], dtype=torch.bfloat16, device=device).expand(DRAWS, 3)
    assert_drawn_from(ops.sampling_from_probs_op(weights, **randomness(device)), [1, 0, 3])


def test_zero_switches_top_k_off_and_leaves_top_p_the_best(device):
    probs, zeros = torch.tensor(PROBS, device=device).repeat(DRAWS, 1), torch.zeros(DRAWS, device=device)
    assert_drawn_from(ops.top_k_sampling_from_probs_op(probs, zeros.int(), **randomness(device)), PROBS)
    assert ops.top_p_sampling_from_probs_op(probs, zeros, **randomness(device)).unique().tolist() == [1]


@pytest.mark.parametrize(("top_k", "top_p"), [(2, None), (None, 0.5)])
def test_ties_are_kept_at_a_serving_vocabulary(device, top_k, top_p):
    logits = torch.full((1, 65_536), -30.0, dtype=torch.bfloat16, device=device)
    logits[0, [9, 40_000, 65_535]] = 1
    tokens = ops.top_k_top_p_sampling_from_logits_op(logits.expand(40, -1), top_k, top_p, **randomness(device))
    assert tokens.unique().tolist() == [9, 40_000, 65_535]


def test_greedy_rows_take_the_lowest_id_beside_sampled_ones(device):
    logits = torch.tensor([0.0, 2.0, 2.0], device=device).expand(DRAWS, 3)
    parameters = [[0.0, 1.0, 1.0, 1.0], [0, 1, 0, 2], [1.0, 1.0, 0.0, 1.0]]
    parameters = [torch.tensor(values, device=device).repeat(DRAWS // 4) for values in parameters]
    tokens = ops.sampling_batch_spec_dec_one_model(logits, *parameters, **randomness(device)).view(-1, 4)
    assert tokens[:, :3].unique().tolist() == [1]
    assert_drawn_from(tokens[:, 3], [0, 1, 1])


@pytest.mark.parametrize(
    ("name", "device", "per_row"),
    [
        *((name, "cpu", per_row) for name in OPS for per_row in (False, True)),
        pytest.param("top_k_top_p_sampling_from_logits_op", "cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_ops_compile_to_one_graph(name, device, per_row):
    case = Case(name, device)
    torch.compiler.reset()
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    for count in (64, 32):
        arguments = case.rows(count), *(case.per_row(count) if per_row else case.parameters)
        source = randomness(case.device, offset=count)
        assert torch.equal(compiled(*arguments, **source), case.op(*arguments, **source))


def test_the_registered_operators_pass_opcheck(device):
    logits = seeded_logits(4, 32, device)
    top_k, half = torch.full((4,), 5, dtype=torch.int32, device=device), torch.full((4,), 0.5, device=device)
    source = randomness(device).values()
    operators = torch.ops.trt_sampler
    torch.library.opcheck(operators.draw_from_probs, (logits.softmax(1), half, top_k, None, *source, True))
    torch.library.opcheck(operators.draw_from_logits, (logits, half, top_k, half, *source, True))


@pytest.mark.gpu
def test_a_graph_draws_from_the_offset_of_each_replay(cuda_case):
    rows, source = cuda_case.rows(64), randomness("cuda")
    graph, tokens = captured(lambda: cuda_case(rows, **source))
    for offset in (1, 2):
        source["offset"].fill_(offset)
        graph.replay()
        assert torch.equal(tokens, cuda_case(rows, **randomness("cuda", offset=offset)))


@pytest.mark.gpu
@pytest.mark.parametrize("with_generator", [False, True])
def test_a_capture_refuses_host_randomness(with_generator):
    probs = torch.ones(2, 4, device="cuda")
    generator = torch.Generator("cuda") if with_generator else None
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        probs += 1
        with pytest.raises(ValueError, match="seed and offset are required"):
            ops.sampling_from_probs_op(probs, generator=generator)


@pytest.mark.gpu
def test_ops_never_sync(cuda_case):
    rows, source = cuda_case.rows(8), randomness("cuda")
    cuda_case(rows, **source)
    with no_sync():
        cuda_case(rows, **source)
        cuda_case(rows)


@pytest.mark.gpu
def test_a_batch_too_tall_for_one_launch_gets_fresh_noise_throughout():
    half = (1 << 16) - 1
    logits = torch.zeros(2 * half, 4, device="cuda")
    tokens = ops.top_k_top_p_sampling_from_logits_op(logits, 3, 0.9, **randomness("cuda"))
    assert_drawn_from(tokens[:half] * 4 + tokens[half:], [1] * 16)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    rows, vocab = 16_385, 131_072
    if torch.cuda.mem_get_info()[0] < 48 << 30:
        pytest.skip("needs 48 GiB of GPU memory")
    best = torch.arange(rows, device="cuda") % 1000 + 1
    logits = torch.zeros(rows, vocab, dtype=torch.float16, device="cuda").scatter_(1, best[:, None], 10)
    tokens = ops.top_k_top_p_sampling_from_logits_op(logits, 1, 0.9, **randomness("cuda"))
    del logits
    torch.cuda.empty_cache()
    assert torch.equal(tokens.long(), best)


@pytest.mark.gpu
def test_threads_on_the_default_stream_share_no_scratch(cuda_case):
    def draw(number):
        rows = cuda_case.rows(64)
        rows[number] = NAN
        source = randomness("cuda", offset=number)
        return torch.stack([cuda_case(rows, **source) for _ in range(200)])

    expected = [draw(number) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(draw, range(4)), expected))
