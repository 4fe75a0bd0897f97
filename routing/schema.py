"""What the words of a row mean."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from routing.kernel import Ints


class Kind(IntEnum):
    TIME = 0
    INTEGER = 1
    TEXT = 2
    NUMBER = 3  # A float, written exactly.
    METRES = 4  # A float, written to the millimetre.


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    optional: bool = False  # Left out of a written row where it is null.


@dataclass(frozen=True)
class Schema:
    """The first column is the row's time. The first `key` columns order an entity's rows and identify each."""

    columns: tuple[Column, ...]
    key: int = 1

    @property
    def width(self) -> int:
        return len(self.columns)

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def kinds(self) -> Ints:
        return np.array([column.kind for column in self.columns], np.int64)

    @cached_property
    def texts(self) -> Ints:
        """The positions of the columns that refer to the heap."""
        return np.flatnonzero(self.kinds == Kind.TEXT)


def columns(kind: Kind, *names: str, optional: bool = False) -> tuple[Column, ...]:
    return tuple(Column(name, kind, optional) for name in names)
