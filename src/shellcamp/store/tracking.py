"""Send a copy of each step's metrics to Trackio, W&B or TensorBoard. The run's folder remains the record."""

import logging
import math
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any

from shellcamp.core.errors import ShellcampError
from shellcamp.core.extras import require_extra
from shellcamp.recipe import TrackingSettings
from shellcamp.store.documents import read_document, write_document

logger = logging.getLogger(__name__)
Track = Callable[[str, Mapping[str, Any]], None]
"""A function that takes a stage's name and one step's metrics, which must hold `step`."""
_Send = Callable[[str, int, dict[str, float]], None]
"""A function that sends one tracker a stage's name, a step and that step's values."""


def require_trackers(settings: TrackingSettings) -> None:
    """Raise an error if one of the trackers is not installed."""
    for name in settings.to:
        require_extra(name, "tracking.to", name)


@contextmanager
def tracking(settings: TrackingSettings, out: Path, config: Mapping[str, Any]) -> Iterator[Track]:
    """Start the trackers, and yield the function that sends them metrics.

    With the same `out`, each tracker continues its earlier run. A tracker that cannot start is an error, but
    one that fails later is only dropped, so that it cannot stop the training.
    """
    require_trackers(settings)
    senders: dict[str, _Send] = {}

    @contextmanager
    def dropped_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if senders.pop(name, None):
                logger.warning("%s failed and gets no more metrics, which stay in %s: %s", name, out, error)

    def track(stage: str, metrics: Mapping[str, Any]) -> None:
        values = {
            f"{stage}/{key}": float(value)
            for key, value in metrics.items()
            if key != "step" and isinstance(value, Real) and math.isfinite(value)
        }
        for name, send in list(senders.items()):
            with dropped_on_error(name):
                send(stage, int(metrics["step"]), values)

    def finish(name: str, opened: ExitStack) -> None:
        with dropped_on_error(name), redirect_stdout(sys.stderr):
            opened.close()

    with ExitStack() as stack:
        for name in dict.fromkeys(settings.to):
            run = _run_name(out)
            opened = ExitStack()
            stack.callback(finish, name, opened)
            try:
                with redirect_stdout(sys.stderr):  # Trackers print messages, and stdout is for results.
                    tracker = _TRACKERS[name](settings.project, run, out, dict(config))
                    senders[name] = opened.enter_context(tracker)
            except Exception as error:
                raise ShellcampError(
                    f"{name} could not start ({error}); set it up, or take it off tracking.to"
                ) from error
        yield track


def _run_name(out: Path) -> str:
    """Return the name under which the trackers list this run.

    The name is stored, so that a folder that moves keeps its run, and a new folder gets another.
    """
    if not (file := out / "tracking.json").exists():
        stem = re.sub(r"[^\w.-]+", "-", out.resolve().name, flags=re.A)[:48]
        out.mkdir(parents=True, exist_ok=True)
        write_document(file, {"run": f"{stem}-{uuid.uuid4().hex[:8]}"})
    return str(read_document(file)["run"])


@contextmanager
def _trackio(project: str, name: str, out: Path, config: dict[str, Any]) -> Iterator[_Send]:
    import trackio

    run = trackio.init(project=project, name=name, config=config, resume="allow", embed=False)
    yield lambda stage, step, values: run.log(values, step=step)
    trackio.finish()


@contextmanager
def _wandb(project: str, name: str, out: Path, config: dict[str, Any]) -> Iterator[_Send]:
    import wandb

    quiet = wandb.Settings(console="off", quiet=True)
    run = wandb.init(project=project, name=name, id=name, resume="allow", dir=out, settings=quiet)
    run.config.update(config, allow_val_change=True)
    charted = set()

    def send(stage: str, step: int, values: dict[str, float]) -> None:
        # W&B drops a step below the last one, and each stage counts from its own start.
        if stage not in charted:
            charted.add(stage)
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        run.log(values | {f"{stage}/step": step})

    yield send
    run.finish()


@contextmanager
def _tensorboard(project: str, name: str, out: Path, config: dict[str, Any]) -> Iterator[_Send]:
    from tensorboard.summary import Writer  # type: ignore[import-untyped, unused-ignore]

    with closing(Writer(str(out / "tensorboard"))) as writer:

        def send(stage: str, step: int, values: dict[str, float]) -> None:
            for key, value in values.items():
                writer.add_scalar(key, value, step)
            writer.flush()

        yield send


_TRACKERS = {"trackio": _trackio, "wandb": _wandb, "tensorboard": _tensorboard}
