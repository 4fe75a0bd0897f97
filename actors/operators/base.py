"""What the shard asks of an operator."""

from abc import ABC, abstractmethod

from routing.kernel import Ints
from routing.runs import Runs
from routing.schema import Column, Schema


class Operator(ABC):
    """A deterministic fold over each entity's events, in order.

    The shard may fold the same events again from an earlier state, cut a run anywhere between two times,
    or pass an empty run. Shards share the operator between threads, so all that changes is in `state`.
    """

    #: The stream that it writes.
    name: str
    #: The columns of that stream.
    schema: Schema
    #: The columns of an entity's state. All are null before the first event.
    memory: tuple[Column, ...]

    @abstractmethod
    def fold(self, events: Runs, state: Runs) -> tuple[Runs, Runs]:
        """Takes a run of events and one row of state for each entity, and returns its rows and its new state.

        The rows are in key order. They include, as they now stand, all that lie at or after the `horizon` of
        any time later than the events folded before: a row that is left out is retracted. `state` may be
        changed in place and returned.
        """

    def horizon(self, times: Ints) -> Ints:
        """For each time, the earliest row that an event at or after it can write, change or retract."""
        return times
