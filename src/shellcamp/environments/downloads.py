"""Tell from a verifier's log whether a failed download kept its tests from running."""

import re

_FETCH_FAILURES = {
    "apt": r"^E: (Failed to fetch|Unable to (locate package|fetch)|Package .* has no installation)",
    "pip": r"^ERROR: (No matching distribution|Could not (find a version|install packages due to an OS))",
    "uv": r"^\W*(error: )?(Failed to (download|fetch)|Request failed after)",
    "npm": r"^npm (ERR!|error) (network|code (EAI_AGAIN|ENOTFOUND|ETIMEDOUT|ECONNRE))",
}
# Tests also use these on the agent's own services.
_CLIENTS = {
    "curl": r"curl: \((?:5|6|7|28|35|56|60)\) (.*)",
    "wget": r"^wget: unable to resolve host (.*)",
    "git": r"^fatal: unable to access '(https?://[^/]*)",
}
_OUTSIDE = re.compile(r"(?<![\w.-])[\w-]+\.[\w.-]*[a-z]{2}", re.I)
_TESTS_RAN = re.compile(
    r"\b\d+ (passed|failed|passing|failing|errors? in)\b|^Ran \d+ tests?|^(--- )?(FAIL|PASS)(ED)?\b", re.M
)


def blocking_downloads(log: str) -> frozenset[str]:
    """Name the tools that could not download, unless the log shows that tests ran all the same."""
    if _TESTS_RAN.search(log):
        return frozenset()
    return failed_fetches(log)


def failed_fetches(log: str) -> frozenset[str]:
    tools = {tool for tool, pattern in _FETCH_FAILURES.items() if re.search(pattern, log, re.M)}
    for tool, pattern in _CLIENTS.items():
        for hit in re.finditer(pattern, log, re.M):
            if _OUTSIDE.search(hit[1][:300]) or "command not found" in log[hit.end() : hit.end() + 2000]:
                tools.add(tool)
    return frozenset(tools)
