import pytest
import torch

from tests.ops.helpers import INF, NAN, assert_rows, captured, probs_in_torch, randomness, seeded_logits
from tests.support import no_sync
from trt_sampler import sampling_utils as ops

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(params=[ops.compute_probs_from_logits, probs_in_torch])
def compute_probs(request):
    return request.param


@pytest.mark.parametrize("as_tensors", [False, True], ids=["numbers", "tensors"])
@pytest.mark.parametrize(
    ("logits", "temperature", "top_k", "top_p", "expected"),
    [
        pytest.param([2, 1, 0, -1], 1.0, 0, 1.0, [0.6439, 0.2369, 0.0871, 0.0321], id="nothing"),
        pytest.param([2, 1, 0, -1], 0.5, 2, 1.0, [0.8808, 0.1192, 0, 0], id="temperature"),
        pytest.param([2, 1, 0, -1], 1.0, 2, 0.7, [1, 0, 0, 0], id="top-k comes before top-p"),
        pytest.param([2, 1, 0, -1], 1.0, -1, 0.7, [0.7311, 0.2689, 0, 0], id="k=-1 is off"),
        pytest.param([2, 1, 0, -1], 1.0, 99, 0.9, [0.6652, 0.2447, 0.0900, 0], id="k past the vocabulary"),
        pytest.param([1, 3, 2, 2, 2], 1.0, 2, 1.0, [0, 0.4754, 0.1749, 0.1749, 0.1749], id="top-k ties"),
        pytest.param([0, 0, 0, 0], 1.0, 0, 0.5, [0.25] * 4, id="top-p ties"),
        pytest.param([0, 2, 1, -1], 1.0, 0, 1e-9, [0, 1, 0, 0], id="tiny p"),
        pytest.param([1, -INF, 3, 2], 1.0, 0, 0.9, [0, 0, 0.7311, 0.2689], id="a ban"),
        pytest.param([1, -INF, 1, -INF], INF, 3, 0.9, [0.5, 0, 0.5, 0], id="infinite temperature"),
        pytest.param([3, 16, 16, 15], 0.0, 0, 1.0, [0, 1, 0, 0], id="greedy by T=0"),
        pytest.param([3, 16, 16, 15], 9e-5, 0, 1.0, [0, 1, 0, 0], id="greedy below the threshold"),
        pytest.param([3, 16, 16, 15], 1e-4, 0, 1.0, [0, 0.5, 0.5, 0], id="the threshold samples"),
        pytest.param([3, 16, 16, 15], 1.0, 1, 1.0, [0, 1, 0, 0], id="greedy by k=1"),
        pytest.param([3, 16, 16, 15], 1.0, 0, 0.0, [0, 1, 0, 0], id="greedy by p=0"),
        pytest.param([5], 0.7, 3, 0.5, [1], id="one token"),
    ],
)
def test_probs_of_known_rows(compute_probs, device, as_tensors, logits, temperature, top_k, top_p, expected):
    parameters = [temperature, top_k, top_p]
    if as_tensors:
        parameters = [torch.tensor([value], device=device) for value in parameters]
    probs = compute_probs(torch.tensor([logits], dtype=torch.float16, device=device), *parameters)
    assert probs.dtype == torch.float32
    assert_rows(probs, [expected])


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.7, 50, 0.9), (1.3, 1000, 0.5), (1.0, 5, 0.99)])
def test_probs_match_transformers(temperature, top_k, top_p):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    logits = expected = seeded_logits(8, 5000, "cpu")
    for warper in (
        warpers.TemperatureLogitsWarper(temperature),
        warpers.TopKLogitsWarper(top_k),
        warpers.TopPLogitsWarper(top_p),
    ):
        expected = warper(None, expected)
    probs = ops.compute_probs_from_logits(logits, temperature, top_k, top_p)
    torch.testing.assert_close(probs, expected.softmax(1))
    assert torch.equal(ops.filter_logits(logits / temperature, top_k, top_p), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [7, 50_257, 128_256, 1 << 20])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernel_matches_torch(dtype, vocab):
    logits = seeded_logits(4, vocab, "cuda", dtype)
    parameters = [[0.7, 1.0, 0.0, 1.5], [50, 0, 0, 1000], [0.9, 1.0, 0.5, 0.8]]
    parameters = [torch.tensor(values, device="cuda") for values in parameters]
    probs = ops.compute_probs_from_logits(logits, *parameters)
    torch.testing.assert_close(probs, probs_in_torch(logits, *parameters), rtol=1e-3, atol=1e-9)
    assert torch.equal(probs, ops.compute_probs_from_logits(logits, *parameters))


