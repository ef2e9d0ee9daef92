"""Dotted keys, such as `rl.steps`, and the fields that they stand for.

Overrides, stored folders and messages all name settings by such keys. `find_setting` leads from a key to its
field, and so to its default and its marks. Marks are the annotations of `section.py`, which say such things
as whether the key may change when a run resumes.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType
from typing import Any, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from shellcamp.recipe import Recipe
from shellcamp.recipe.section import Flag, MayChange, Milestone, OnlyWith, OverrideOf, Section

M = TypeVar("M")


@dataclass(frozen=True)
class Setting:
    """What the declarations of the settings say about one dotted key."""

    fields: tuple[FieldInfo, ...]
    """The fields that the key leads through, from its outermost table to itself, as far as they exist."""
    is_field: bool = True
    """Whether the last of them is the key's own. An entry such as `sandbox.images.x` has no field."""
    is_unknown: bool = False
    """Whether the key's table has no such key."""

    def has(self, mark: Flag) -> bool:
        """Tell whether the key, or a table around it, carries this mark."""
        return mark in self.marks(Flag)

    def marks(self, kind: type[M]) -> list[M]:
        """Return the marks of one class, the key's own first and then those of the tables around it."""
        return [mark for field in reversed(self.fields) for mark in field.metadata if isinstance(mark, kind)]

    @property
    def may_change(self) -> MayChange:
        """How long the key may change when a folder resumes."""
        marks = self.marks(MayChange)
        return marks[0] if marks else MayChange(until=Milestone.FIRST_RESULT)

    def is_fixed(self, reached: Collection[Milestone] = tuple(Milestone)) -> bool:
        """Tell whether the key may no longer change in an output folder, because stored results depend on it.

        `reached` lists the kinds of result that the folder has. By default it is taken to have them all.
        """
        return self.may_change.until in reached

    def unmet_needs(self, recipe: Recipe) -> list[OnlyWith]:
        """Return what the recipe lacks for the key to have an effect."""
        return [mark for mark in reversed(self.marks(OnlyWith)) if not mark.is_met(recipe)]

    @property
    def is_table(self) -> bool:
        """Whether the key stands for a whole table."""
        return self.is_field and (is_by_name(self.fields[-1]) or table_of(self.fields[-1]) is not None)

    @property
    def is_optional_table(self) -> bool:
        """Whether the key stands for a table that a recipe may leave out, such as `[sft]`."""
        return self.is_field and is_optional(self.fields[-1])

    @property
    def default(self) -> Any:
        """The default as it is stored. It is None for a key that has none, and for a table."""
        if not self.is_field or self.is_table or self.fields[-1].is_required():
            return None
        return to_jsonable_python(self.fields[-1].get_default(call_default_factory=True))


@cache
def find_setting(key: str, root: type[Section] = Recipe) -> Setting:
    """Follow a dotted key through the tables of `root`."""
    names = key.split(".")
    fields: list[FieldInfo] = []
    table: type[Section] | None = root
    while table and names:
        if not (field := table.model_fields.get(names.pop(0))):
            return Setting(tuple(fields), is_field=False, is_unknown=True)
        fields.append(field)
        table = table_of(field)
        if table and names and has_named_tables(field):
            # The name comes next. It may hold dots of its own, as an image's does.
            names.pop(0)
            while len(names) > 1 and names[0] not in table.model_fields:
                names.pop(0)
            if not names:
                return Setting(tuple(fields), is_field=False)
    return Setting(tuple(fields), is_field=not names)


def all_keys(table: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Yield each dotted key once, with the class that declares it and its field's name.

    `NAME` stands for a name that the user chooses, as in `eval.sets.NAME.path`.
    """
    for name, field in table.model_fields.items():
        yield prefix + name, table, name
        if (inner := table_of(field)) and not _overrides(field):
            yield from all_keys(inner, f"{prefix}{name}.NAME." if is_by_name(field) else f"{prefix}{name}.")


def table_of(field: FieldInfo) -> type[Section] | None:
    """Return the class that declares the keys below a field, if there is one."""
    if overrides := _overrides(field):
        field = Recipe.model_fields[overrides.table]
    return _section_in(field.annotation)


def is_optional(field: FieldInfo) -> bool:
    """Tell whether a field is a table that may be left out."""
    return NoneType in get_args(field.annotation) and table_of(field) is not None


def is_by_name(field: FieldInfo) -> bool:
    """Tell whether a field is a dictionary whose keys the user chooses, such as `sandbox.images`."""
    return get_origin(field.annotation) is dict


def has_named_tables(field: FieldInfo) -> bool:
    """Tell whether a field holds several tables of one class, each under a name."""
    if overrides := _overrides(field):
        return overrides.by_kind
    return is_by_name(field) and table_of(field) is not None


def _overrides(field: FieldInfo) -> OverrideOf | None:
    return next((mark for mark in field.metadata if isinstance(mark, OverrideOf)), None)


def _section_in(annotation: Any) -> type[Section] | None:
    """Find the section in a type such as `SftSettings | None` or `dict[str, MixedSet]`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    for argument in get_args(annotation):
        if section := _section_in(argument):
            return section
    return None


def code_references(recipe: Recipe, tables: set[str] | None = None) -> dict[str, list[str]]:
    """Return the `module:attribute` names of the user's own code, by the key that holds them.

    An example is `{"agent.name": ["mine:Agent"]}`. With `tables`, only those top-level tables are searched.
    """
    references = {}
    for key, value in flatten(recipe.model_dump(mode="json", include=tables)).items():
        if value and find_setting(key).has(Flag.CODE):
            names = value if isinstance(value, list) else [value]
            if own := [name for name in names if ":" in name]:
                references[key] = own
    return references


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested tables into one dictionary with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
