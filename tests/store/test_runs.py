"""Settings that were added or retired since a folder was written count as no change."""

from shellcamp import load_recipe
from shellcamp.evals.evaluate import stored_settings
from shellcamp.recipe import SandboxSettings
from shellcamp.store.runs import changed_settings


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
