"""`trt-sampler generate` with one prompt."""

import dataclasses
import json
import re
import sys

import pytest

from tests.executor import models
from tests.executor.models import PROMPTS, complete, make_executor
from tests.support import MODEL
from trt_sampler import SamplingParams, cli

SAMPLED = ("--temperature", 0.9, "--top-k", 20, "--max-tokens", 8)


@pytest.mark.model
def test_the_answer_goes_to_stdout_and_the_device_to_stderr(command, device):
    status, out, err = command("generate", PROMPTS[0], "--device", device, "--dtype", "float32", "--max-tokens", 8)
    start, expected = models.transformers_generate(device, PROMPTS[0], max_new_tokens=8)
    assert (status, out) == (0, models.tokenizer().decode(expected.sequences[0, start:]) + "\n")
    assert re.search(f"device {device}.*backend auto\n8 tokens .* ended by length\n", err)


@pytest.mark.model
def test_the_reported_seed_repeats_the_answer(command):
    first = command("generate", PROMPTS[0], *SAMPLED, "--ignore-eos")
    seed = re.search(r"seed (\d+)", first.err)[1]
    again = command("generate", PROMPTS[0], *SAMPLED, "--ignore-eos", "--seed", seed, "--json")
    assert json.loads(again.out)["outputs"][0]["text"] + "\n" == first.out


@pytest.mark.model
def test_a_draft_model_reports_its_acceptance(command):
    result = command("generate", PROMPTS[0], *SAMPLED, "--seed", 1, "--draft-model", MODEL)
    (plain,) = complete(make_executor(), PROMPTS[0], temperature=0.9, top_k=20, max_tokens=8, seed=1)
    assert result.out == plain.text + "\n"
    assert "accepted 6 of 6 drafts (100%), 4.00 tokens a drafted step" in result.err


@pytest.mark.model
def test_beams_are_listed_best_first_with_their_scores(command):
    result = command("generate", PROMPTS[0], "--beams", 20, "--n", 2, "--max-tokens", 3, "--length-penalty", 1)
    executor = make_executor(max_beam_width=20, max_num_sequences=20)
    beams = complete(executor, PROMPTS[0], use_beam_search=True, best_of=20, n=2, max_tokens=3, length_penalty=1)
    assert result.out == "".join(f"--- {i} (score {b.score:.4f})\n{b.text}\n" for i, b in enumerate(beams, 1))


@pytest.mark.model
def test_logprobs_come_as_strict_json(command):
    result = command("generate", PROMPTS[0], "--max-tokens", 2, "--logprobs", 3, "--prompt-logprobs", 0)
    record = json.loads(result.out, parse_constant=pytest.fail)
    assert [len(top) for top in record["outputs"][0]["top_logprobs"]] == [3, 3]
    assert [logprob is None for logprob in record["prompt_logprobs"]] == [True, False, False, False, False]


@pytest.mark.model
def test_a_folder_with_a_chat_template_uses_it_unless_raw(command, tmp_path):
    models.model("cpu").save_pretrained(tmp_path)
    models.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")

    def prompt(*flags):
        result = command("generate", "Hi", "--model", tmp_path, "--prompt-logprobs", 0, "--max-tokens", 1, *flags)
        return models.tokenizer().decode(json.loads(result.out)["prompt_token_ids"])

    assert (prompt(), prompt("--raw")) == ("Q: Hi A:", "Hi")


@pytest.mark.model
def test_json_follows_the_schema_and_cut_json_is_an_error(command, tmp_path):
    pytest.importorskip("xgrammar")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    arguments = ("generate", '{"ok": true}', "--json-schema", tmp_path / "schema.json", "--prompt-lookup")
    whole, cut = command(*arguments), command(*arguments, "--max-tokens", 2)
    assert (whole.status, type(json.loads(whole.out)["ok"])) == (0, bool)
    assert cut.status == 1
    assert "the JSON is incomplete: max_tokens ended it after 2 tokens" in cut.err


