# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["openenv==0.10.*", "browsergym-miniwob==0.14.3", "miniwob==1.1.*"]
# tool.shellcamp.skip = "a server, which runs until it is stopped; see docs/task-kinds.md"
# ///
"""An OpenEnv server for BrowserGym's MiniWoB tasks, in the Chromium that is on PATH.

    uv run examples/miniwob_server.py --port 8000

The tasks, the actions, the accessibility tree and the rewards are BrowserGym's, and the fields are named as
in OpenEnv's browsergym_env. Unlike that server, this one plays any task that `reset` names, keeps its
browsers between episodes, and takes no screenshots. See docs/task-kinds.md.
"""

import argparse
import importlib.util
import inspect
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import uvicorn
from browsergym.core import observation
from browsergym.core.action import functions
from browsergym.core.action.base import execute_python_code
from browsergym.core.action.highlevel import HighLevelActionSet
from browsergym.core.constants import BROWSERGYM_ID_ATTRIBUTE
from browsergym.miniwob import ALL_MINIWOB_TASKS
from browsergym.utils.obs import flatten_axtree_to_str
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from playwright.sync_api import Error, Page, sync_playwright
from pydantic import Field

TASKS = {task.subdomain: task for task in ALL_MINIWOB_TASKS}
# Importing the package would import Selenium too.
PAGES = (Path(importlib.util.find_spec("miniwob").origin).parent / "html" / "miniwob").as_uri() + "/"
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
# BrowserGym's parser takes only literals as arguments. Left out are the functions that go to a URL, open a
# tab, upload a file or press a browser's shortcut keys.
ALLOWED = ("click", "dblclick", "hover", "focus", "fill", "clear", "select_option", "drag_and_drop", "scroll")
ACTIONS = HighLevelActionSet("custom", [getattr(functions, name) for name in ALLOWED])
# That set always includes noop(wait_ms), by which one episode could stall the others of its browser.
del ACTIONS.action_set["noop"]
SETTLE_SECONDS = 0.5  # As long as BrowserGym gives a page's animations.
FLAGS = [
    "--headless",  # Playwright's own flag asks for a mode that Chromium no longer has.
    "--host-resolver-rules=MAP * ~NOTFOUND",  # The pages are files, and need no network.
    *("--disable-gpu", "--disable-software-rasterizer", "--in-process-gpu"),
    "--disable-features=RenderDocument",  # Or every reset builds a new frame.
]


class BrowserAction(Action):
    action_str: str = Field(
        description=f"A call such as click('12') or fill('7', 'text'), of: {', '.join(ALLOWED)}."
    )


class BrowserObservation(Observation):
    goal: str = ""
    text: str = ""
    axtree_txt: str = ""
    url: str = ""
    error: str = ""
    last_action_error: bool = False


class Browser:
    """Playwright's objects belong to the thread that made them, so each browser has one."""

    def __init__(self, program: str) -> None:
        self._thread, self._program = ThreadPoolExecutor(1), program
        self.sessions = 0
        self._playwright = self.do(lambda: sync_playwright().start())
        self.do(self._launch)

    def do(self, function: Any, *arguments: Any) -> Any:
        return self._thread.submit(function, *arguments).result()

    def _launch(self) -> None:
        self._playwright.selectors.set_test_id_attribute(BROWSERGYM_ID_ATTRIBUTE)
        self._browser = self._playwright.chromium.launch(
            executable_path=self._program, headless=False, args=FLAGS
        )
        self.idle: list[Page] = []

    def page(self, task: Any) -> Page:
        if not self._browser.is_connected():
            self._launch()
        while self.idle:
            if not (page := self.idle.pop()).is_closed():
                return page
        return self._browser.new_page(viewport=task.viewport)


class MiniWob(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, browsers: list[Browser]) -> None:
        super().__init__()
        self._browser = min(browsers, key=lambda browser: browser.sessions)
        self._browser.sessions += 1
        self._page: Page | None = None
        self._task: Any = None
        self._state = State()

    def reset(self, seed: int | None = None, task_name: str = "", **_: Any) -> BrowserObservation:
        if task_name not in TASKS:
            raise ValueError(
                f"MiniWoB has no task {task_name!r}; give reset a task_name, like 'click-button'"
            )
        self._task, self._state = None, State(task_name=task_name)
        make = partial(TASKS[task_name], seed=seed, base_url=PAGES)
        try:
            return self._browser.do(self._start, make())
        except Error:  # The page or its browser may have crashed since the last episode.
            self._browser.do(self._discard)
            return self._browser.do(self._start, make())

    def _start(self, task: Any) -> BrowserObservation:
        self._page = self._page or self._browser.page(task)
        self._goal, _ = task.setup(self._page)
        self._task = task
        return self._observe("")

    def step(self, action: BrowserAction, **_: Any) -> BrowserObservation:
        if not self._task:
            raise ValueError("no episode is under way; send reset first")
        self._state.step_count += 1
        try:
            error = self._browser.do(self._act, action.action_str)
            reward, done = self._browser.do(self._verdict)
            if not (done or error):
                time.sleep(SETTLE_SECONDS)
                reward, done = self._browser.do(self._verdict)
            if not done:
                return self._browser.do(self._observe, error)
        except Error as crash:  # The browser's fault is no verdict, not a zero.
            self._browser.do(self._discard)
            return BrowserObservation(error=str(crash), reward=None, done=True)
        self._task = None
        return BrowserObservation(goal=self._goal, url=self._page.url, reward=reward, done=True)

    def _discard(self) -> None:
        page, self._page, self._task = self._page, None, None
        if page:
            with suppress(Error):
                page.close()

    def _act(self, text: str) -> str:
        try:
            execute_python_code(ACTIONS.to_python_code(text), self._page, None, None)
        except Exception as error:  # As in BrowserGym, a failed action is the agent's to read about.
            return f"{type(error).__name__}: {error}".splitlines()[0]
        return ""

    def _verdict(self) -> tuple[float, bool]:
        return self._task.validate(self._page, [])[:2]

    def _observe(self, error: str) -> BrowserObservation:
        observation._pre_extract(self._page)
        tree = flatten_axtree_to_str(observation.extract_merged_axtree(self._page))
        observation._post_extract(self._page)
        return BrowserObservation(
            goal=self._goal,
            text=tree,
            axtree_txt=tree,
            url=self._page.url,
            error=error,
            last_action_error=bool(error),
            reward=0.0,
        )

    @property
    def state(self) -> State:
        return self._state

    def close(self) -> None:
        self._browser.sessions -= 1
        if self._page:
            self._browser.idle.append(self._page)
            self._page = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--chromium", help=f"the program; by default the first of {', '.join(PROGRAMS)}")
    parser.add_argument("--browsers", type=int, default=2, help="how many share the episodes")
    parser.add_argument("--sessions", type=int, default=64, help="the most episodes at once")
    options = parser.parse_args()
    names = [options.chromium] if options.chromium else PROGRAMS
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        parser.error(f"found none of {', '.join(names)}; install Chromium, or name it with --chromium")
    if min(options.browsers, options.sessions) < 1:
        parser.error("--browsers and --sessions must be at least 1")
    # Playwright reads the Python stack for its traces at every call, a quarter of an episode's work.
    inspect.stack = lambda *_: []
    browsers = [Browser(program) for _ in range(options.browsers)]
    app = create_fastapi_app(
        partial(MiniWob, browsers), BrowserAction, BrowserObservation, max_concurrent_envs=options.sessions
    )
    uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")


if __name__ == "__main__":
    main()
