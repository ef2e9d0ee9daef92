"""The commands agree with each other, with the code behind them and with docs/cli.md."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from scripts import cli_reference
from shellcamp import InputError, Recipe
from shellcamp.agents.table import AGENTS
from shellcamp.bridges.server import access
from shellcamp.bridges.server import command as serving
from shellcamp.cli.main import app, spread_groups
from shellcamp.cli.options import TaskSetOptions
from shellcamp.factory.mine.options import DEFAULT_LAST
from shellcamp.factory.synth.terminal import IMAGE
from shellcamp.recipe.loading import shipped

COMMANDS = dict(cli_reference.commands())
FLAGS = {
    name: {parameter.opts[0]: parameter for parameter in command.params} for name, command in COMMANDS.items()
}


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False, terminal_width=78)


def test_the_reference_is_complete_and_current():
    page = cli_reference.PAGE.read_text()
    assert page == cli_reference.page(), "run scripts/cli_reference.py"
    for name, command in COMMANDS.items():
        section = re.search(rf"## `{name}[ `].*?(?=\n## |\Z)", page, re.S)[0]
        assert all(
            parameter.opts[0] in section for parameter in filter(cli_reference.is_option, command.params)
        )


def test_a_flag_is_spelt_the_same_in_every_command():
    forms = defaultdict(set)
    for name, command in COMMANDS.items():
        for parameter in command.params:
            assert parameter.help and (parameter.metavar or parameter.is_flag), (name, parameter.opts)
            assert parameter.opts[0].islower()
            if cli_reference.is_option(parameter):
                forms[parameter.opts[0]].add((*parameter.opts, parameter.metavar))
    # export also writes files, and synth has a band for each tier.
    assert {flag for flag, found in forms.items() if len(found) > 1} == {"--out", "--band"}


def test_which_commands_take_json_and_the_sandboxes_options():
    assert {name for name, flags in FLAGS.items() if "--json" not in flags} == {"shell", "mcp"}
    together = {"--image", "--sandbox", "--no-pull", "--allow-env", "--set"}
    without = {"report", "compare", "export", "view", "doctor", "cache list", "cache prune"}
    without |= {f"tasks {name}" for name in ("list", "generate", "split", "overlap", "label")}
    assert {name for name, flags in FLAGS.items() if not together <= flags.keys()} <= without


@pytest.mark.parametrize("group", [(), ("tasks",), ("cache",)])
def test_no_summary_is_cut_short(group):
    listing = invoke(*group, "--help").stdout.partition("Commands:")[2]
    assert listing and "..." not in listing


def test_help_states_what_the_code_holds():
    """Help has its own copies, as it may not import the code."""
    assert FLAGS["eval"]["--agent"].help.partition(", or ")[0].split(", ") == list(AGENTS)
    assert FLAGS["run"]["recipe"].help.endswith(f": {', '.join(sorted(shipped()))}.")
    assert access.TOKEN in FLAGS["serve"]["--host"].help
    recipe = Recipe()
    for command, flag, default in (
        ("eval", "--agent", recipe.agent.name),
        ("eval", "--concurrency", recipe.rollout.concurrency),
        ("tasks mine", "--last", DEFAULT_LAST),
        ("tasks synth", "--base-image", IMAGE),
        ("serve", "--max-connections", serving.CONNECTIONS),
    ):
        assert FLAGS[command][flag].help.endswith(f"Default: {default}.")


def test_every_option_of_a_nested_group_reaches_the_recipe_and_wins_over_set():
    loaded = []

    def command(*, options: TaskSetOptions):
        loaded.append(options.load())

    small_app = typer.Typer()
    small_app.command()(spread_groups(command))
    words = "--recipe quickstart --sandbox docker --image a=host --no-pull --allow-env A --offline-verifiers"
    words += " --task git-* --limit 2 --set tasks.limit=9 --set sandbox.backend=native --set seed=7"
    assert CliRunner().invoke(small_app, words.split(), catch_exceptions=False).exit_code == 0
    (recipe,) = loaded
    sandbox = recipe.sandbox
    assert recipe.sft and (recipe.seed, recipe.tasks.select, recipe.tasks.limit) == (7, ("git-*",), 2)
    assert (sandbox.backend, sandbox.images["a"], sandbox.allow_env) == ("docker", "host", ("A",))
    assert sandbox.offline_verifiers and not sandbox.pull


def test_generate_takes_tiers_as_eval_does():
    invoke("tasks", "generate", "range", "--tier", "2-3", "--count", "1")
    invoke("tasks", "generate", "--out", "each", "--tier", "3", "--tier", "2", "--count", "1")
    written = [sorted(path.name for path in Path(name).iterdir()) for name in ("range", "each")]
    assert written[0] and written[0] == written[1]
    with pytest.raises(InputError, match="--tier 7"):
        invoke("tasks", "generate", "none", "--tier", "7")


@pytest.mark.parametrize("band", ["0.8-0.2", "0.5", "0-2", "nan-1", ""])
def test_a_bad_band_is_named(band):
    with pytest.raises(InputError, match=r"as in 0\.2-0\.8"):
        invoke("tasks", "calibrate", "set", "--band", band)
