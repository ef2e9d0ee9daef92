"""Give a verifier the variables that the agent exported, for a task that tests the state of its shell."""

import re
from collections.abc import Mapping

from shellcamp.sandbox.shell import Shell

SAME_SHELL = "run_tests_in_same_shell"
"""The key of a task's metadata that asks for this. It is Terminal-Bench's."""
_SECONDS = 10
_PRINT_VARIABLES = r"""(for name in $(compgen -e); do printf '\0%s=%s' "$name" "${!name}"; done)"""
_STEERS_THE_TESTS = re.compile(
    r"(LD_|BASH|GCONV_|PYTHON|PYTEST|PERL|NODE_|UV_|PIP_|APT_|DPKG_|CURL_|XDG_|SHELLCAMP_).*"
    r"|ENV|SHELLOPTS|PS4|IFS|CDPATH|PATH|HOME|PWD|OLDPWD|VIRTUAL_ENV|CONDA_PREFIX|TEST_DIR|_"
)


async def exported_variables(shell: Shell) -> Mapping[str, str]:
    """Return the shell's exported variables, without those that choose which code the test run executes."""
    result = await shell.run(_PRINT_VARIABLES, _SECONDS)
    pairs = re.findall(r"\0([A-Za-z_]\w*)=([^\0]*)", result.output)
    return {name: value for name, value in pairs if not _STEERS_THE_TESTS.fullmatch(name)}
