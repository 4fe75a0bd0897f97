"""Tarry's Python API, which is installed as `tarry`: operators of your own, and the engine in your program."""

from actors.operators.base import FIXES, HOLD, Input, Lookup, Operator, Work
from actors.operators.distance import distances
from actors.operators.fold import Fold, Writer
from processor.embedding import Embedded, embed, replay
from routing.errors import InputError, OperatorError, SettingsError, StateError, TarryError
from routing.runs import Runs
from routing.schema import Column, Kind, Schema
from routing.text import NULL
from routing.values import Row

__all__ = [
    "FIXES",
    "HOLD",
    "NULL",
    "Column",
    "Embedded",
    "Fold",
    "Input",
    "InputError",
    "Kind",
    "Lookup",
    "Operator",
    "OperatorError",
    "Row",
    "Runs",
    "Schema",
    "SettingsError",
    "StateError",
    "TarryError",
    "Work",
    "Writer",
    "distances",
    "embed",
    "replay",
]