@pytest.mark.model
@pytest.mark.parametrize(
    ("schema", "flags", "status"),
    [
        pytest.param({"type": "integer", "minimum": 10**11}, ["--max-tokens", 2], 1, id="too small so far"),
        pytest.param({"const": 1234}, ["--stop", "4"], 1, id="cut by a stop string"),
        pytest.param({"type": "integer", "minimum": 0}, ["--max-tokens", 1], 0, id="whole when cut"),
    ],
)
def test_a_number_that_is_cut_must_still_follow_the_schema(command, tmp_path, schema, flags, status):
    pytest.importorskip("xgrammar")
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    result = command("generate", "Hi", "--json-schema", tmp_path / "schema.json", *flags)
    assert (result.status, "the JSON is incomplete" in result.err) == (status, status == 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--top-p", 2], r"top_p must be in \[0, 1\], got 2.0"),
        (["--temperature", "nan"], "temperature must be in"),
        (["--n", 2], "equal greedy samples"),
        (["--beams", 2, "--top-k", 5], "cannot take top_k=5"),
        (["--beams", 2, "--best-of", 3], "give one"),
        (["--logit-bias", '{"x": 1}'], "logit_bias id must be an integer, got 'x'"),
        (["--draft-len", 2], "need --prompt-lookup or --draft-model"),
        (["--batch-size", 0], "--batch-size must be at least 1"),
        (["--batch-size", 10**7], "--batch-size must be .* at most 1048576"),
        (["--max-seq-len", 0], "--max-seq-len must be at least 1"),
        (["--max-num-tokens", 0], "--max-num-tokens must be at least 1"),
        (["--draft-len", 200, "--prompt-lookup"], "--draft-len must be .* at most 127"),
        pytest.param(["--n", 2000, "--temperature", 1], "give --batch-size 2000", marks=pytest.mark.model),
        (["--device", "tpu"], "device must be"),
        (["--model", "./no-such-folder"], "there is no such folder"),
        (["--json-schema", "no-such-file"], "no-such-file"),
        (["--json-schema", __file__], "is not JSON"),
        pytest.param(["--beams", 2000], r"beam width must be in \[1, 1024\]", marks=pytest.mark.model),
        pytest.param(["--max-seq-len", 1], "max_seq_len=1 leaves no room", marks=pytest.mark.model),
        pytest.param(["--bad-token-ids", "[999999]"], "outside the vocabulary", marks=pytest.mark.model),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_users_error_is_one_line_that_names_the_cause(command, flags, message):
    status, out, err = command("generate", "Hi", *flags)
    assert (status, out) == (1, "")
    assert re.match(f"trt-sampler: error: .*{message}", err.splitlines()[-1])


@pytest.mark.parametrize("library", ["transformers", pytest.param("xgrammar", marks=pytest.mark.model)])
def test_a_missing_extra_is_named_with_its_pip_command(command, monkeypatch, tmp_path, library):
    (tmp_path / "schema.json").write_text("{}")
    monkeypatch.setitem(sys.modules, library, None)
    status, _, err = command("generate", "Hi", "--json-schema", tmp_path / "schema.json")
    assert status == 1
    assert f"pip install 'trt-sampler[{library}]'" in err


def test_every_setting_that_text_can_carry_is_a_flag():
    flags = vars(cli.build_parser().parse_args(["generate", "Hi"]))
    fields = {field.name for field in dataclasses.fields(SamplingParams)}
    assert fields - set(flags) == {"embedding_bias", "return_kept_ids"}


@pytest.mark.model
@pytest.mark.parametrize("flags", [[], ["--n", 2, "--temperature", 1]], ids=["streamed", "listed"])
@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "\\x1b\\x1b\n"), (False, "\x1b\x1b\n")])
def test_control_characters_are_spelled_out_for_a_terminal_alone(command, monkeypatch, flags, is_terminal, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    escape = json.dumps(models.tokenizer().encode("\x1b"))
    assert command("generate", "Hi", "--allowed-token-ids", escape, "--max-tokens", 2, *flags).out.endswith(expected)


def test_an_error_that_quotes_a_control_character_spells_it_out(command, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    (path := tmp_path / "\x1b[2J.jsonl").touch()
    assert "\\x1b[2J.jsonl holds no prompts" in command("generate", "--input", path).err


@pytest.mark.model
def test_no_tokens_gives_a_record_with_the_prompts_scores(command):
    result = command("generate", PROMPTS[0], "--max-tokens", 0, "--prompt-logprobs", 0)
    record = json.loads(result.out)
    assert (result.status, record["outputs"]) == (0, [{"text": "", "token_ids": [], "finish_reason": "length"}])
    assert [logprob is None for logprob in record["prompt_logprobs"]] == [True, False, False, False, False]
