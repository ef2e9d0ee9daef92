"""Tell from a verifier's log whether a failed download kept its tests from running.

A log cannot say who is to blame, since an agent can break the network or apt too. It only names the tools
that failed. A run of the verifier on the untouched task (a new sandbox in which no agent has worked) then
decides whether the rollout is an error or scores 0.
"""

import re

_INSTALLER_FAILURES = {
    "apt": r"^E: (Failed to fetch|Unable to (locate package|fetch)|Package .* has no installation)",
    "pip": r"^ERROR: (No matching distribution|Could not (find a version|install packages due to an OS)"
    r"|HTTP error \d+ while getting|THESE PACKAGES DO NOT MATCH)|^pip\._vendor\.\S+(Timeout|Protocol)Error",
    "uv": r"^[^\w\n]*(error: )?(Failed to (download|fetch)|Request failed after)",
    "npm": r"^npm (ERR!|error) (network|code (EAI_AGAIN|ENOTFOUND|ETIMEDOUT|ECONNRE|E429|E5\d\d))",
    # This shows even where the download was silent, or curl itself could not be installed.
    "uv's installer": r"\buvx: (command )?not found|/\.local/bin/(env|uvx?): No such file",
}
# Tests also use these clients on the agent's own services, so a failure alone proves nothing.
_CLIENT_FAILURES = {
    "curl": r"curl: \(\d+\) (.*)",
    "wget": r"^(?:wget: |Connecting to (?=.*failed: )|[\d :-]*ERROR \d{3}: )(.*)",
    "git": r"^fatal: unable to access '(https?://[^/]*)",
}
_OUTSIDE_HOST = re.compile(r"(?:^|\s|//|['\u2018])[\w-]+\.[\w.-]*[a-z]{2}", re.I)
"""Matches a host name with a dot in it, which `localhost` and an IP address are not."""
_MISSING_PROGRAM = re.compile(r"command not found|: \d+: \S+: not found")
_TESTS_RAN = re.compile(
    r"\b\d+ (passed|failed|passing|failing|errors? in)\b|^Ran \d+ tests?|^(--- )?(FAIL|PASS)(ED)?\b"
    r"|^=+ test session starts",
    re.M,
)


def blocking_downloads(log: str) -> frozenset[str]:
    """Name the tools that could not download, unless the log shows that tests ran all the same."""
    if _TESTS_RAN.search(log):
        return frozenset()
    return failed_fetches(log)


def failed_fetches(log: str) -> frozenset[str]:
    """Name the tools that could not download something.

    A client such as curl counts only if it names an outside host, or if a program is missing soon after.
    """
    tools = {tool for tool, pattern in _INSTALLER_FAILURES.items() if re.search(pattern, log, re.M)}
    for tool, pattern in _CLIENT_FAILURES.items():
        for failure in re.finditer(pattern, log, re.M):
            afterwards = log[failure.end() : failure.end() + 2000]
            if _OUTSIDE_HOST.search(failure[1][:300]) or _MISSING_PROGRAM.search(afterwards):
                tools.add(tool)
    return frozenset(tools)
