"""A key that nothing in the recipe uses is refused by name, and no sound recipe is."""

from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.agents.table import AGENTS
from shellcamp.campaign import settings as campaigns
from shellcamp.campaign.search_space import SearchSpace
from shellcamp.evals.identity import stored_settings
from shellcamp.recipe import Recipe
from shellcamp.recipe.keys import all_keys, find_setting
from shellcamp.recipe.loading import shipped
from shellcamp.runs.recipes import load_for, load_for_evaluation, load_variant
from shellcamp.store.runs import Manifest, begin

URL = "http://me:hush@127.0.0.1:1/v1"
CODE, WEB = {"agent.name": "code"}, {"agent.name": "code", "agent.functions": ["web_search"]}
MIX = {"tasks.mix.a.path": "a"}
A_SET = {"eval.sets.a.path": "a"}


def for_run(source, overrides, resuming=None):
    return load_for("run", source, overrides, resuming)


@pytest.mark.parametrize(
    ("key", "value", "idle", "acting"),
    [
        ("agent.search_url", URL, {}, WEB),
        ("agent.search_url", URL, CODE, {"agent.name": "mine:Agent"}),
        ("agent.fetch_hosts", ["a"], WEB, CODE | {"agent.functions": ["fetch_page"]}),
        ("agent.compact_after", 9, {}, {"agent.kinds.question.name": "code"}),
        ("agent.compact_after", 9, {}, A_SET | {"eval.sets.a.agent.name": "code"}),
        ("agent.compact_after", 9, {"eval.agent": {"name": "code", "compact_after": 5}}, CODE),
        ("agent.kinds.tools.compact_after", 9, {"agent.kinds.question.name": "code"}, CODE),
        ("eval.agent.compact_after", 9, CODE | {"eval.agent.name": "bash"}, CODE),
        ("eval.sets.a.agent.format", "fenced", A_SET | CODE, A_SET),
        ("agent.options.parser_name", "xml", {}, {"agent.name": "terminus-2"}),
        ("agent.command", "true", {"agent.name": "smolagents"}, {"rollout.environment": "mine:Game"}),
        ("agent.files", ["a"], {}, {"rl.reward": "mine:brief"}),
        ("rl.divergence", 0.3, {"rl.loss": "grpo"}, {"rl.loss": "prime"}),
        ("rl.clip", 0.3, {}, {"rl.loss": "grpo"}),
        ("learner.lora_alpha", 8, {"learner.lora_rank": 0}, {}),
        ("sft.min_reward", 0, {}, {"sft.data": "a"}),
        ("tasks.mix.a.weight", 3, MIX | {"sft.data": "a"}, MIX | {"rl": {}}),
        ("tasks.mix.a.weight", 3, MIX | {"distill": {}}, MIX | {"sft": {}}),
        ("tasks.generate.train", 3, {"tasks.train": "a"}, {}),
        ("tasks.generate.split", "dev", {"tasks.held_out": "a"}, {}),
        ("model.dtype", "bfloat16", {"model.base_url": URL}, {}),
        ("model.cache_tokens", 9, {"vllm": {}}, {}),
        ("model.retries", 9, {}, {"model.base_url": URL}),
        ("model.timeout", 9, {}, {"vllm": {}}),
        ("sandbox.options", {"key": "hush"}, {}, {"sandbox.backend": "harbor:modal"}),
        ("sandbox.storage_mb", 9, {"sandbox.backend": "docker"}, {}),
        ("sandbox.proxy_image", "a", {"sandbox.backend": "native"}, {}),
        ("sandbox.image_settings.a.workdir", "/a", {}, {"sandbox.images.a": "host"}),
        ("vllm.servers", 2, {"vllm.urls": ["http://a:1"]}, {}),
        ("vllm.transfer", "files", {}, {"learner.lora_rank": 0}),
        ("tracking.project", "a", {"tracking.to": ["tensorboard"]}, {"tracking.to": ["wandb"]}),
    ],
)
def test_a_key_is_refused_where_it_is_idle_and_taken_where_it_acts(key, value, idle, acting):
    with pytest.raises(InputError, match=f"^{key}\\b.* has no effect, since it needs") as refusal:
        load_recipe(None, idle | {key: value})
    assert "hush" not in str(refusal.value)
    for_run(None, acting | {key: value})


