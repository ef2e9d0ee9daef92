"""The environment as an agent gets it, which notes how each call went."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from shellcamp.core.protocols import Environment
from shellcamp.core.records import Call, Result, Turn, latest_step
from shellcamp.models.wire import encodable


def watched(environment: Environment, turns: Sequence[Turn], calls: list[Call]) -> Environment:
    """Each call is added to `calls`. `turns` is the list that the model adds to."""

    async def call(tool: str, arguments: Mapping[str, Any], *more: Any, **options: Any) -> Result:
        turn, failed = latest_step(turns), True  # As it stays, if the call is cut short.
        paused = False
        try:
            result = await environment.call(tool, arguments, *more, **options)
            failed = isinstance(result, Result) and (result.exit_code != 0 or result.timed_out)
            paused = isinstance(result, Result) and result.request is not None  # A cell counts when it ends.
            return result
        finally:
            if not paused:
                calls.append(Call(turn=turn, tool=encodable(str(tool)), failed=failed))

    return cast(Environment, _Proxy(environment, call))


class _Proxy:
    """But for `call`, it is the environment, even to `isinstance`: an agent may be made for one class."""

    def __init__(self, inner: Environment, call: object) -> None:
        vars(self).update(_Proxy__inner=inner, call=call)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__inner, name, value)
