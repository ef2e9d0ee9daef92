"""Join this program's own terminal, or its plain streams, to a shell in a sandbox."""

import asyncio
import fcntl
import os
import signal
import termios
import threading
import tty
from collections.abc import Awaitable
from contextlib import ExitStack, suppress

_STDIN, _STDOUT = 0, 1
_WINDOW_SIZE_BYTES = 8


def _copy_stream(source: int, target: int) -> None:
    """Copy from one descriptor to another until either ends, and close both.

    This runs on a thread, since a redirected stream may be a file, which an event loop cannot poll.
    """
    with suppress(OSError), open(source, "rb", 0) as reader, open(target, "wb") as writer:
        while data := reader.read(65536):
            writer.write(data)
            writer.flush()


async def relay(shell_input: int, shell_output: int, ended: Awaitable[int]) -> int:
    """Pass the user's keys to a shell and its output to the screen, and return its exit code from `ended`.

    `shell_input` and `shell_output` are the descriptors of our ends of the shell's streams, and are closed
    here. If the shell has a terminal, ours is put in raw mode, so that keys such as Ctrl-C reach the shell
    and not this program.
    """
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        if os.isatty(shell_input):
            terminal = restore.enter_context(open(os.dup(shell_input), "rb", 0))

            def copy_window_size() -> None:
                size = fcntl.ioctl(_STDIN, termios.TIOCGWINSZ, bytes(_WINDOW_SIZE_BYTES))
                fcntl.ioctl(terminal, termios.TIOCSWINSZ, size)

            copy_window_size()
            loop.add_signal_handler(signal.SIGWINCH, copy_window_size)  # It is sent when a window is resized.
            restore.callback(loop.remove_signal_handler, signal.SIGWINCH)
            restore.callback(termios.tcsetattr, _STDIN, termios.TCSADRAIN, termios.tcgetattr(_STDIN))
            tty.setraw(_STDIN, termios.TCSANOW)
        threading.Thread(target=_copy_stream, args=(os.dup(_STDIN), shell_input), daemon=True).start()
        output = threading.Thread(target=_copy_stream, args=(shell_output, os.dup(_STDOUT)), daemon=True)
        output.start()
        exit_code = await ended
        await asyncio.to_thread(output.join, 0.5)  # A service may hold the stream open for good.
        return exit_code
