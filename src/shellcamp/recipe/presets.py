"""The defaults that an agent's name brings with it. Whatever a recipe sets wins over them."""

from collections.abc import Mapping
from typing import Any

_AGENT = {
    "submit": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    "max_turns": 64,
    "max_tokens": 65536,
    "max_format_errors": 1,
    "max_output": 10_000,
    "command_timeout": 120,
}
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "max_tokens": 16384}
_RL = {"unsubmitted": "zero", "min_agent_seconds": 86400, "min_verifier_seconds": 600}
_EVAL_AGENT = {"max_format_errors": 64}
_EVAL_SAMPLING = {"temperature": 0.7, "top_p": 0.95}


def with_preset(data: dict[str, Any]) -> dict[str, Any]:
    """`data` is a recipe that has not been validated yet."""
    if _names_tmax(data):
        defaults = {
            "model": {"keep_thinking": True},
            "agent": _AGENT,
            "sampling": _SAMPLING,
            "eval": {"agent": _EVAL_AGENT, "sampling": _EVAL_SAMPLING},
        }
        return _merge(defaults | ({"rl": _RL} if data.get("rl") is not None else {}), data)
    in_evaluation = {"agent": _AGENT | _EVAL_AGENT, "sampling": _SAMPLING | _EVAL_SAMPLING}
    if _names_tmax(data.get("eval")):
        return _merge({"eval": in_evaluation}, data)
    match data:
        case {"eval": {"sets": dict(sets)}}:
            named = {name: in_evaluation if _names_tmax(table) else {} for name, table in sets.items()}
            return _merge({"eval": {"sets": named}}, data)
    return data


def _names_tmax(table: Any) -> bool:
    agent = table.get("agent") if isinstance(table, dict) else None
    return isinstance(agent, dict) and str(agent.get("name")).strip().lower() == "tmax"


def _merge(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in given.items():
        nested = isinstance(value, dict) and isinstance(defaults.get(key), dict)
        merged[key] = _merge(defaults[key], value) if nested else value
    return merged
