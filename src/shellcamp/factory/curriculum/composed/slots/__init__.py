"""The slots of an operation's texts, such as `{log}`, which make up the names and files that a task needs.

Read `filler.py` first. The other modules each hold some types of slot. A slot's attributes are its *parts*,
such as `{log.level}`. A part that returns None is a *feature*: it only changes the scene, and an operation
asks for it in `given`.
"""

from shellcamp.factory.curriculum.composed.slots.folders import FOLDER_SLOTS
from shellcamp.factory.curriculum.composed.slots.records import RECORD_SLOTS
from shellcamp.factory.curriculum.composed.slots.system import SYSTEM_SLOTS
from shellcamp.factory.curriculum.composed.slots.texts import TEXT_SLOTS

SLOT_TYPES = {**TEXT_SLOTS, **RECORD_SLOTS, **FOLDER_SLOTS, **SYSTEM_SLOTS}
"""Every type of slot, by the name that texts call it."""
