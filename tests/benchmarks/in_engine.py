"""What the benchmarks inside vLLM and SGLang share: the model, the options, the method and the table.

A model of Llama 3.2 1B's shape has dummy weights. Its logits are flat, and any sampler is far slower on those than in
practice, so each is given realistic logits in their place. Host time is the median over the steps that have the full
batch. GPU time is the median of ten calls that were queued ahead, between events. Tokens a second are the median of
the rounds, with their range. A dry run has a tiny model, and gives the clock's time as the GPU's.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import torch

from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.results import hardware
from tests.benchmarks.rows import Rows
from tests.benchmarks.timing import time_rounds

FILTERS = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
CALLS = 10  # for the GPU's time
_CYCLES_A_SECOND = 2e9
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_1B, LLAMA_8B = (128_256, 2048, 8192, 16, 32, 8), (128_256, 4096, 14_336, 32, 32, 8)
_SHAPES = {"cuda": LLAMA_1B, "cpu": (2048, 128, 128, 1, 2, 2)}
_DEFAULTS = {
    "cuda": {"batches": [1, 32, 256], "tokens": 128, "rounds": 3},
    "cpu": {"batches": [1, 3], "tokens": 12, "rounds": 2},
}
HEADING = f"{'workload':<19}{'batch':>5}  {'sampler':<8}{'host us':>9}{'GPU us':>10}  tokens a second"


def parse_options(description, workloads, argv):
    parser = make_parser(f"{description}\n{__doc__.partition(chr(10))[2]}")
    parser.add_argument("--logits", type=Path, help="a file of real logits rows; generated ones by default")
    parser.add_argument("--workloads", nargs="+", choices=list(workloads), default=list(workloads))
    parser.add_argument("--batches", nargs="+", type=int, help="1, 32 and 256 by default")
    parser.add_argument("--prompt-length", type=int, default=16, help="of each request; 16 by default")
    parser.add_argument("--tokens", type=int, help="of each request; 128 by default")
    parser.add_argument("--rounds", type=int, help="of each sampler; 3 by default")
    parser.add_argument("--engine", type=json.loads, default={}, help="a JSON object of more arguments for the engine")
    options = parse(parser, argv)
    for name, default in _DEFAULTS[options.device].items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    if min(*options.batches, options.prompt_length, options.tokens, options.rounds) < 1:
        parser.error("--batches, --prompt-length, --tokens and --rounds must be at least 1")
    options.out, options.started = options.out.resolve(), time.time()
    return options


def sizes_of(shape):
    """The shape as fields of a model's configuration."""
    return dict(zip(_SIZES, shape, strict=True))


def save_model(folder, options):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config | sizes_of(_SHAPES[options.device])))


def realistic_logits(options, rows):
    return Rows(options.logits, _SHAPES[options.device][0], "cpu").logits("real", rows)


def prompts(options, batch):
    return [[100 + (row + index) % 1900 for index in range(options.prompt_length)] for row in range(batch)]


def device_microseconds(call):
    """It makes the call twice CALLS times."""
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    seconds = time.perf_counter() - start
    if not torch.cuda.is_available():
        return seconds * 1e6 / CALLS
    torch.cuda.synchronize()
    torch.cuda._sleep(int((0.005 + 3 * seconds) * _CYCLES_A_SECOND))
    asleep, caught_up = torch.cuda.current_stream().record_event(), []
    times = time_rounds(lambda: (call(), caught_up.append(asleep.query())), CALLS)
    if any(caught_up):
        print("The GPU waited for the host, so the next GPU time may be too high.", file=sys.stderr)
    return median(times)


def alternate(sides, rounds, generate):
    """`generate(side, profiles)` returns the tokens a second, the host's times, and the GPU's if it `profiles`."""
    results = {side: {"gpu_us": generate(side, True)[2], "host_us": [], "tokens_a_second": []} for side in sides}
    if any(result["gpu_us"] is None for result in results.values()):
        raise SystemExit("No step had the full batch. Raise --tokens.")
    for index in range(rounds):
        for side in sides[:: -1 if index % 2 else 1]:
            rate, host_us, _ = generate(side, False)
            results[side]["tokens_a_second"].append(rate)
            results[side]["host_us"] += host_us
    return {side: result | {"host_us": median(result["host_us"])} for side, result in results.items()}


def report(file, options, workload, batch, sides):
    """Prints the table's lines, and adds a line of JSON to the file."""
    rate = {side: median(result["tokens_a_second"]) for side, result in sides.items()}
    for side, result in sides.items():
        spread = f"{rate[side]:,.0f} ({min(result['tokens_a_second']):,.0f} to {max(result['tokens_a_second']):,.0f})"
        print(f"{workload:<19}{batch:>5}  {side:<8}{result['host_us']:>9.1f}{result['gpu_us']:>10.1f}  {spread}")
    host, gpu = (sides["stock"][name] / sides["ours"][name] for name in ("host_us", "gpu_us"))
    of_free = f", {rate['ours'] / rate['free']:.1%} of free" if "free" in sides else ""
    print(f"{'':<26}{'gain':<8}{host:>8.1f}x{gpu:>9.1f}x  {rate['ours'] / rate['stock']:.3f}x{of_free}", flush=True)
    line = {"machine": hardware(options.device), "workload": workload, "batch": batch, **sides}
    print(json.dumps(line), file=file, flush=True)
