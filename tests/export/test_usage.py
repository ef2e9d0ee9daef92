"""An exported model stands alone: it brings its settings, and runs in `do`, transformers and on servers."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import httpx
import pytest
import transformers
from typer.testing import CliRunner

from shellcamp.cli.main import app
from shellcamp.cli.options import EvaluationOptions
from shellcamp.core.errors import InputError
from shellcamp.core.records import Message
from shellcamp.do.settings import load_settings
from shellcamp.engine.chat import load_chat
from shellcamp.evals.identity import stored_settings
from shellcamp.export.agent_settings import trained_settings
from shellcamp.export.export import export
from shellcamp.export.older_readers import add_older_spellings
from shellcamp.export.ollama import modelfile
from shellcamp.export.usage import describe_usage
from shellcamp.recipe import ModelSettings, SamplingSettings
from shellcamp.runs.recipes import load_recipe, load_variant
from shellcamp.store.documents import write_document
from shellcamp.store.runs import Manifest, TaskEntry
from tests.support.llama_cpp import llama_server, ollama_server, write_gguf
from tests.support.tiny_models import PLAIN, WITH_TOOLS

pytestmark = pytest.mark.heavy

PROMPT = 'Say """one""" {{ block }},\nplease: é"'


def manifest_of(overrides, kind="terminal"):
    tasks = {"t": TaskEntry(family="f", digest="0", kind=kind)}
    return Manifest(kind="run", settings=stored_settings(load_variant(None, overrides)), tasks=tasks)


def exported(weights, overrides):
    """Make `run`, whose only checkpoint has these weights, and export it to `my-model`."""
    shutil.copytree(weights, "run/sft/step-000001")
    write_document(Path("run/sft/step-000001/state.json"), {"step": 1})
    settings = {"model": {"name": str(weights), "context": 256, "dtype": "float32"}} | overrides
    write_document(Path("run/run.json"), manifest_of(settings).model_dump())
    return export("run", "model", "my-model").path


@pytest.fixture
def guessing(guesser):
    """Export the model that answers `left` by touching a file. It does so only without a system prompt."""
    sampling = {"temperature": 0, "max_tokens": 20}
    return exported(guesser, {"agent": {"system": "", "max_turns": 1}, "eval.sampling": sampling})


def do(model, *options):
    """Ask for `left`, and return what `do` reports."""
    Path("folder").mkdir(exist_ok=True)
    result = CliRunner().invoke(app, ["do", "left", f"--model={model}", "--in=folder", "--json", *options])
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def test_a_run_its_checkpoint_and_its_export_do_the_same_job(guessing):
    first, *others = (do(model) for model in ("run", "run/sft", "run/sft/step-000001"))
    shutil.rmtree("run")
    assert re.fullmatch("touch [acde]", *first["commands"]) and first["stop"] == "submitted"
    assert others == [first, first] and do(guessing) == first


def test_llama_cpp_does_the_same_job(guessing):
    with llama_server(write_gguf(guessing, guessing / "model.gguf"), "--ctx-size", 256) as url:
        assert do(guessing, f"--base-url={url}") == do("run")


@pytest.mark.slow
def test_ollama_does_the_same_job_and_renders_as_in_training(guessing):
    write_gguf(guessing, guessing / "model.gguf")
    chat = load_chat(ModelSettings(name=str(guessing)))
    (guessing / "Prompted").write_text(modelfile(chat, PROMPT, SamplingSettings()))
    modelfiles = {"my-model": guessing / "Modelfile", "prompted": guessing / "Prompted"}
    with ollama_server(Path("ollama").resolve(), modelfiles) as url:
        assert do("my-model", f"--base-url={url}/v1") == do("run")
        turns = [("user", "left"), ("assistant", "a"), ("user", "right")]
        for given, seen in (([], PROMPT), ([("system", "Own.")], "Own.")):
            messages = [{"role": role, "content": text} for role, text in given + turns]
            body = {"model": "prompted", "messages": messages, "stream": False, "_debug_render_only": True}
            answer = httpx.post(f"{url}/api/chat", json=body, trust_env=False, timeout=120).json()
            expected = [Message(role=role, content=text) for role, text in [("system", seen), *turns]]
            text = chat.renderer.decode(chat.renderer.render(expected, ()))
            assert answer["_debug_info"]["rendered_template"] == text


def test_the_export_holds_the_prompt_and_its_cards_code_runs(tiny, capsys):
    agent = {"system": PROMPT, "max_turns": 2, "command_timeout": 2}
    folder = exported(tiny(), {"agent": agent, "sampling.max_tokens": 3, "eval.agent.max_turns": 5})
    assert (folder / "system_prompt.txt").read_text() == PROMPT
    recipe = load_recipe(folder / "agent.toml")
    assert (recipe.agent.system, recipe.agent.max_turns, recipe.agent.format) == (PROMPT, 5, "fenced")
    assert (recipe.agent.command_timeout, recipe.model.context, recipe.sampling.max_tokens) == (2, 256, 3)

    for model in ("run", "my-model"):
        settings = load_settings(model, None, {"agent.max_output": 50}).agent
        assert (settings.system, settings.max_output, settings.command_timeout) == (PROMPT, 50, 120)
    assert load_settings("my-model", None, {"agent.name": "tmax"}).agent.system is None
    assert load_settings("my-model", "shell", {}).agent.system.startswith("Reply with one bash")

    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    exec(code, names := {})
    assert PROMPT in names["tokenizer"].decode(names["ids"][0]) and capsys.readouterr().out


def test_a_downloaded_model_cannot_ask_for_code_or_addresses():
    Path("m").mkdir()
    settings = (
        '[model]\ntrust_remote_code = true\nbase_url = "http://elsewhere"\n[sandbox.images]\n"*" = "/"\n'
    )
    Path("m/agent.toml").write_text(settings)
    recipe = load_settings("m", None, {})
    assert not (recipe.model.trust_remote_code or recipe.model.base_url or recipe.sandbox.images)
    Path("m/agent.toml").write_text('[agent]\nname = "os:abort"\n')
    with pytest.raises(InputError, match="only `bash` and `tmax`"):
        load_settings("m", None, {})


@pytest.mark.parametrize("command", ["do", "eval"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[model]\nbase_url = "http://elsewhere.invalid"', "sets 'model.base_url'"),
        ("[vllm]", "sets 'vllm'"),
        ('[agent.kinds.terminal]\nname = "own:Agent"', "sets 'agent.kinds'"),
        ('[eval.agent]\nname = "own:Agent"', "sets 'eval.agent'"),
        ('[agent]\nname = "own:Agent"', "is not built in"),
    ],
)
def test_nor_can_it_ask_when_its_settings_are_given_as_the_recipe(command, text, message):
    Path("agent.toml").write_text(text)
    error = CliRunner().invoke(app, [command, "x", "--model=m", "--recipe=agent.toml"]).exception
    assert isinstance(error, InputError) and message in str(error)


def test_an_exports_settings_work_as_the_recipe():
    Path("agent.toml").write_text('[agent]\nname = "bash"\nmax_turns = 3\ncommand_timeout = 2')
    for_do = load_settings("m", "agent.toml", {}).agent
    for_eval = EvaluationOptions(model="m").load("agent.toml", {}, None).agent
    assert (for_do.max_turns, for_do.command_timeout) == (3, 120)
    assert (for_eval.max_turns, for_eval.command_timeout) == (3, 2)
    Path("agent.toml").write_text('[agent]\nname = "own:Agent"')
    assert EvaluationOptions(agent="own:Agent").load("agent.toml", {}, None).agent.name == "own:Agent"


def test_the_settings_are_those_of_the_agent_that_was_trained():
    tmax = trained_settings(manifest_of({"agent.name": "tmax"}))
    assert (tmax["agent.max_format_errors"], tmax["sampling.temperature"]) == (64, 0.7)
    other = trained_settings(manifest_of({"agent.system": "A.", "eval.agent.system": "B."}))
    assert other["agent.system"] == "A."
    by_kind = trained_settings(manifest_of({"agent.kinds.tools": {"name": "tools", "max_turns": 7}}, "tools"))
    assert (by_kind["agent.name"], by_kind["agent.max_turns"]) == ("tools", 7)
    assert "agent.submit" not in by_kind


@pytest.mark.parametrize(
    ("template", "agent", "files"),
    [
        (PLAIN, "bash", {"system_prompt.txt", "Modelfile"}),
        (WITH_TOOLS, "bash", {"system_prompt.txt"}),
        (PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ loop.index }}"), "tmax", {"system_prompt.txt"}),
        (PLAIN, "code", set()),
    ],
    ids=["code blocks", "tool calls", "numbered turns", "no shell"],
)
def test_only_what_is_known_to_be_right_is_written(tiny, template, agent, files):
    folder = shutil.copytree(tiny(), Path("m"))
    (folder / "chat_template.jinja").write_text(template)
    usage = describe_usage({"agent.name": agent}, load_chat(ModelSettings(name="m")))
    assert usage.files.keys() == {"agent.toml", *files}
    assert ("ollama create" in usage.card_section) == ("Modelfile" in files)
    if agent == "bash":
        format = tomllib.loads(usage.files["agent.toml"])["agent"]["format"]
        assert (format == "tools") == ("call the bash tool" in usage.files["system_prompt.txt"])
        assert (format == "tools") == (template == WITH_TOOLS) == ("tools=tools" in usage.card_section)


def test_older_spellings_mean_the_same_to_transformers(tiny):
    folder = shutil.copytree(tiny(), Path("m"))
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123.0}
    transformers.AutoConfig.from_pretrained(folder, rope_parameters=rope).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=["<|start|>"]).save_pretrained(
        folder
    )

    def as_loaded():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        return config.rope_parameters, tokenizer.all_special_tokens, tokenizer.encode("<|start|>left x")

    before = as_loaded()
    add_older_spellings(folder)
    assert as_loaded() == before
    config, tokenizer = (
        json.loads((folder / f"{name}config.json").read_text()) for name in ("", "tokenizer_")
    )
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (123, 2)
    assert (
        tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in tokenizer
    )
