"""Which changes of its settings a folder resumes with."""

from pathlib import Path

import pytest

from shellcamp import InputError, load_recipe
from shellcamp.evals.identity import stored_settings
from shellcamp.recipe import SandboxSettings
from shellcamp.recipe.section import Milestone
from shellcamp.store.documents import read_document, write_document
from shellcamp.store.folder import changed_settings
from shellcamp.store.runs import Manifest, StoredResults, begin, read_manifest


def test_any_key_may_be_newer_than_a_folder():
    tables = {
        "rl": {},
        "tasks.generate": {},
        "tasks.mix.more": {"path": "more"},
        "eval.sets.named": {"path": "named"},
        "reward.parts.mine": {"weight": 1},
        "reward.judge": {"model": "m", "base_url": "http://127.0.0.1:1/v1"},
    }
    given = {f"{table}.{key}" for table, keys in tables.items() for key in keys} | {"tasks.generate.held_out"}
    now = stored_settings(load_recipe(None, tables))
    by_host = {
        f"sandbox.{name}" for name, field in SandboxSettings.model_fields.items() if field.default_factory
    }
    for key in now.keys() - given - by_host:
        older = {other: value for other, value in now.items() if other != key}
        assert not list(changed_settings(older, now)), key
        assert list(changed_settings(older, now | {key: "else"})) == [(key, now[key], "else")]


def test_a_retired_key_is_no_change_but_a_dropped_entry_or_a_new_table_is():
    now = stored_settings(load_recipe(None, {"rl": {}}))
    assert not list(changed_settings(now | {"rl.retired": 1, "model.retired": 1}, now))
    for key in ("sandbox.images.base", "agent.options.parser", "eval.agent.max_turns", "model.weights"):
        assert list(changed_settings(now | {key: 1}, now)) == [(key, 1, None)]
    assert ("rl.steps", None, 30) in changed_settings(stored_settings(load_recipe()), now)


@pytest.mark.parametrize(
    ("key", "fixed_by"),
    [
        ("seed", Milestone.FIRST_RESULT),
        ("eval.agent.kinds.tools.max_turns", Milestone.FIRST_RESULT),
        ("sandbox.image_settings.python:3.13-slim.env.HOME", Milestone.FIRST_RESULT),
        ("tasks.train_tiers", Milestone.TRAINING_ROLLOUT),
        ("learner.lora_rank", Milestone.TRAINED_WEIGHTS),
        ("sft.data", Milestone.TRAINED_WEIGHTS),
        ("sft.epochs", Milestone.STAGE_AFTER_SFT),
        ("distill.attempts", Milestone.DISTILL_CHECKPOINT),
        ("distill.epochs", Milestone.RL_ROLLOUT),
        ("reward.parts.mine.weight", Milestone.RL_ROLLOUT),
        ("tasks.mix.v1.2.weight", Milestone.TRAINING_ROLLOUT),
        ("tasks.mix.v1.2.path", None),
        ("rl.steps", None),
        ("reward.judge.base_url", None),
        ("eval.agent.kinds.tools.search_url", None),
        ("vllm.arguments", None),
    ],
)
def test_a_key_is_fixed_by_the_milestone_that_its_field_is_marked_with(key, fixed_by):
    fixing = [milestone for milestone in Milestone if StoredResults([milestone]).depend_on(key)]
    assert fixing == ([fixed_by] if fixed_by else [])


def on_harbor(**options):
    recipe = load_recipe(None, {"sandbox": {"backend": "harbor:modal", "options": options}})
    return Manifest(kind="eval", settings=stored_settings(recipe))


@pytest.mark.parametrize(("before", "after"), [({}, {"key": "hush"}), ({"key": "hush"}, {"key": "hush2"})])
def test_a_change_of_the_sandboxs_options_is_refused_and_their_values_are_not_stored(before, after):
    begin(Path("out"), on_harbor(**before))
    begin(Path("out"), on_harbor(**before))
    with pytest.raises(InputError, match=r"sandbox\.options was") as refusal:
        begin(Path("out"), on_harbor(**after))
    assert "hush" not in str(refusal.value) + Path("out/run.json").read_text()


def test_a_folder_without_a_digest_of_the_options_resumes_and_gets_one():
    earlier = on_harbor(key="hush")
    del earlier.settings["sandbox.options"]
    begin(Path("out"), earlier)
    begin(Path("out"), on_harbor(key="hush"))
    assert "sandbox.options" in read_manifest(Path("out")).settings


@pytest.mark.parametrize("value", ["half \ud83d", "😀\0", 0.1 + 0.2, 5e-324, 10**30, float("inf"), -0.0])
def test_a_document_reads_back_as_it_was_written(value):
    write_document(Path("a.json"), {"value": value}, durable=False)
    assert repr(read_document(Path("a.json"))["value"]) == repr(value)
