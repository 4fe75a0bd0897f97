"""The one rule for who may see or change data.

With a token, whoever has it may. Without one the daemon is on loopback, where the danger is a web page
in the user's browser: so the request must name a loopback host, and must not come from another origin.
"""

import functools
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr

from processor.api.replies import RefusalError, reply
from processor.settings import is_loopback

#: These show no entity and change nothing.
_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})


@functools.lru_cache(64)
def _names_loopback(host: str) -> bool:
    return is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0])


def _check_token(request: web.Request, token: bytes) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(errors="surrogateescape"), token):
        raise RefusalError(401, "Send the token as 'Authorization: Bearer TOKEN'.", {"WWW-Authenticate": "Bearer"})


def _check_local(request: web.Request) -> None:
    headers = request.headers
    host = headers.get("Host", "localhost")
    if not _names_loopback(host):
        raise RefusalError(403, "Without a token, the Host header must be localhost or a loopback address.")
    foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    if foreign or ("Origin" in headers and headers["Origin"].partition("://")[2] != host):
        raise RefusalError(403, "Without a token, a page from another origin is refused.")


def guard(token: SecretStr | None) -> Middleware:
    secret = token.get_secret_value().encode() if token else b""

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _OPEN_PATHS:
                _check_token(request, secret) if secret else _check_local(request)
            return await handler(request)
        except RefusalError as refusal:
            return refusal.response
        except web.HTTPClientError as error:
            allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            return reply({"error": f"{error.reason}."}, error.status, allowed)

    return guarded