@pytest.mark.parametrize(
    "keys",
    [
        {"reward.floor": 0},
        {"tasks.dev": "dev", "rl": {}},
        {"agent.name": "code", "agent.submit": "done"},
        {"agent.name": "terminus-2", "agent.system": ""},
    ],
)
def test_a_key_that_something_else_reads_is_refused_only_for_a_run(keys):
    load_recipe(None, keys)
    with pytest.raises(InputError, match="has no effect"):
        for_run(None, keys)


def test_every_key_passes_with_its_default():
    tables = ("sft", "distill", "rl", "reward", "vllm", "ray")
    written = Recipe.model_validate({table: {} for table in tables}).model_dump(mode="json")
    written["agent"]["name"], written["rl"]["loss"], written["learner"]["lora_rank"] = "nop", "grpo", 0
    assert for_run(None, written).learner.lora_alpha == 32


def test_every_need_can_be_asked_of_a_recipe_without_the_keys_table():
    unmet = {key for key, _, _ in all_keys() if find_setting(key).unmet_needs(Recipe())}
    assert {"sft.min_reward", "vllm.servers", "reward.judge.alpha"} <= unmet and "seed" not in unmet


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_recipe_takes_any_agent_and_any_table_turned_off(name):
    off = [{table: False} for table in ("sft", "rl", "vllm", "ray")]
    for overrides in [{}, *off, {"vllm": {}}, {"rl.loss": "grpo"}, {"rl.eval_every": 0}]:
        for_run(name, overrides)
    for agent in AGENTS:
        overrides = {"agent.name": agent, "model.base_url": URL, "vllm": False}
        assert load_for_evaluation(name, overrides, purpose="agents").agent.name == agent


@pytest.mark.heavy
@pytest.mark.usefixtures("harbor_python")
@pytest.mark.parametrize("name", campaigns.shipped())
def test_a_shipped_campaign_has_no_unused_key(name):
    assert not list(SearchSpace(campaigns.load_campaign(name)).unused_keys())


def test_a_files_key_is_refused_with_the_files_name_unless_the_file_or_the_overrides_use_it():
    Path("r.toml").write_text("[model]\nretries = 9\n[rl]\nclip = 0.3")
    for overrides in ({}, {"seed": 1}):
        with pytest.raises(InputError, match=r"^r\.toml: rl\.clip = 0\.3: has no effect"):
            load_recipe("r.toml", overrides)
    assert load_recipe("r.toml", {"rl.loss": "grpo"}).model.retries == 9
    with pytest.raises(InputError, match=r"^rl\.divergence"):
        load_recipe("families", {"rl.loss": "grpo", "rl.divergence": 0.3})


def test_a_file_that_is_complete_only_with_its_options_takes_any_agent():
    Path("r.toml").write_text('[model]\nextra_body.top_k = 1\n[agent]\nformat = "fenced"')
    assert load_for_evaluation("r.toml", {"model.base_url": URL, "agent.name": "code"}).agent.name == "code"


def test_an_override_for_an_evaluation_is_judged_by_the_agent_that_is_evaluated():
    Path("r.toml").write_text('[eval.sets.a]\npath = "a"\nagent.name = "code"')
    assert load_for_evaluation("r.toml", {"agent.compact_after": 9}, "a").agent.compact_after == 9
    with pytest.raises(InputError, match=r"agent\.format"):
        load_for_evaluation("r.toml", {"agent.format": "fenced"}, "a")


def test_a_folder_excuses_only_the_value_that_it_was_begun_with(caplog):
    idle = {"agent.search_url": URL}
    begin(Path("old"), Manifest(kind="run", settings=stored_settings(load_variant(None, idle))))
    assert load_recipe(None, idle, resuming="old").agent.search_url == URL and "no effect" in caplog.text
    for overrides, folder in ((idle, "new"), ({"agent.compact_after": 9}, "old")):
        with pytest.raises(InputError, match="has no effect"):
            load_recipe(None, overrides, resuming=folder)
