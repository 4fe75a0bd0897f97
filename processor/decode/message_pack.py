"""MessagePack is read by spelling it as JSON, so that both follow the same rules."""

from typing import Any

import msgpack
import orjson

#: The bytes that a map or an array can begin with. No JSON does.
FIRST_BYTES = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])


def _as_text(value: Any) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else repr(value)


def as_json(data: bytes) -> bytes:
    """One line for each value in the data. A ValueError says why it is not MessagePack."""
    unpacker = msgpack.Unpacker(
        timestamp=3, strict_map_key=False, unicode_errors="backslashreplace", max_buffer_size=max(len(data), 1)
    )
    unpacker.feed(data)
    lines, whole = [], 0
    try:
        for value in unpacker:
            lines.append(orjson.dumps(value, _as_text, orjson.OPT_NON_STR_KEYS))
            whole = unpacker.tell()
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the value at byte {whole} is not valid MessagePack ({error or 'bad form'})") from None
    if whole < len(data):
        raise ValueError(f"the MessagePack value at byte {whole} is cut short")
    return b"\n".join(lines)
