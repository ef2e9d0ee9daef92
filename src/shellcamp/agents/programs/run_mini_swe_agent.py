"""Run mini-swe-agent's default agent, with the prompts that it ships.

mini-swe-agent is a third party's small bash agent. `agents/command.py` starts this script in the sandbox, and
passes its settings as JSON in $SHELLCAMP_OPTIONS.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path


def main() -> int:
    """Work on the task, and return the exit status: 0 if the agent submitted."""
    # These variables are taken out of the environment, so that the agent's commands do not see them.
    ours = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("OPENAI_", "SHELLCAMP_"))
    }
    options = json.loads(ours["SHELLCAMP_OPTIONS"])
    task_variables = dict(os.environ)
    os.environ.update(
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MODE="PRODUCTION",  # Otherwise litellm loads the task's .env file.
        MSWEA_GLOBAL_CONFIG_DIR=ours["SHELLCAMP_FILES"],
        MSWEA_SILENT_STARTUP="1",
    )
    config = import_module("minisweagent.config").get_config_from_spec(
        "mini.yaml" if options["tools"] else "mini_textbased.yaml"
    )
    config["model"].update(
        model_class="litellm" if options["tools"] else "litellm_textbased", cost_tracking="ignore_errors"
    )
    # The request's timeout is a whole day, since the rollout enforces the time limit. A client that gave up
    # on a slow reply would only ask for it again.
    config["model"].setdefault("model_kwargs", {}).update(
        api_base=ours["OPENAI_BASE_URL"], api_key=ours["OPENAI_API_KEY"], timeout=86400
    )
    model = import_module("minisweagent.models").get_model(f"openai/{ours['OPENAI_MODEL']}", config["model"])
    shell = import_module("minisweagent.environments.local").LocalEnvironment(
        **config["environment"], timeout=max(1, round(options["command_timeout"]))
    )
    limits = {"cost_limit": 0, "max_consecutive_format_errors": options["max_format_errors"]}
    agent = import_module("minisweagent.agents.default").DefaultAgent(
        model, shell, **config["agent"] | limits
    )
    os.environ.clear()  # The agent's commands are to inherit only the task's own variables.
    os.environ.update(task_variables)
    outcome = agent.run(Path(ours["SHELLCAMP_INSTRUCTION_FILE"]).read_text())
    return 0 if outcome.get("exit_status") == "Submitted" else int(options["gave_up"])


if __name__ == "__main__":
    sys.exit(main())
