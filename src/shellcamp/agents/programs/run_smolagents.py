"""Run smolagents' CodeAgent, with the prompts that it ships, any import, and a tool that runs bash.

smolagents is Hugging Face's library of agents. `agents/command.py` starts this script in the sandbox, and
passes its settings as JSON in $SHELLCAMP_OPTIONS.
"""

import json
import os
import signal
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any


def run_bash(command: str, seconds: float) -> str:
    """Run a command in a new bash, and return up to 1 MiB of its output, followed by how it ended."""
    # Output goes to a file. A service that the command starts would keep a pipe open, and block its reader.
    with tempfile.TemporaryFile() as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(["bash", "-c", command], start_new_session=True, **streams)
        try:
            ending = f"[exit {process.wait(seconds)}]"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            ending = f"[killed after {seconds:g} s]"
        output.seek(0)
        return output.read(1 << 20).decode(errors="replace") + ending


def main() -> None:
    """Work on the task until the agent gives its final answer."""
    # These variables are taken out of the environment, so that the agent's commands do not see them.
    ours = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("OPENAI_", "SHELLCAMP_"))
    }
    options = json.loads(ours["SHELLCAMP_OPTIONS"])
    smolagents = import_module("smolagents")

    # The model is shown this function's docstring.
    def bash(command: str) -> str:
        """Run a command in a new shell, and return its output and its exit code.

        Args:
            command: The command to run.
        """
        return run_bash(command, options["command_timeout"])

    # The rollout enforces the limits on time and turns, so smolagents' own are lifted.
    model = smolagents.OpenAIModel(
        ours["OPENAI_MODEL"],
        api_base=ours["OPENAI_BASE_URL"],
        api_key=ours["OPENAI_API_KEY"],
        client_kwargs={"timeout": None},
    )
    agent = smolagents.CodeAgent(
        tools=[smolagents.tool(bash)],
        model=model,
        additional_authorized_imports=["*"],
        executor_kwargs={"timeout_seconds": options["command_timeout"] + 5},
        max_print_outputs_length=options["max_output"],
        max_steps=1 << 30,
        verbosity_level=0,
    )
    agent.run(Path(ours["SHELLCAMP_INSTRUCTION_FILE"]).read_text())


if __name__ == "__main__":
    main()
