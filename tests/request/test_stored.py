"""Pickled requests of every version open whole, and go on as if they had never been stored."""

import dataclasses
import io
import pickle
from pathlib import Path

import pytest

from tests.backends.twins import differences, summary
from tests.request.stored import MODEL, REQUESTS, new_sampler
from tests.support import decode
from trt_sampler.request import stored

STORED = Path(__file__).parents[2] / "golden/requests"
VERSIONS = sorted(folder.name for folder in STORED.iterdir())
SHOWN = ("prompt_ids", "seed", "slots", "num_rows", "live_samples", "accepted_drafts", "draft_ids", "draft_parents")


def everything(request):
    shown = {name: getattr(request, name) for name in (*SHOWN, "prompt_logprobs", "prompt_top_logprobs")}
    settings = {field.name: getattr(request.params, field.name) for field in dataclasses.fields(request.params)}
    if request.params.embedding_bias is not None:
        settings["embedding_bias"] = request.params.embedding_bias.tolist()
    indices = [output.index for output in request.outputs]
    return summary(request) | shown | settings | {"indices": indices, "tenant": getattr(request, "tenant", None)}


@pytest.fixture(params=[*VERSIONS, "now"])
def load(request):
    def load(name):
        if request.param == "now":
            return pickle.loads(pickle.dumps(REQUESTS[name]()))
        return pickle.loads((STORED / request.param / f"{name}.pickle").read_bytes())

    return load


@pytest.mark.parametrize("name", REQUESTS)
def test_it_opens_whole(load, name):
    assert differences(everything(REQUESTS[name]()), everything(load(name))) == []


@pytest.mark.parametrize("name", REQUESTS)
def test_it_can_be_stored_again(load, name):
    assert differences(everything(REQUESTS[name]()), everything(pickle.loads(pickle.dumps(load(name))))) == []


@pytest.mark.parametrize("name", [name for name in REQUESTS if name != "finished"])
def test_it_goes_on_in_another_sampler(load, name, device):
    kept, loaded = REQUESTS[name](), load(name)
    for request, sampler in ((kept, new_sampler()), (loaded, new_sampler(device, seed=99))):
        sampler.add_request(request)
        decode(sampler, [request], MODEL)
    assert differences(everything(kept), everything(loaded)) == []


@pytest.mark.parametrize("name", REQUESTS)
def test_a_pickle_names_no_class_but_the_public_ones(name):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module.partition(".")[0], name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(REQUESTS[name]()))).load()
    assert {name for package, name in named if package == "trt_sampler"} <= {"Request", "SamplingParams"}


def test_the_version_that_is_written_has_stored_examples():
    assert f"v{stored.VERSION}" == VERSIONS[-1]


def test_a_pickle_from_a_later_release_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stored, "VERSION", stored.VERSION + 1)
        later = pickle.dumps(REQUESTS["unstarted"]())
    with pytest.raises(ValueError, match=f"version {stored.VERSION + 1}"):
        pickle.loads(later)
