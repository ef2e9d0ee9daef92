"""Runs cells, and passes their function calls to the host. It holds nothing that the agent may not see.

Orders come as lines of JSON on stdin. Reports go to stderr as NUL-ended JSON, each with a fence on stdout.
Each rollout starts one, so it imports little: the C halves of `ast`, `signal` and `threading` are enough.
"""

from __future__ import annotations

import _ast
import _signal  # type: ignore[import-not-found]
import _thread
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_CALL_BYTES = 1 << 19
_FINAL, _TRUE_FINAL = "final_answer", "__final_answer__"
_SHOWN = 50_000
"""Characters of each end of a value or an error."""


class ToolError(Exception):
    """A function refused a call."""


class Stop(BaseException):
    """The host ends the cell. `except Exception` does not catch it."""


def _plain(value: Any) -> Any:
    for method in ("tolist", "isoformat", "__fspath__", "__float__"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, (set, frozenset, range, type({}.keys()), type({}.values()))):
        return list(value)
    raise TypeError(f"a function cannot be given a {type(value).__name__}, only what JSON can hold")


def _as_answer(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)


def _call_the_true_final(tree: Any) -> None:
    """Models often give that name to a variable or a function of their own, and could then never finish."""
    nodes = [tree]
    for node in nodes:
        if isinstance(node, _ast.Call) and isinstance(node.func, _ast.Name) and node.func.id == _FINAL:
            node.func.id = _TRUE_FINAL
        if isinstance(node, (_ast.AST, list)):
            nodes += node if isinstance(node, list) else vars(node).values()


