"""`atropos`: groups of attempts at one task, with the ids that were sampled."""

import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median_high

import httpx

from shellcamp.core.errors import InputError
from shellcamp.core.records import Rollout
from shellcamp.export.files import Row, write_rows
from shellcamp.export.source import DataExport, Entry, Source, Unfit
from shellcamp.formats.atropos import TrajectoryApi, scored_group
from shellcamp.train.examples import to_examples

logger = logging.getLogger(__name__)
_Group = list[tuple[Entry[int], int]]
"""Sequences: each a rollout, and the number of one of its branches."""
_FLAT = "its group's scores are all the same (see --keep-flat)"


def export_groups(
    source: Source, out: Path, group_size: int | None = None, keep_flat: bool = False
) -> DataExport:
    def rows() -> Iterator[Row]:
        yield from _rows(source, _fitted(source, _groups(source, None, keep_flat), group_size, keep_flat))

    return source.result("atropos", out, write_rows(rows(), out, source, parquet=False))


def post_groups(
    source: Source, url: str, group_size: int | None = None, keep_flat: bool = False
) -> DataExport:
    """All have one size that divides the batch. Any other would stall the queue, for every environment."""
    with httpx.Client(timeout=120, trust_env=False) as client:
        api = TrajectoryApi(url, client)
        if not (groups := _groups(source, api.max_tokens, keep_flat)):
            raise source.nothing()
        usual = median_high(map(len, groups))
        fitting = [n for n in ([group_size] if group_size else range(usual, 1, -1)) if not api.batch_size % n]
        if not fitting:
            what = (
                f"--group-size {group_size} does not divide"
                if group_size
                else f"no size from 2 to {usual} divides"
            )
            raise InputError(
                f"{api.name}: {what} the trainer's batch of {api.batch_size}; change one of them"
            )
        size = fitting[0]
        if not (groups := _fitted(source, groups, size, keep_flat)):
            raise source.nothing()
        with api.as_environment(size):
            for row in _rows(source, groups):
                api.post(row)
    if spare := len(groups) * size % api.batch_size:
        logger.warning("%d sequences do not fill a batch of %d, and wait for more", spare, api.batch_size)
    return source.result("atropos", api.name, len(groups))


def _groups(source: Source, max_tokens: int | None, keep_flat: bool) -> list[_Group]:
    """Those of RL as they were drawn; otherwise all attempts at a task."""

    def branches(rollout: Rollout) -> int:
        recorded = all(len(turn.logprobs) == len(turn.sampled_ids) for turn in rollout.turns)
        if not recorded or not (examples := to_examples(rollout, 1)):
            raise Unfit("has no sampled token ids and log-probs, which only a local model or [vllm] records")
        if max_tokens and max(len(each.ids) for each in examples) > max_tokens > 0:
            raise Unfit(f"is longer than the trainer's max_token_len of {max_tokens}")
        return len(examples)

    groups = []
    for entries in source.index(branches).values():
        for _, each in groupby(entries, lambda entry: (entry.folder, entry.key.group)):
            if len(members := list(each)) < 2:
                source.drop("is alone in its group (evaluate with -k 2 or more)", members)
            elif not keep_flat and len({entry.reward for entry in members}) < 2:
                source.drop(_FLAT, members)
            else:
                groups.append([(entry, branch) for entry in members for branch in range(entry.facts)])
    return sorted(groups, key=lambda group: (group[0][0].folder, group[0][0].key.group or 0))


def _fitted(source: Source, groups: list[_Group], size: int | None, keep_flat: bool) -> list[_Group]:
    fitted = []
    for group in groups:
        parts = [group] if size in (None, len(group)) else _dealt(group, size or 0)
        parts = [part for part in parts if keep_flat or len({entry.reward for entry, _ in part}) > 1]
        kept = [entry for part in parts for entry, _ in part]
        for entry in (entry for entry, branch in group if not branch):
            if entry not in kept:
                source.drop(f"has no place in a group of {size} (see --group-size)", [entry])
            elif kept.count(entry) < entry.facts:
                source.tally.change(f"some of its branches have no place in a group of {size}", entry.place)
        fitted += parts
    return fitted


def _dealt(group: _Group, size: int) -> list[_Group]:
    """As many groups as it fills, each with sequences from the whole range of its scores."""
    ranked, count = sorted(group, key=lambda each: each[0].reward), len(group) // size
    spread = [ranked[index * (len(group) - 1) // (count * size - 1)] for index in range(count * size)]
    return [spread[start::count] for start in range(count)]


def _rows(source: Source, groups: Sequence[_Group]) -> Iterator[Row]:
    temperature, top_p = (
        source.manifest.settings.get(f"sampling.{key}", 1.0) for key in ("temperature", "top_p")
    )
    if groups and (not temperature or top_p < 1):
        logger.warning(
            "the log-probs are those of a narrowed distribution (temperature %g, top_p %g), "
            "so a trainer's own will differ",
            temperature,
            top_p,
        )
    for group in groups:
        examples = {entry: to_examples(source.load(entry), 1) for entry in {entry for entry, _ in group}}
        scored = [(examples[entry][branch], entry.reward) for entry, branch in group]
        yield scored_group(group[0][0].key.task, scored, temperature or 1.0)
