"""What the settings ask of the shards."""

from collections.abc import Iterable
from typing import Any

from actors import events
from actors.changes import Plan
from actors.operators import points
from actors.operators.base import Operator
from actors.operators.density import parse_density
from actors.operators.hangouts import Hangouts
from processor.settings import Settings
from processor.sinks.output import Channel
from routing.errors import SettingsError
from routing.horizons import TimeRules
from routing.times import NEVER, spell_duration

_ROW_WORDS = {"entity", "op", "rev", "stream", "digest"}


def kept_fields(settings: Settings) -> tuple[str, ...]:
    """`fields.keep`, and the input fields that `points.lag` needs."""
    carried = {"entity", "time", "seq", "lat", "lon", "speed", "accuracy"}
    computed = {column.name for column in points.COLUMNS} | set(_boxes(settings))
    lagged = [field for field in settings.points.lag if field not in computed]
    kept = tuple(dict.fromkeys([*(field for field in settings.fields.keep if field not in carried), *lagged]))
    taken = computed | _ROW_WORDS | set(events.event_schema(()).names)
    taken |= {points.lag_name(*lag) for lag in settings.points.lag.items()}
    for field in kept:
        if field in taken:
            raise SettingsError(f"{field!r} cannot be kept or lagged, because Tarry writes a column of that name.")
    return kept


def make_plan(settings: Settings, channels: Iterable[Channel], *, provisional: bool) -> Plan:
    channels = list(channels)
    return Plan(
        kept_fields(settings),
        _operators(settings, {*settings.streams, *(channel.stream for channel in channels)}),
        updates=frozenset(channel.stream for channel in channels if channel.updates),
        finals=frozenset(channel.stream for channel in channels if not channel.updates),
        provisional=provisional,
        memory=settings.memory,
    )


def time_rules(settings: Settings) -> TimeRules:
    max_hold = min(3 * settings.lateness, NEVER) if settings.max_hold is None else settings.max_hold
    if settings.lateness == NEVER:
        max_hold = NEVER
    return TimeRules(settings.lateness, max_hold, settings.clock.tolerance, settings.clock.max_future)


def shape(settings: Settings, plan: Plan) -> dict[str, Any]:
    """The settings that stored state depends on, by their dotted keys."""
    names = [operator.name for operator in plan.operators]
    sections = {name: getattr(settings, name).model_dump(mode="json") for name in names}
    values = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    if "hangouts" in names:
        values["hangouts.dwell"] = spell_duration(settings.hangouts.dwell)
    if "points" in names:
        values["points.lag"] = [list(lag) for lag in settings.points.lag.items()]  # Their order is stored too.
    return {
        "command": "run" if plan.provisional else "replay",
        "streams": names,
        "fields.keep": list(plan.kept),
    } | values


def _boxes(settings: Settings) -> dict[str, str]:
    return {settings.points.box_prefix + name + settings.points.box_suffix: name for name in settings.points.boxes}


def _operators(settings: Settings, streams: set[str]) -> tuple[Operator, ...]:
    operators: list[Operator] = []
    if streams & {"points", "latest"}:
        own = settings.points
        boxes = {column: parse_density(name) for column, name in _boxes(settings).items()}
        operators.append(
            points.Points(kept_fields(settings), own.distance == "geodesic", own.jam_speed, boxes, own.lag)
        )
    if "hangouts" in streams:
        rule = settings.hangouts
        operators.append(
            Hangouts(parse_density(rule.density), rule.min_events, rule.dwell, rule.span, rule.span_percent)
        )
    return tuple(operators)
