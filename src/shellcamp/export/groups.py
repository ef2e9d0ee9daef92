"""The format `atropos`: groups of attempts at one task, with the token ids that were sampled.

Atropos is an RL framework whose trainer takes scored groups from a queue on a server. A group is a list of
token sequences. A rollout gives one sequence, or several if its agent rewrote the history, and each of those
is called a branch. A group is called flat if all its rewards are equal, so that it gives no advantages.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

import httpx

from shellcamp.core.errors import InputError
from shellcamp.core.records import Rollout
from shellcamp.export.files import Row, write_rows
from shellcamp.export.source import DataExport, IndexedRollout, RolloutSource, UnusableRollout
from shellcamp.formats.atropos import TrajectoryApi, scored_group
from shellcamp.train.examples import to_examples

logger = logging.getLogger(__name__)


class _GroupMember(NamedTuple):
    """One token sequence of a group."""

    rollout: IndexedRollout[int]
    """The rollout, whose `facts` is the number of its branches."""
    branch: int


_Group = list[_GroupMember]


def export_groups(
    source: RolloutSource, out: Path, group_size: int | None = None, keep_flat: bool = False
) -> DataExport:
    """Write a line of JSON for each group. Without `group_size`, each group keeps its own size.

    `out` is the file to write. Flat groups are dropped unless `keep_flat` is set.
    """

    def rows() -> Iterator[Row]:
        groups = _find_groups(source, None, keep_flat)
        yield from _rows(source, _resize_groups(source, groups, group_size, keep_flat))

    return source.finish("atropos", out, write_rows(rows(), out, source, allow_parquet=False))


def post_groups(
    source: RolloutSource, url: str, group_size: int | None = None, keep_flat: bool = False
) -> DataExport:
    """Post the groups to the Atropos server at `url`. Flat groups are dropped unless `keep_flat` is set.

    All groups get one size that divides the trainer's batch: `group_size`, or else one that is chosen here.
    Any other size would stall the server's queue, for every environment that feeds it.
    """
    with httpx.Client(timeout=120, trust_env=False) as client:
        api = TrajectoryApi(url, client)
        groups = _find_groups(source, api.max_tokens, keep_flat)
        if not groups:
            raise source.nothing_to_export()
        size = _size_for_batch(api, groups, group_size)
        groups = _resize_groups(source, groups, size, keep_flat)
        if not groups:
            raise source.nothing_to_export()
        with api.as_environment(size):
            for row in _rows(source, groups):
                api.post(row)
    if spare := len(groups) * size % api.batch_size:
        logger.warning("%d sequences do not fill a batch of %d, and wait for more", spare, api.batch_size)
    return source.finish("atropos", api.name, len(groups))


def _size_for_batch(api: TrajectoryApi, groups: Sequence[_Group], group_size: int | None) -> int:
    """Check `group_size`, or choose the largest size up to the groups' median that divides the batch."""
    usual = median_high(map(len, groups))
    candidates = [group_size] if group_size else range(usual, 1, -1)
    for size in candidates:
        if api.batch_size % size == 0:
            return size
    what = (
        f"--group-size {group_size} does not divide" if group_size else f"no size from 2 to {usual} divides"
    )
    raise InputError(f"{api.name}: {what} the trainer's batch of {api.batch_size}; change one of them")


def _find_groups(source: RolloutSource, max_tokens: int | None, keep_flat: bool) -> list[_Group]:
    """Return RL's groups as they were drawn. In any other folder, all attempts at a task are one group.

    A rollout with a sequence longer than `max_tokens` is dropped.
    """

    def count_branches(rollout: Rollout) -> int:
        has_logprobs = all(len(turn.logprobs) == len(turn.sampled_ids) for turn in rollout.turns)
        examples = to_examples(rollout, 1) if has_logprobs else []
        if not examples:
            raise UnusableRollout(
                "has no sampled token ids and log-probs, which only a local model or [vllm] records"
            )
        if max_tokens and 0 < max_tokens < max(len(example.ids) for example in examples):
            raise UnusableRollout(f"is longer than the trainer's max_token_len of {max_tokens}")
        return len(examples)

    groups = []
    for entries in source.index(count_branches).values():
        for _, drawn_together in groupby(entries, lambda entry: (entry.folder, entry.key.group)):
            rollouts = list(drawn_together)
            group: _Group = []
            for rollout in rollouts:
                group += (_GroupMember(rollout, branch) for branch in range(rollout.facts))
            if len(rollouts) < 2:
                source.drop("is alone in its group (evaluate with -k 2 or more)", rollouts)
            elif not keep_flat and _is_flat(group):
                source.drop("its group's scores are all the same (see --keep-flat)", rollouts)
            else:
                groups.append(group)
    return sorted(groups, key=lambda group: (group[0].rollout.folder, group[0].rollout.key.group or 0))


def _is_flat(group: _Group) -> bool:
    return len({member.rollout.reward for member in group}) < 2


def _resize_groups(
    source: RolloutSource, groups: list[_Group], size: int | None, keep_flat: bool
) -> list[_Group]:
    """Split each group into groups of `size`, and count the rollouts and branches that are left over."""
    resized = []
    for group in groups:
        parts = [group] if size is None or size == len(group) else _split(group, size)
        parts = [part for part in parts if keep_flat or not _is_flat(part)]
        kept = [member.rollout for part in parts for member in part]
        for rollout in (member.rollout for member in group if member.branch == 0):
            if rollout not in kept:
                source.drop(f"has no place in a group of {size} (see --group-size)", [rollout])
            elif kept.count(rollout) < rollout.facts:
                source.tally.change(f"some of its branches have no place in a group of {size}", rollout.label)
        resized += parts
    return resized


def _split(group: _Group, size: int) -> list[_Group]:
    """Make as many groups of `size` as the members fill, each from the whole range of the rewards.

    Members are picked at even steps from the lowest reward to the highest, and dealt out like cards.
    """
    ranked = sorted(group, key=lambda member: member.rollout.reward)
    count = len(group) // size
    places = count * size
    picked = [ranked[place * (len(group) - 1) // (places - 1)] for place in range(places)]
    return [picked[start::count] for start in range(count)]


def _rows(source: RolloutSource, groups: Sequence[_Group]) -> Iterator[Row]:
    """Load the rollouts of one group after another, and yield each group in Atropos's format."""
    temperature = source.manifest.settings.get("sampling.temperature", 1.0)
    top_p = source.manifest.settings.get("sampling.top_p", 1.0)
    if groups and (not temperature or top_p < 1):
        logger.warning(
            "the log-probs are those of a narrowed distribution (temperature %g, top_p %g), "
            "so a trainer's own will differ",
            temperature,
            top_p,
        )
    for group in groups:
        rollouts = {member.rollout for member in group}
        examples = {rollout: to_examples(source.load(rollout), 1) for rollout in rollouts}
        scored = [(examples[rollout][branch], rollout.reward) for rollout, branch in group]
        yield scored_group(group[0].rollout.key.task, scored, temperature or 1.0)