@pytest.mark.parametrize("vocab", [4, 4096])
@pytest.mark.parametrize("tail", [0.0, -20.0, -40.0])
def test_top_p_of_one_keeps_a_tail_too_light_for_an_fp32_sum(device, vocab, tail):
    logits = torch.linspace(tail, tail - 0.01, vocab, device=device)[None]
    logits[0, 0] = 0
    probs = ops.compute_probs_from_logits(logits, None, None, torch.ones(1, device=device))
    torch.testing.assert_close(probs, logits.softmax(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("vocab", [4, 70_000])
@pytest.mark.parametrize("poison", [NAN, INF, -INF])
def test_a_bad_row_harms_no_other(compute_probs, device, vocab, poison):
    logits = seeded_logits(3, vocab, device)
    expected = compute_probs(logits, 0.8, 3, 0.9), ops.filter_logits(logits, 3, 0.9)
    logits[1, slice(None) if poison == -INF else 2] = poison
    expected[0][1] = 0
    expected[1][1] = -INF
    torch.testing.assert_close(compute_probs(logits, 0.8, 3, 0.9), expected[0])
    assert torch.equal(ops.filter_logits(logits, 3, 0.9), expected[1])


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize(
    "to_probs",
    [
        pytest.param(lambda x: ops.softmax_op(ops.top_k_mask_logits_op(x, 3)), id="mask, softmax"),
        pytest.param(lambda x: ops.top_p_renorm_probs_op(ops.softmax_op(x, 0.0), 0.9), id="softmax, top-p"),
        pytest.param(lambda x: ops.softmax_op(ops.filter_logits(x, 3, 0.9)), id="filter, softmax"),
        pytest.param(lambda x: ops.softmax_op(ops.safely_apply_temperature_inplace(x, 0.5)), id="divide, softmax"),
        pytest.param(lambda x: ops.compute_probs_from_logits(x, 0.8, 3, 0.9), id="compute_probs"),
        pytest.param(lambda x: ops.sampling_batch_spec_dec_one_model_for_rejection(x, 0.8, 3, 0.9)[1], id="rejection"),
        pytest.param(lambda x: ops.greedy_search_sampling_batch(x)[1], id="greedy"),
        pytest.param(lambda x: ops.top_k_top_p_sampling_batch(x, top_k=3)[1], id="torch"),
    ],
)
def test_a_bad_row_stays_bad_from_op_to_op(device, to_probs, poison):
    logits = seeded_logits(3, 8, device)
    logits[:, 0] = 50  # good rows that are certain of token 0 must not pass for bad ones
    logits[1, slice(None) if poison == -INF else 2] = poison
    probs = to_probs(logits)
    assert probs[1].tolist() == [0] * 8
    assert ops.sampling_from_probs_op(probs, **randomness(device)).tolist() == [0, -1, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_logits_do_not_overflow(device, dtype):
    most = torch.finfo(dtype).max
    logits = torch.tensor([[most, -most, most, 0], [-most, -INF, -most, -most]], dtype=dtype, device=device)
    assert_rows(ops.softmax_op(logits, 2e-4), [[0.5, 0, 0.5, 0], [1 / 3, 0, 1 / 3, 1 / 3]])


def test_any_value_in_a_parameter_tensor_has_a_meaning(device):
    logits = torch.tensor([[0.0, 1.0]], device=device).expand(5, 2)
    temperature = torch.tensor([NAN, -1, 1, 1, 1], device=device)
    top_k = torch.tensor([0, 0, (1 << 32) + 1, -7, 0], device=device)
    top_p = torch.tensor([1, 1, 2, -1, NAN], device=device)
    probs = ops.compute_probs_from_logits(logits, temperature, top_k, top_p)
    assert_rows(probs, [[0, 1], [0, 1], [0.2689, 0.7311], [0, 1], [0, 1]])


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda storage: storage[:4, :64], id="padded"),
        pytest.param(lambda storage: storage.flatten()[1:257].view(4, 64), id="unaligned"),
        pytest.param(lambda storage: storage.T[:4, :64], id="transposed"),
        pytest.param(lambda storage: storage[:1, :64].expand(4, 64), id="expanded"),
        pytest.param(lambda storage: storage[:0], id="empty"),
    ],
)
def test_views_are_read_by_their_strides_and_never_written(device, view):
    storage = seeded_logits(80, 80, device)
    logits = view(storage)
    top_k = torch.arange(2, 10, dtype=torch.int32, device=device)[::2][: len(logits)]
    top_p = torch.linspace(0.6, 0.95, 8, device=device)[::2][: len(logits)]
    plain = [tensor.cpu().contiguous() for tensor in (logits, top_k, top_p)]
    probs = ops.compute_probs_from_logits(logits, 0.8, top_k, top_p)
    torch.testing.assert_close(probs.cpu(), probs_in_torch(plain[0], 0.8, *plain[1:]))
    assert torch.equal(ops.filter_logits(logits, top_k, top_p).cpu(), ops.filter_logits(*plain))
    assert torch.equal(storage, seeded_logits(80, 80, device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_top_k_mask_keeps_values_ties_and_dtype(device, dtype):
    logits = torch.tensor([[1, 3, 2, 2, 0]] * 3, dtype=dtype, device=device)
    masked = ops.top_k_mask_logits_op(logits, torch.tensor([1, 2, 0], device=device))
    assert masked.dtype == dtype
    assert masked.tolist() == [[-INF, 3, -INF, -INF, -INF], [-INF, 3, 2, 2, -INF], [1, 3, 2, 2, 0]]


@pytest.mark.parametrize("top_k", [None, 2, [2, 0, 2, 0, 0]], ids=str)
@pytest.mark.parametrize("vocab", [4, 70_001])
def test_top_k_mask_blanks_bad_rows_whether_or_not_it_is_on(device, vocab, top_k):
    logits = seeded_logits(5, vocab, device)
    top_k = torch.tensor(top_k, device=device) if isinstance(top_k, list) else top_k
    expected = ops.top_k_mask_logits_op(logits, top_k)
    logits[0, -1], logits[1, 1], logits[2, 0], logits[3], expected[:4] = NAN, NAN, INF, -INF, -INF
    assert torch.equal(ops.top_k_mask_logits_op(logits, top_k), expected)


@pytest.mark.parametrize("vocab", [5, 128_256])
def test_top_k_mask_takes_any_int32_as_it_is(device, vocab):
    top_k = torch.tensor([3, 0, 3, -1, 1, vocab, 0, -(1 << 31), (1 << 31) - 1, 2] * 4, dtype=torch.int32)
    logits = seeded_logits(len(top_k), vocab, "cpu", torch.bfloat16)
    masked = ops.top_k_mask_logits_op(logits.to(device), top_k.to(device))
    assert torch.equal(masked.cpu(), ops.top_k_mask_logits_op(logits, top_k))


def test_a_row_too_wide_for_the_fused_kernel_is_filtered_in_torch(device):
    logits = torch.full((1, (1 << 20) + 4), -9.0, device=device)
    logits[0, [5, 1 << 20, -1]] = torch.tensor([3.0, 3, 1], device=device)
    assert ops.filter_logits(logits, 3, 0.5).isfinite().nonzero()[:, 1].tolist() == [5, 1 << 20]
    logits = torch.cat([logits, logits * NAN])
    assert ops.sampling_batch_spec_dec_one_model(logits, 1.0, 1, None).tolist() == [5, -1]


def test_top_p_renorm(device):
    rows = [[0.1, 0.5, 0.3, 0.1], [1, 5, 3, 1], [1, 5, 3, 1], [0, 0, 0, 0], [1, NAN, 1, 1], [2, -1, 3, 1]]
    top_p = torch.tensor([0.7, 0.7, 0, 0.7, 0.7, 0.7], device=device)
    probs = ops.top_p_renorm_probs_op(torch.tensor(rows, device=device), top_p)
    assert_rows(probs, [[0, 0.625, 0.375, 0]] * 2 + [[0, 1, 0, 0]] + [[0, 0, 0, 0]] * 3)


def test_filter_keeps_underflowed_tokens_where_top_p_is_off(device):
    logits = torch.tensor([[0.0, -500.0]] * 2, device=device)
    filtered = ops.filter_logits(logits, None, torch.tensor([1, 0.99], device=device))
    assert filtered.tolist() == [[0, -500], [0, -INF]]


@pytest.mark.parametrize("top_k_max", [None, 1, 2, 2000])
def test_top_k_max_changes_nothing_not_even_at_a_tie(device, top_k_max):
    logits = torch.tensor([[1.0, 3, 2, 2]], device=device)
    assert ops.filter_logits(logits, 2, None, top_k_max=top_k_max).tolist() == [[-INF, 3, 2, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(4)}, r"logits .* shape \[4\]"),
        ({"logits": torch.zeros(2, 0)}, r"logits .* shape \[2, 0\]"),
        ({"logits": torch.zeros(2, 4).long()}, "logits .*int64"),
        ({"logits": [[1.0]]}, r"logits .*\[\[1.0\]\]"),
        ({"temperatures": -1.0}, "temperature .* -1.0"),
        ({"temperatures": NAN}, "temperature .* nan"),
        ({"temperatures": torch.ones(2, 1)}, r"temperature must have shape \[2\], got \[2, 1\]"),
        ({"top_k": -2}, "top_k .* -2"),
        ({"top_k": 2.5}, "top_k .* 2.5"),
        ({"top_k": True}, "top_k .* True"),
        ({"top_k": torch.ones(2)}, "top_k .*float32"),
        ({"top_p": 1.5}, "top_p .* 1.5"),
        ({"top_p": torch.ones(3)}, r"top_p must have shape \[2\], got \[3\]"),
        ({"top_p": torch.ones(2, device="meta")}, "top_p must be on device cpu, got meta"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"logits": torch.zeros(2, 4), "temperatures": 1.0, "top_k": 2, "top_p": 0.5}
    with pytest.raises(ValueError, match=message):
        ops.compute_probs_from_logits(**arguments | change)


def test_a_bad_top_k_max_is_named():
    with pytest.raises(ValueError, match=r"top_k_max .* 0"):
        ops.filter_logits(torch.zeros(2, 4), 2, 0.5, top_k_max=0)


stages = pytest.mark.parametrize(
    "stage",
    [
        pytest.param(lambda x, k, p: ops.softmax_op(x, p), id="softmax"),
        pytest.param(lambda x, k, p: ops.top_k_mask_logits_op(x, k), id="mask"),
        pytest.param(lambda x, k, p: ops.compute_probs_from_logits(x, 0.8, k, p), id="probs"),
        pytest.param(lambda x, k, p: probs_in_torch(x, 0.8, k, p), id="torch"),
        pytest.param(lambda x, k, p: ops.filter_logits(x, k, p, top_k_max=50), id="filter"),
        pytest.param(lambda x, k, p: ops.top_p_renorm_probs_op(x.exp(), p), id="renorm"),
    ],
)


@stages
def test_stages_compile_to_one_graph(device, stage):
    logits = seeded_logits(40, 3, device).T
    top_k, top_p = torch.tensor([5, 1, 20], device=device), torch.tensor([0.9, 0.5, 1], device=device)
    torch.compiler.reset()
    compiled = torch.compile(stage, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(logits, top_k, top_p), stage(logits, top_k, top_p))


@pytest.mark.gpu
@stages
def test_stages_never_sync_and_a_graph_follows_its_inputs(stage):
    logits = seeded_logits(3, 128_256, "cuda", torch.bfloat16)
    top_k, top_p = torch.full((3,), 50, device="cuda"), torch.full((3,), 0.9, device="cuda")
    graph, out = captured(lambda: stage(logits, top_k, top_p))
    logits.neg_()
    top_k[1] = 1
    graph.replay()
    with no_sync():
        expected = stage(logits, top_k, top_p)
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_two_streams_share_no_scratch():
    inputs = seeded_logits(8, 128_256, "cuda").split(4)
    expected = [ops.softmax_op(ops.top_k_mask_logits_op(logits, 50)) for logits in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(20_000_000 if turn < 2 else 0)  # lets work queue up on both
            results.append(ops.softmax_op(ops.top_k_mask_logits_op(inputs[turn % 2], 50)))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


@pytest.mark.parametrize("top_k", [5, torch.tensor([1.5]), torch.tensor([1], dtype=torch.int16)], ids=str)
def test_sanitize_top_k_names_what_it_cannot_take(top_k):
    with pytest.raises(ValueError, match="top_k must be an int32 or int64 tensor"):
        ops.sanitize_top_k(top_k, 100_000)


@pytest.mark.parametrize("op", [ops.sampling_from_probs_op, ops.top_k_top_p_sampling_batch])
def test_a_seed_in_place_of_a_generator_is_named(op):
    with pytest.raises(ValueError, match="generator must be a Generator, got 3"):
        op(torch.ones(1, 4), generator=3)
