"""Each token's bytes, for every family of tokenizers, and prompts on their way in."""

import pytest

from tests.executor import models
from tests.executor.models import spell
from trt_sampler.text import Vocabulary

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
decoders = tokenizers.decoders

UNICODE = "naïve  café, 日本語 🙂\n\tend"
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
BYTE_LEVEL = {"a": b"a", "Ġthe": b" the", "Ã": b"\xc3", "©Ċ": b"\xa9\n", "<0x41>": b"<0x41>"}
SENTENCEPIECE = {"a": b"a", "▁the": b" the", "Ã": "Ã".encode(), "<0xC3>": b"\xc3", "▁": b" "}


def make_tokenizer(tokens, decoder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["</s>", *tokens])}, []))
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        pytest.param(decoders.ByteLevel(), BYTE_LEVEL, id="byte level"),
        pytest.param(decoders.Sequence([decoders.ByteLevel()]), BYTE_LEVEL, id="byte level in a sequence"),
        pytest.param(decoders.Sequence(LLAMA), SENTENCEPIECE, id="byte fallback"),
        pytest.param(decoders.Metaspace(), SENTENCEPIECE, id="metaspace"),
        pytest.param(decoders.WordPiece(), {"a": b" a", "##re": b"re", ".": b"."}, id="wordpiece"),
        pytest.param(None, {"A": b" A", "C": b" C"}, id="no decoder"),
    ],
)
def test_tokens_are_spelled_with_their_spaces_and_bytes(decoder, pieces):
    vocabulary = Vocabulary(make_tokenizer(pieces, decoder), len(pieces) + 2)
    assert vocabulary.pieces == [b"", *pieces.values(), b""]


def test_an_added_token_is_plain_text_in_a_byte_level_vocabulary():
    tokenizer = make_tokenizer(["a"], decoders.ByteLevel())
    tokenizer.add_tokens(["café"])
    assert Vocabulary(tokenizer, 3).pieces[2] == "café".encode()


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(models.tokenizer(), len(models.tokenizer()))


@pytest.mark.model
def test_byte_level_tokens_spell_the_text_that_they_encode(vocabulary):
    assert spell(vocabulary, [*vocabulary.encode(UNICODE), models.tokenizer().eos_token_id]).decode() == UNICODE


@pytest.mark.model
def test_a_prompt_of_few_long_tokens_is_read_to_its_end(vocabulary):
    prompt = ("-" * 512 + "\n") * 100
    whole = vocabulary.encode(prompt)
    assert vocabulary.encode(prompt, limit=len(whole)) == whole


def test_a_message_may_come_in_parts_of_text():
    tokenizer = make_tokenizer(["a", "\n", "b"], decoders.Fuse())
    tokenizer.chat_template = "{{ messages[0].content }}"
    vocabulary, parts = Vocabulary(tokenizer, 4), [{"type": "text", "text": text} for text in "ab"]
    assert vocabulary.encode([{"role": "user", "content": parts}]) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"messages\[0\].content must be a string, or parts that are all text"):
        vocabulary.encode([{"role": "user", "content": [{"type": "image_url"}]}])
