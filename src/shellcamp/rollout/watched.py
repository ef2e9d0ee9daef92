"""The environment as an agent gets it, which notes how each call went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from shellcamp.core.protocols import Environment
from shellcamp.core.records import FINAL_ANSWER, Call, Result, Turn, latest_step
from shellcamp.core.text import head_and_tail
from shellcamp.models.wire import encodable

_KEPT_CHARACTERS = 4000


@dataclass
class Activity:
    """What an agent has done with its environment."""

    calls: list[Call] = field(default_factory=list)
    last_result: Result | None = None

    def keep(self, result: Result) -> None:
        """Remember the head and the tail of a result."""
        output = encodable(head_and_tail(result.output, _KEPT_CHARACTERS))
        self.last_result = Result(output=output, exit_code=result.exit_code, timed_out=result.timed_out)


def watched(environment: Environment, turns: Sequence[Turn], activity: Activity) -> Environment:
    """Each call is noted in `activity`. `turns` is the list that the model adds to."""

    async def solve() -> Result:
        result = await environment.solve()
        if isinstance(result, Result):
            activity.keep(result)
        return result

    async def call(tool: str, arguments: Mapping[str, Any], *more: Any, **options: Any) -> Result:
        turn, failed = latest_step(turns), True  # As it stays, if the call is cut short.
        paused = False
        try:
            result = await environment.call(tool, arguments, *more, **options)
            failed = isinstance(result, Result) and (result.exit_code != 0 or result.timed_out)
            paused = isinstance(result, Result) and result.request is not None  # A cell counts when it ends.
            if isinstance(result, Result) and tool != FINAL_ANSWER.name:
                activity.keep(result)
            return result
        finally:
            if not paused:
                activity.calls.append(Call(turn=turn, tool=encodable(str(tool)), failed=failed))

    return cast(Environment, _Proxy(environment, call, solve))


class _Proxy:
    """But for `call` and `solve` it is the environment, even to `isinstance`, which an agent may use."""

    def __init__(self, inner: Environment, call: object, solve: object) -> None:
        vars(self).update(_Proxy__inner=inner, call=call, solve=solve)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__inner, name, value)
