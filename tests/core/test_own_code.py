"""An edit to the user's own code does not resume into the results of the code before it."""

import json
import sys
from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.evals.identity import own_code_digests, stored_settings
from shellcamp.store.runs import Manifest, StoredResults, begin, read_manifest
from tests.support.evaluation import evaluate
from tests.support.files import write_files
from tests.support.tasks import write_task

AGENT = """from pathlib import Path

import json
from own_kit import commands

PROMPT = Path(__file__).parent / "prompts" / "system.txt"
LOG = Path("calls.txt")


class Mine:
    async def run(self, environment, model):
        LOG.write_text(LOG.read_text() + PROMPT.read_text())
        await environment.call("bash", {"command": commands.FIRST})
        return "submitted"


if __name__ == "__main__":
    attempts = 1
"""
FILES = {
    "own_agent.py": AGENT,
    "own_kit/__init__.py": "",
    "own_kit/commands.py": "from .deep import FIRST\n",
    "own_kit/deep.py": "FIRST = 'touch done'\n",
    "own_kit/unused.py": "A = 1\n",
    "prompts/system.txt": "Be quick.",
    "calls.txt": "",
}


@pytest.fixture(autouse=True)
def code(own_folder, monkeypatch):
    write_files(".", FILES)
    write_task("t")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.startswith(("own_agent", "own_kit"))]:
        del sys.modules[name]


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def own_eval(**settings):
    return evaluate("t", "own_agent:Mine", **settings)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("own_agent.py", '"submitted"', '"gave up"'),
        ("own_kit/deep.py", "touch done", "true"),
        ("prompts/system.txt", "quick", "careful"),
    ],
)
def test_an_edited_agent_is_refused_until_it_is_put_back(name, old, new):
    assert own_eval().passed == 1
    edit(name, old, new)
    with pytest.raises(InputError, match=r"the code of agent.name = 'own_agent:Mine' was edited"):
        own_eval(eval__attempts=2)
    edit(name, new, old)
    assert own_eval(eval__attempts=2).passed == 2


@pytest.mark.heavy
def test_comments_logs_unused_modules_and_the_scripts_own_settings_may_change():
    own_eval()
    edit("own_agent.py", "class Mine:", "class Mine:  # It is mine.")
    edit("own_agent.py", "attempts = 1", "attempts = 2")
    edit("own_kit/unused.py", "1", "2")
    assert own_eval(eval__attempts=2).passed == 2


@pytest.mark.heavy
def test_without_out_each_version_has_its_own_folder():
    first = own_eval(out=None).path
    edit("own_kit/deep.py", "touch done", "true")
    second = own_eval(out=None).path
    edit("own_kit/deep.py", "true", "touch done")
    assert first != second and own_eval(out=None).path == first


@pytest.mark.heavy
def test_a_folder_that_has_only_the_hash_of_the_agents_file_is_guarded_too():
    own_eval()
    manifest = json.loads(Path("out/run.json").read_text())
    del manifest["sources"], manifest["scaffold_is_own"]
    Path("out/run.json").write_text(json.dumps(manifest))
    edit("own_agent.py", "submitted", "gave up")
    with pytest.raises(InputError, match="was edited"):
        own_eval()
    edit("own_agent.py", "gave up", "submitted")
    assert own_eval().passed == 1 and read_manifest(Path("out")).sources


@pytest.mark.parametrize(
    "setting",
    [
        {"rollout.environment": "own_agent:Mine"},
        {"rl.reward": "own_agent:Mine"},
        {"rl.loss": "own_agent:Mine"},
        {"reward.parts.mine": {"weight": 1, "function": "own_agent:Mine"}},
        {"agent.name": "code", "agent.functions": ["read_file", "own_agent:Mine"]},
        {"eval.agent.kinds.tools.name": "own_agent:Mine"},
    ],
)
def test_every_key_that_names_code_is_guarded_once_it_has_been_used(setting):
    def start(results):
        recipe = load_recipe(None, setting)
        manifest = Manifest(kind="run", settings=stored_settings(recipe), sources=own_code_digests(recipe))
        begin(Path("out"), manifest, results)

    start(StoredResults())
    edit("own_kit/deep.py", "touch done", "true")
    with pytest.raises(InputError, match="was edited"):
        start(StoredResults())
    start(StoredResults(milestones=()))
    assert read_manifest(Path("out")).changes[-1].key.startswith("code of ")
