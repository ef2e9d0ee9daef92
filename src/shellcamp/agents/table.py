"""The table of built-in agents. It imports nothing, so that `--help` can list them quickly."""

AGENTS = {
    "bash": "shellcamp.agents.bash:BASH",
    "tmax": "shellcamp.agents.tmax:TMAX",
    "tools": "shellcamp.agents.tools:TOOLS",
    "mcp": "shellcamp.agents.mcp:MCP",
    "code": "shellcamp.agents.code:CODE",
    "browser": "shellcamp.agents.browser:BROWSER",
    "terminus-2": "shellcamp.agents.terminus:TERMINUS",
    "command": "shellcamp.agents.command:COMMAND",
    "mini-swe-agent": "shellcamp.agents.command:MINI_SWE_AGENT",
    "smolagents": "shellcamp.agents.command:SMOLAGENTS",
    "oracle": "shellcamp.agents.baselines:ORACLE",
    "nop": "shellcamp.agents.baselines:NOP",
}
"""Where each built-in agent's `AgentSpec` is, by its name. A module is imported only when it is used."""