def _describe(error: BaseException, cell: str) -> str:
    """One line in place of a traceback, since a small model has a small context."""
    places, trace = [], error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename.startswith("<cell"):
            places.append((trace.tb_lineno, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and error.filename == cell:
        return f"Line {error.lineno}: {type(error).__name__}: {error.msg}"
    where = f"Line {places[0][0]}" if places else "In showing the value"
    if len(places) > 1 and not places[-1][1].startswith("<"):
        where += f", in {places[-1][1]} at line {places[-1][0]}"
    if isinstance(error, Stop):
        return f"{where}: interrupted\n{error}".rstrip()
    text = str(error)
    if isinstance(error, SystemExit):
        text += " (only the cell has ended; variables are kept)"
    elif isinstance(error, EOFError) and text == "EOF when reading a line":
        text = "a cell gets no input; variables are kept"
    return f"{where}: {type(error).__name__}: {text}".rstrip(": ")


class Kernel:
    def __init__(self, fence: bytes) -> None:
        # Copies, which children do not inherit. A cell gets no input, and both its streams are output.
        self._orders, self._output, self._reports = (
            os.fdopen(os.dup(fd), mode) for fd, mode in ((0, "rb"), (1, "wb"), (2, "wb"))
        )
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(1, 2)
        self._fence, self._pid, self._thread = fence, os.getpid(), _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._token, self._cells = "", 0
        self._running = self._calling = self._overdue = self._answer_as_text = False
        self._readers: dict[str, Any] = {}
        # A real __main__, so that pickle and dataclasses find what cells define.
        sys.modules["__main__"] = main = type(sys)("__main__")
        self._names = vars(main)
        self._names.update(ToolError=ToolError, read_file=self.read_file)

    def _exchange(self, report: dict[str, Any]) -> dict[str, Any]:
        text = json.dumps(
            {"token": self._token, **report}, ensure_ascii=False, allow_nan=False, default=_plain
        )
        data = text.encode(errors="replace")
        if "name" in report and len(data) > MAX_CALL_BYTES:
            raise ValueError(f"a call's arguments may take at most {MAX_CALL_BYTES >> 10} KiB")
        for stream, part in ((self._reports, data + b"\0"), (self._output, self._fence)):
            stream.write(part)
            stream.flush()
        line = self._orders.readline()
        if not line:
            os._exit(0)
        order: dict[str, Any] = json.loads(line)
        self._token = order["token"]
        return order

    def _interrupt(self, *_: object) -> None:
        if self._calling:  # An exception now would leave half a message on the channel.
            self._overdue = True
        elif self._running:
            self._running = False
            raise Stop

    def _ask(self, report: dict[str, Any]) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("another process cannot call the session's functions; use threads")
        in_main = _thread.get_ident() == self._thread
        with self._lock:
            if not self._running:
                raise Stop
            self._calling = in_main
            try:
                order = self._exchange(report)
            finally:
                self._calling = False
        if "stop" in order or self._overdue:
            raise Stop(order.get("stop", ""))
        if "error" in order:
            raise (TypeError if order.get("misfit") else ToolError)(order["error"])
        if "text" in order:
            return order["text"]
        try:
            return json.loads(order["json"])
        except ValueError:
            return order["json"]

    def _function(self, name: str, doc: str) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            if name == _FINAL and self._answer_as_text:
                args = tuple(map(_as_answer, args))
                kwargs = {key: _as_answer(value) for key, value in kwargs.items()}
            return self._ask({"kind": "call", "name": name, "args": args, "kwargs": kwargs})

        function.__name__ = function.__qualname__ = name
        function.__doc__ = doc
        return function

    def read_file(self, path: str, member: str | None = None) -> Any:
        """Read a text, CSV, JSON, zip, xlsx, docx, pptx or PDF file, or a member of a zip file."""

        def load(name: str) -> Any:
            return self._ask({"kind": "load", "name": name})

        if "read" not in self._readers:
            exec(load("readers"), self._readers)
        return self._readers["read"](path, member, load)

    def _evaluate(self, code: str, cell: str) -> str:
        tree: Any = compile(code, cell, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        if _FINAL in code:
            _call_the_true_final(tree)
        compile(tree, cell, "exec", dont_inherit=True)  # So that no line runs if the last cannot.
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
        exec(compile(tree, cell, "exec", dont_inherit=True), self._names)
        if last is None:
            return ""
        value = eval(compile(_ast.Expression(last), cell, "eval", dont_inherit=True), self._names)
        return "" if value is None else repr(value)

    def _run(self, order: dict[str, Any]) -> tuple[str, bool]:
        for name, doc in order["functions"].items():
            self._names[name] = self._function(name, doc)
        if _FINAL in order["functions"]:
            self._names[_TRUE_FINAL] = self._names[_FINAL]
        self._answer_as_text = order["answer_as_text"]
        self._cells += 1
        cell, self._overdue = f"<cell {self._cells}>", False
        try:
            try:
                self._running = True
                return self._evaluate(order["code"], cell), False
            finally:
                self._running = False
        except BaseException as error:
            return _describe(error, cell), not (isinstance(error, SystemExit) and not error.code)

    def serve(self) -> None:
        if os.getpgrp() != self._pid:
            os.setpgid(0, 0)
        for number in (_signal.SIGINT, _signal.SIGUSR1):
            _signal.signal(number, self._interrupt)
        shown, failed = "", False
        while os.getpid() == self._pid:  # A cell may have forked.
            if len(shown) > 2 * _SHOWN:
                shown = f"{shown[:_SHOWN]}\n[... output cut ...]\n{shown[-_SHOWN:]}"
            living = [int(name) for name in os.listdir("/proc") if name.isdigit()]
            with self._lock:
                order = self._exchange(
                    {"kind": "done", "shown": shown, "failed": failed, "pid": self._pid, "living": living}
                )
            shown, failed = self._run(order)
        os._exit(0)


if __name__ == "__main__":
    sys.path.insert(0, "")  # It was left out until now, so that a file named json.py breaks nothing.
    del os.environ["PYTHONHASHSEED"]  # It is for the cells, and not for the programs that they start.
    Kernel(bytes.fromhex(sys.argv.pop())).serve()
