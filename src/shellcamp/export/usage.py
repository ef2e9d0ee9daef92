"""What an exported model needs besides its weights: its agent's settings, its prompt, and how to run it."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from shellcamp.agents.table import AGENTS
from shellcamp.agents.tools import uses_tools
from shellcamp.core.protocols import Environment
from shellcamp.environments.terminal.environment import BASH
from shellcamp.export.agent_settings import SETTINGS_FILE, settings_text, shell_agent_of
from shellcamp.export.ollama import GGUF_FILE, MODELFILE, modelfile
from shellcamp.models.wire import tool_to_wire
from shellcamp.recipe import AgentSettings, Recipe
from shellcamp.recipe.loading import read_recipe

if TYPE_CHECKING:
    from shellcamp.engine.chat import Chat

PROMPT_FILE = "system_prompt.txt"
_EVAL_OPTIONS = f"--model my-model --recipe my-model/{SETTINGS_FILE}"
_REQUEST = "Count the lines of notes.txt."


@dataclass(frozen=True)
class ModelUsage:
    """The files and the text that let an export stand alone."""

    files: dict[str, str]
    """The text of each file, by its name."""
    card_section: str
    """The body of the card's section on using the model, in Markdown."""


def describe_usage(settings: dict[str, Any], chat: "Chat") -> ModelUsage:
    """Describe how to use a model that was trained with these `settings`, which have dotted keys."""
    recipe = read_recipe(None, settings)
    agent = recipe.agent
    is_shell_agent = shell_agent_of(agent) is not None
    native = is_shell_agent and uses_tools(agent, chat.renderer.native_tools)
    if is_shell_agent:  # A server may offer tool calls to a model that was trained without them.
        settings = settings | {"agent.format": "tools" if native else "fenced"}
    files = {SETTINGS_FILE: settings_text(settings)}
    if system := _system_prompt(agent, native=native):
        files[PROMPT_FILE] = system
    if is_shell_agent and not native and (text := modelfile(chat, system, recipe.sampling)):
        files[MODELFILE] = text

    parts = [
        f"`{SETTINGS_FILE}` holds the prompt, limits and sampling that the model was trained with. "
        "The examples take this folder to be `my-model`."
    ]
    if is_shell_agent:
        parts += _as_shell_agent(native=native)
    else:
        parts += ["Evaluate it with:", _shell(f"shellcamp eval TASKS {_EVAL_OPTIONS}")]
    if agent.name not in AGENTS:
        parts.append("Its agent is not built in. If you trust that code, add `--agent MODULE:ATTRIBUTE`.")
    parts += _in_transformers(recipe, chat, has_prompt=bool(system), native=native)
    parts += _on_servers(chat, is_shell_agent=is_shell_agent, has_modelfile=MODELFILE in files)
    return ModelUsage(files, "\n\n".join(parts))


def _system_prompt(agent: AgentSettings, *, native: bool) -> str:
    """Return the agent's prompt for a task that wants no answer, or "" if it has none or it is not known."""
    agent_class = shell_agent_of(agent)
    if agent.system is not None or not agent_class:
        return agent.system or ""
    no_environment = cast(Environment, SimpleNamespace(tools=(), call=lambda: None))
    return agent_class.rules(agent, no_environment, native=native).system_prompt()


def _as_shell_agent(*, native: bool) -> list[str]:
    how = "a call of the tool `bash(command)`" if native else "a `bash` code block"
    return [
        "shellcamp runs the model's commands in a sandbox, shows what they change, and asks before it "
        "applies that:",
        _shell(f'shellcamp do "{_REQUEST}" --model my-model --in my-folder'),
        f"The model gives each command as {how}, and expects the command's output in the next message. "
        f"It ends with the command that `submit` names in `{SETTINGS_FILE}`. Its commands can be wrong "
        "and destructive, so run them only in a sandbox.",
    ]


def _in_transformers(recipe: Recipe, chat: "Chat", *, has_prompt: bool, native: bool) -> list[str]:
    sampling = recipe.sampling
    drawing = "do_sample=False"
    if sampling.temperature:
        drawing = f"do_sample=True, temperature={sampling.temperature}, top_p={sampling.top_p}, top_k=0"
    options = "" if chat.style.thinking is None else f", enable_thinking={chat.style.thinking}"
    lines = [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        'tokenizer = AutoTokenizer.from_pretrained("my-model")',
        'model = AutoModelForCausalLM.from_pretrained("my-model")',
        f'messages = [{{"role": "user", "content": "{_REQUEST}"}}]',
    ]
    if has_prompt:
        lines += [
            f'with open("my-model/{PROMPT_FILE}", encoding="utf-8") as file:',
            '    messages.insert(0, {"role": "system", "content": file.read()})',
        ]
    if native:
        lines.append(f"tools = [{tool_to_wire(BASH)!r}]")
        options += ", tools=tools"
    lines += [
        f'prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"'
        f", return_dict=True{options})",
        f"ids = model.generate(**prompt, max_new_tokens={sampling.max_tokens}, {drawing})",
        'print(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return ["This prints its first reply with transformers alone:", "\n".join(["```python", *lines, "```"])]


def _on_servers(chat: "Chat", *, is_shell_agent: bool, has_modelfile: bool) -> list[str]:
    def ask(port: int) -> str:
        command = f'do "{_REQUEST}"' if is_shell_agent else "eval TASKS"
        options = "--model my-model" if is_shell_agent else _EVAL_OPTIONS
        return f"shellcamp {command} {options} --base-url http://127.0.0.1:{port}/v1"

    parts = [
        "For llama.cpp, convert it with the script in llama.cpp's repository, and serve it:",
        _shell(
            f"python llama.cpp/convert_hf_to_gguf.py my-model --outfile my-model/{GGUF_FILE}",
            f"llama-server --model my-model/{GGUF_FILE} --ctx-size {chat.context} --parallel 1 --port 8080 &",
            ask(8080),
        ),
    ]
    if has_modelfile:
        parts += [
            f"Ollama takes the same file. `{MODELFILE}` gives it the chat format, prompt and sampling:",
            _shell(f"ollama create my-model --file my-model/{MODELFILE}", ask(11434)),
        ]
    return parts


def _shell(*commands: str) -> str:
    return "\n".join(["```bash", *commands, "```"])
