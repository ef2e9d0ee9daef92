"""The table of cases: each command's arguments, its call in the Python API, its input and its floor.

A case runs in a folder of its own, in which `input` is its input. In its texts, `$size` is the size of that
input, `$url` the address of the scripted model, and `$image` the value of `--image`.
"""

from dataclasses import dataclass

from wide import clients
from wide.clients import Client


@dataclass(frozen=True)
class Case:
    """One piece of work, and how to ask for it through each interface that offers it."""

    name: str
    input: str
    """The function of `inputs.py` that makes the input."""
    size: int
    """The size of the small input. It is 0 for a command that takes none, and that runs only once."""
    unit: str
    floor: str
    """The function of `floors.py` that does the same work plainly."""
    cli: str
    """The arguments of `shellcamp`."""
    shows: str = ""
    """A text that the command prints only if it has done all its work."""
    client: Client | None = None
    """What talks to the command, if it is a server or a shell. It checks the answers itself."""
    api: str = ""
    """Python code that does the same with `shellcamp`, and checks the result."""
    serve: Client | None = None
    """A client that does the same with `shellcamp serve`."""
    changes_input: bool = False
    """Whether the command writes into its input, and so gets a copy. `original` is left as it was."""
    own_cache: bool = False
    """Whether the input takes the place of the user's cache."""

    @property
    def interfaces(self) -> list[str]:
        """The interfaces that offer this work."""
        return [name for name in ("cli", "api", "serve") if getattr(self, name)]


def _evaluate(settings: dict[str, object], figure: str) -> str:
    """Write the code that evaluates the input with these settings, and checks a figure of the report."""
    return f"""
recipe = shellcamp.load_recipe(None, {settings!r})
assert shellcamp.evaluate("input", recipe, "out").{figure} == $size
"""


_LOAD = 'assert sum(not task.refusal for task in shellcamp.load_tasks("input")) == $size'
_ON_HOST = "--image base:1=host"
_ORACLE = {"agent.name": "oracle", "sandbox.images": {"base:1": "host"}}
_ANSWERING = {"agent.name": "tools", "model.name": "scripted", "model.base_url": "$url/answer"}
_LONG_EPISODE = {
    "model.name": "scripted",
    "model.base_url": "$url/turns/$size",
    "agent.max_turns": 10**6,
    "sandbox.images": {"base:1": "host"},
}
_ONE_MINED = "--out out --count 1 --repeats 1 --image *=$image"

