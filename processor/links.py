"""Connections to other systems. One that fails is shown, and made again from scratch, for as long as it takes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeAlias

_log = logging.getLogger("tarry")
_CONNECTING = "connecting"

#: Connects and works. It calls its argument whenever it has found the connection sound.
Attempt: TypeAlias = Callable[[Callable[[], None]], Awaitable[None]]


class OutageError(Exception):
    """Something outside is failing, and may heal. Its text is the cause, and holds no secret."""


class Links:
    def __init__(self) -> None:
        #: For each link, why it is down, or None.
        self.states: dict[str, str | None] = {}

    @property
    def outages(self) -> dict[str, str]:
        return {name: cause for name, cause in self.states.items() if cause}

    def keep(self, name: str, attempt: Attempt, pause: float = 1.0) -> Coroutine[None, None, None]:
        """The link is down from this call on. The coroutine ends when an attempt returns."""
        self.states[name] = _CONNECTING
        return self._keep(name, attempt, pause)

    async def _keep(self, name: str, attempt: Attempt, pause: float) -> None:
        def sound() -> None:
            if self.states[name] not in (None, _CONNECTING):
                _log.info("The %s works again.", name)
            self.states[name] = None

        try:
            while True:
                try:
                    return await attempt(sound)
                except OutageError as error:
                    if self.states[name] != str(error):
                        _log.warning("The %s is down, and will be tried again: %s", name, error)
                    self.states[name] = str(error)
                await asyncio.sleep(pause)
        finally:
            del self.states[name]
