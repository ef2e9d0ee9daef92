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


def _copy(source: int, target: int) -> None:
    """Owns both descriptors. On a thread, since a redirected stream may be a file, which cannot be polled."""
    with suppress(OSError), open(source, "rb", 0) as reader, open(target, "wb") as writer:
        while data := reader.read(65536):
            writer.write(data)
            writer.flush()


async def relay(keys: int, screen: int, ended: Awaitable[int]) -> int:
    """`keys` and `screen` are our ends of the shell's input and output, and are closed here."""
    loop = asyncio.get_running_loop()
    with ExitStack() as restore:
        if os.isatty(keys):
            terminal = restore.enter_context(open(os.dup(keys), "rb", 0))

            def resize() -> None:
                fcntl.ioctl(terminal, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))

            resize()
            loop.add_signal_handler(signal.SIGWINCH, resize)
            restore.callback(loop.remove_signal_handler, signal.SIGWINCH)
            restore.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        threading.Thread(target=_copy, args=(os.dup(0), keys), daemon=True).start()
        output = threading.Thread(target=_copy, args=(screen, os.dup(1)), daemon=True)
        output.start()
        code = await ended
        await asyncio.to_thread(output.join, 0.5)  # A service may hold the stream open.
        return code