# fmt: off
CASES = [
    # Reading and sorting sets of tasks.
    Case("tasks list, terminal", "terminal_corpus", 500, "tasks", "read_tasks",
         "tasks list input", "task-$size", api=_LOAD, serve=clients.list_tasks),
    Case("tasks list, tools", "tool_corpus", 200, "tasks", "read_tasks",
         "tasks list input", "store$size", api=_LOAD, serve=clients.list_tasks),
    Case("tasks list, questions", "questions", 2000, "rows", "read_questions",
         "tasks list input", "question-$size", api=_LOAD, serve=clients.list_tasks),
    Case("tasks build", "terminal_corpus", 500, "tasks", "read_tasks",
         f"tasks build input {_ON_HOST}", "$size cached"),
    Case("tasks split", "terminal_corpus", 500, "tasks", "index_wording",
         "tasks split input", "of $size tasks"),
    Case("tasks overlap", "terminal_corpus", 500, "tasks", "search_tasks",
         "tasks overlap input input/part-0", "of $size tasks overlap"),
    Case("tasks label", "audited_tasks", 20, "tasks", "append_labels",
         "tasks label input", "$size written", changes_input=True),
    Case("tasks generate", "nothing", 100, "tasks", "copy_output",
         "tasks generate out --count $size --family last-lines", "$size tasks",
         api='assert len(shellcamp.generate_tasks("out", count=$size, families=["last-lines"])) == $size'),
    # Playing tasks.
    Case("eval, terminal", "shell_tasks", 10, "tasks", "solve_tasks",
         f"eval input --agent oracle --out out {_ON_HOST}", "$size/$size",
         api=_evaluate(_ORACLE, "passed"), serve=clients.solve_shell_tasks),
    Case("eval, tools", "tool_corpus", 10, "tasks", "replay_tools",
         "eval input --agent oracle --out out", "$size/$size",
         api=_evaluate(_ORACLE, "passed"), serve=clients.solve_tool_tasks),
    Case("eval, questions", "questions", 50, "rows", "ask_questions",
         "eval input --agent tools --model scripted --base-url $url/answer --out out", "eval $size/$size",
         api=_evaluate(_ANSWERING, "scored"), serve=clients.answer_questions),
    Case("eval, a long episode", "one_task", 100, "turns", "long_episode",
         "eval input --model scripted --base-url $url/turns/$size --set agent.max_turns=1000000 --out out "
         f"{_ON_HOST} --json", '"turns": $size,',
         api=_evaluate(_LONG_EPISODE, "rollouts[0].turns"), serve=clients.long_episode),
    Case("tasks calibrate", "shell_tasks", 4, "tasks", "solve_per_rollout",
         f"tasks calibrate input --agent oracle -k 2 --results out {_ON_HOST}", "$size above"),
    Case("tasks probe", "one_task", 100, "commands", "run_script",
         f"tasks probe input/task input/script.sh {_ON_HOST}", "reward: 1"),
    Case("shell", "one_task", 100, "commands", "run_script",
         f"shell input/task {_ON_HOST}", client=clients.type_commands),
    Case("mcp", "one_task", 50, "calls", "run_script_with_mcp",
         f"mcp input/task --set agent.max_turns=1000000 --out out {_ON_HOST}", client=clients.call_over_mcp),
    # Reading results.
    Case("report", "evaluation", 500, "rollouts", "read_rollouts",
         "report input", "/$size", api='assert shellcamp.report("input").scored == $size'),
    Case("report --html", "evaluation", 500, "rollouts", "read_rollouts",
         "report input --html out.html", "/$size"),
    Case("compare", "evaluation", 500, "rollouts", "read_rollouts",
         "compare input input", "unpaired 0", api='assert not shellcamp.compare("input", "input").unpaired'),
    Case("view", "evaluation", 500, "rollouts", "read_rollouts",
         "view input --port 0 --json", client=clients.browse),
    *(
        Case(f"export {name}", "evaluation", 500, "rollouts", "rewrite_rollouts",
             f"export input --format {name} --out out.jsonl --json", '"rollouts": $size,')
        for name in ("sft", "dpo", "atropos")
    ),
    Case("export atif", "evaluation", 500, "rollouts", "copy_rollouts",
         "export input --format atif --out out", "$size trajectories"),
    # Making and checking tasks.
    Case("tasks audit, terminal", "shell_tasks", 1, "tasks", "solve_per_attempt",
         f"tasks audit input --repeats 1 {_ON_HOST}", "$size sound", changes_input=True),
    Case("tasks audit, tools", "tool_corpus", 1, "tasks", "replay_per_attempt",
         "tasks audit input --repeats 1", "store$size", changes_input=True),
    Case("tasks synth", "nothing", 1, "tasks", "check_per_attempt",
         "tasks synth out --count $size --no-review --repeats 1 --model scripted --base-url $url/draft "
         "--image *=host", "$size kept"),
    Case("tasks mine", "repository", 10, "commits", "test_per_attempt",
         f"tasks mine input --last $size {_ONE_MINED}", "1 sound tasks"),
    Case("tasks mutate", "repository", 10, "functions", "test_per_attempt",
         f"tasks mutate input {_ONE_MINED}", "1 sound tasks"),
    # Training a tiny model.
    Case("run", "training", 2, "tasks", "train",
         "run input/recipe.toml --out out", "Checkpoint",
         api='assert shellcamp.run(shellcamp.load_recipe("input/recipe.toml"), "out").checkpoint'),
    Case("loop", "training", 2, "tasks", "train",
         "loop input/campaign.toml --out out", "budget.trials = 1 is spent"),
    Case("export model", "trained_run", 2, "layers", "copy_weights",
         "export input/run --format model --out out", "the weights of"),
    # The host.
    Case("examples", "scripts", 2, "scripts", "run_scripts",
         "examples input --count $size --memory memory.jsonl --json", "example-$size.sh"),
    Case("cache list", "image_cache", 100, "images", "read_cache",
         "cache list", "$size images", own_cache=True),
    Case("cache prune", "image_cache", 100, "images", "read_cache",
         "cache prune", "Removed $size images", changes_input=True, own_cache=True),
    Case("doctor", "nothing", 0, "", "start", "doctor", "native sandbox"),
]
# fmt: on
