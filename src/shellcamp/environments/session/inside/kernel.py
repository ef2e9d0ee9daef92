"""The kernel runs cells, and passes their function calls to the host. It holds nothing secret.

It sends the host a message, and waits for the reply:

    done    A cell has ended, or the kernel has started. The reply has the next cell's `code`.
    call    A cell calls a function. The reply has its value as `text` or `json`, an `error`, or `stop`.
    load    A cell needs the file readers or a library. The reply has their source as `text`.

Messages go to stderr as JSON with a NUL at the end, each with a fence on stdout. Replies come as lines of
JSON on stdin. Each rollout starts a kernel, so it imports little: only the C parts of `ast`, `signal` and
`threading`.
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
"""The most bytes of JSON that the arguments of one function call may take."""
_FINAL = "final_answer"
_PROTECTED_FINAL = "__final_answer__"
_SHOWN_CHARACTERS = 50_000
"""How much of each end of a long value or error is kept."""


class ToolError(Exception):
    """A function refused a call."""


class CellStopped(BaseException):
    """The host ends the cell. `except Exception` does not catch it."""


def _to_json_value(value: Any) -> Any:
    """Convert an argument that JSON cannot hold, such as an array, a date or a set."""
    for method in ("tolist", "isoformat", "__fspath__", "__float__"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, (set, frozenset, range, type({}.keys()), type({}.values()))):
        return list(value)
    raise TypeError(f"a function cannot be given a {type(value).__name__}, only what JSON can hold")


def _as_answer(value: Any) -> str:
    """Write an answer as text, with commas between the items of a list."""
    return ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)


def _redirect_final_answer(tree: Any) -> None:
    """Make each call of `final_answer` in a syntax tree reach the real function.

    Models often give that name to a variable or a function of their own, and could then never finish.
    """
    nodes = [tree]
    for node in nodes:  # The list grows as the tree is walked.
        if isinstance(node, _ast.Call) and isinstance(node.func, _ast.Name) and node.func.id == _FINAL:
            node.func.id = _PROTECTED_FINAL
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, _ast.AST):
            nodes += vars(node).values()


def _describe_error(error: BaseException, cell: str) -> str:
    """Describe an error in one line in place of a traceback, since a small model has a small context."""
    frames = []  # The line and the function of each frame that is in a cell, from the outermost inwards.
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename.startswith("<cell"):
            frames.append((trace.tb_lineno, trace.tb_frame.f_code.co_name))
        trace = trace.tb_next
    if isinstance(error, SyntaxError) and error.filename == cell:
        return f"Line {error.lineno}: {type(error).__name__}: {error.msg}"
    where = f"Line {frames[0][0]}" if frames else "In showing the value"
    if len(frames) > 1:
        line, function = frames[-1]
        if not function.startswith("<"):
            where += f", in {function} at line {line}"
    if isinstance(error, CellStopped):
        return f"{where}: interrupted\n{error}".rstrip()
    text = str(error)
    if isinstance(error, SystemExit):
        text += " (only the cell has ended; variables are kept)"
    elif isinstance(error, EOFError) and text == "EOF when reading a line":
        text = "a cell gets no input; variables are kept"
    return f"{where}: {type(error).__name__}: {text}".rstrip(": ")


class Kernel:
    """Runs cells one after another in one namespace."""

    def __init__(self, fence: bytes) -> None:
        # The kernel keeps copies of the three streams, which child processes do not inherit.
        self._from_host = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        self._reports = os.fdopen(os.dup(2), "wb")
        # A cell gets no input, and its stderr goes to its stdout.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(1, 2)
        self._fence = fence
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._lock = _thread.allocate_lock()
        self._token = ""
        self._cell_count = 0
        self._running = False
        self._calling = False  # This is true while the main thread waits for the reply to a call.
        self._interrupt_pending = False
        self._answer_as_text = False
        self._readers: dict[str, Any] = {}
        # Cells run in a real module __main__, so that pickle and dataclasses find what they define.
        sys.modules["__main__"] = main = type(sys)("__main__")
        self._namespace = vars(main)
        self._namespace.update(ToolError=ToolError, read_file=self.read_file)

    def _exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Send a message to the host, and return its reply. The process ends if the host has gone."""
        text = json.dumps(
            {"token": self._token, **message}, ensure_ascii=False, allow_nan=False, default=_to_json_value
        )
        data = text.encode(errors="replace")
        if "name" in message and len(data) > MAX_CALL_BYTES:
            raise ValueError(f"a call's arguments may take at most {MAX_CALL_BYTES >> 10} KiB")
        for stream, part in ((self._reports, data + b"\0"), (self._output, self._fence)):
            stream.write(part)
            stream.flush()
        line = self._from_host.readline()
        if not line:
            os._exit(0)
        reply: dict[str, Any] = json.loads(line)
        self._token = reply["token"]
        return reply

    def _interrupt(self, *_: object) -> None:
        """Handle the signal with which the host stops a cell that is out of time."""
        if self._calling:  # An exception now would leave half a message on the channel.
            self._interrupt_pending = True
        elif self._running:
            self._running = False
            raise CellStopped

    def _ask(self, message: dict[str, Any]) -> Any:
        """Send a request from a cell to the host, and return its value or raise its error."""
        if os.getpid() != self._pid:
            raise RuntimeError("another process cannot call the session's functions; use threads")
        in_main = _thread.get_ident() == self._main_thread
        with self._lock:
            if not self._running:
                raise CellStopped
            self._calling = in_main
            try:
                reply = self._exchange(message)
            finally:
                self._calling = False
        if "stop" in reply or self._interrupt_pending:
            raise CellStopped(reply.get("stop", ""))
        if "error" in reply:
            error_class = TypeError if reply.get("misfit") else ToolError
            raise error_class(reply["error"])
        if "text" in reply:
            return reply["text"]
        try:
            return json.loads(reply["json"])
        except ValueError:
            return reply["json"]

    def _make_function(self, name: str, doc: str) -> Callable[..., Any]:
        """Make the function through which cells call one of the host's tools."""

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
        """Run a cell, and return the value of its last expression as text, as a notebook does."""
        tree: Any = compile(code, cell, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        if _FINAL in code:
            _redirect_final_answer(tree)
        compile(tree, cell, "exec", dont_inherit=True)  # No line may run unless all of them compile.
        last = None
        if tree.body and isinstance(tree.body[-1], _ast.Expr):
            last = tree.body.pop().value
        exec(compile(tree, cell, "exec", dont_inherit=True), self._namespace)
        if last is None:
            return ""
        value = eval(compile(_ast.Expression(last), cell, "eval", dont_inherit=True), self._namespace)
        return "" if value is None else repr(value)

    def _run(self, reply: dict[str, Any]) -> tuple[str, bool]:
        """Run the cell in a reply of the host. Return its value or its error, and whether it failed."""
        for name, doc in reply["functions"].items():
            self._namespace[name] = self._make_function(name, doc)
        if _FINAL in reply["functions"]:
            self._namespace[_PROTECTED_FINAL] = self._namespace[_FINAL]
        self._answer_as_text = reply["answer_as_text"]
        self._cell_count += 1
        self._interrupt_pending = False
        cell = f"<cell {self._cell_count}>"
        try:
            try:
                self._running = True
                return self._evaluate(reply["code"], cell), False
            finally:
                self._running = False
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            return _describe_error(error, cell), not is_clean_exit

    def serve(self) -> None:
        """Run the host's cells until the host goes away."""
        if os.getpgrp() != self._pid:
            os.setpgid(0, 0)
        for number in (_signal.SIGINT, _signal.SIGUSR1):
            _signal.signal(number, self._interrupt)
        shown, failed = "", False
        while os.getpid() == self._pid:  # A cell may have forked.
            if len(shown) > 2 * _SHOWN_CHARACTERS:
                shown = f"{shown[:_SHOWN_CHARACTERS]}\n[... output cut ...]\n{shown[-_SHOWN_CHARACTERS:]}"
            living = [int(name) for name in os.listdir("/proc") if name.isdigit()]
            with self._lock:
                reply = self._exchange(
                    {"kind": "done", "shown": shown, "failed": failed, "pid": self._pid, "living": living}
                )
            shown, failed = self._run(reply)
        os._exit(0)


if __name__ == "__main__":
    sys.path.insert(0, "")  # Any earlier, a file named json.py would have broken the kernel.
    del os.environ["PYTHONHASHSEED"]  # The seed is for the cells, and not for the programs that they start.
    Kernel(bytes.fromhex(sys.argv.pop())).serve()
