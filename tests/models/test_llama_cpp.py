"""A tiny checkpoint on a real llama.cpp server, beside the same checkpoint run locally."""

import pytest

from tests.support.evaluation import evaluate, stored
from tests.support.llama_cpp import llama_server, write_gguf
from tests.support.services import need
from tests.support.tasks import passes_if, write_task
from tests.support.tiny_models import WITH_TOOLS

pytestmark = pytest.mark.heavy

GREEDY = {"agent__system": "", "sampling__temperature": 0, "sampling__max_tokens": 20, "rollout__retries": 0}


@pytest.fixture(scope="module")
def gguf_file(request, tmp_path_factory):
    need("llama-server")
    return write_gguf(request.getfixturevalue("guesser"), tmp_path_factory.mktemp("gguf") / "guesser.gguf")


@pytest.fixture(scope="module")
def url(gguf_file):
    with llama_server(gguf_file, "--ctx-size", 256, "--parallel", 1) as base_url:
        yield base_url


def outcome(out, instruction="left", **settings):
    task = write_task(f"{out}-task/t", instruction=instruction, test=passes_if("ls | grep -qx '[a-e]'"))
    (task / "instruction.md").write_text(instruction)
    evaluate(task, "bash", out, **GREEDY | settings)
    (rollout,) = stored(out)
    return rollout


def transcript(rollout):
    return [(t.messages, t.tools, t.reply.content, t.prompt_tokens, t.tokens) for t in rollout.turns]


def test_a_served_checkpoint_scores_as_it_does_locally(guesser, url):
    local = outcome("local", model__name=str(guesser), model__device="cpu")
    by_path = outcome("by-path", model__name=str(guesser), model__base_url=url)
    by_alias = outcome("by-alias", model__name="guesser", model__base_url=url)
    assert local.reward == by_path.reward == by_alias.reward == 1
    assert transcript(local) == transcript(by_path) == transcript(by_alias)
    assert by_alias.earlier_errors == () and "leaves out tools" in str(by_alias.notes)


def test_a_template_with_tools_keeps_them(gguf_file, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(WITH_TOOLS)
    with llama_server(gguf_file, "--ctx-size", 1024, "--chat-template-file", template) as base_url:
        rollout = outcome("out", model__name="m", model__base_url=base_url)
    assert (rollout.stop, rollout.reward) == ("format_errors", 0) and rollout.turns[0].tools


def test_a_full_context_is_graded_unless_the_first_prompt_fills_it(url):
    served = {"model__name": "m", "model__base_url": url, "agent__format": "fenced"}
    # With another word to submit by, the model goes on until the server's context is full.
    rollout = outcome("full", agent__submit="never", agent__max_format_errors=64, **served)
    assert (rollout.stop, rollout.reward) == ("context", 1)
    rollout = outcome("first", "x y " * 200, **served)
    assert rollout.reward is None and "first prompt does not fit" in rollout.error
