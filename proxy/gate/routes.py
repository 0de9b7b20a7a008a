"""What is known about each path, and the checks that need only a request's head."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import unquote

from proxy.exchange import UNKNOWN_ROUTE, EndedError, refusal

if TYPE_CHECKING:
    from proxy.settings import Settings  # `tailrace check` needs the routes, and pydantic is slow to load

JSON_ROUTES = frozenset(
    {
        "/classify",
        "/detokenize",
        "/invocations",
        "/pooling",
        "/rerank",
        "/score",
        "/tokenize",
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/load_lora_adapter",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/v1/rerank",
        "/v1/responses",
        "/v1/score",
        "/v1/unload_lora_adapter",
        "/v2/embed",
        "/v2/rerank",
    }
)
KNOWN_ROUTES = JSON_ROUTES | {
    "/cohere/v2/chat",
    "/generative_scoring",
    "/inference/v1/generate",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/derender",
    "/v1/chat/completions/render",
    "/v1/completions/derender",
    "/v1/completions/render",
    "/v1/decisions",
    "/v1/messages/render",
    "/v1/models",
    "/v1/realtime",
    "/v1/responses/render",
    "/v1/systemone",
    "/version",
}
# A plain answer on one of these has been through the engine, though it has no finish reason.
ENGINE_ROUTES = frozenset(
    route
    for route in KNOWN_ROUTES
    if re.search("embed|scor|rerank|pooling|classify|audio|batch|decisions|systemone|cohere|generate", route)
)

# Starlette's patterns end in `$`, so a path with a newline after it reaches the same handler.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_JSON_MEDIA_TYPE = re.compile(r"\s*[\w.+-]+/(?:[\w.+-]+\+)?json\s*(?:;|$)", re.IGNORECASE)


def _resolve(decoded: str) -> str:
    return posixpath.normpath(re.sub(r"[/\\]+", "/", decoded))


def route_of(path: str) -> str:
    """The known route that a path stands for, else `other`."""
    if path in KNOWN_ROUTES:
        return path
    resolved = _resolve(unquote(path))
    return resolved if resolved in KNOWN_ROUTES else "other"


def _any_of(patterns: Iterable[str], flags: int = 0) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", flags)


class Screen:
    """Refuses a request for its route or its content type."""

    def __init__(self, settings: "Settings") -> None:
        patterns = settings.routes
        self._require_json = settings.content_type == "reject"
        self._included = _any_of(p for p in patterns if not p.startswith("!"))
        self._excluded = _any_of((p[1:] for p in patterns if p.startswith("!")), re.IGNORECASE)
        self._known_and_allowed = frozenset(filter(self._passes, KNOWN_ROUTES))

    def allows(self, path: str) -> bool:
        return path in self._known_and_allowed or self._passes(path)

    def check_route(self, path: str) -> None:
        if not self.allows(path):
            raise EndedError(UNKNOWN_ROUTE)

    def check_content_type(self, route: str, content_type: str) -> None:
        """For a request that has a body."""
        if content_type == "application/json" or not self._require_json:
            return
        if route in JSON_ROUTES and not _JSON_MEDIA_TYPE.match(content_type):
            raise refusal(
                415,
                "content_type",
                f"{route} takes JSON. Add the header Content-Type: application/json "
                "(with curl: -H 'Content-Type: application/json').",
            )

    def _passes(self, path: str) -> bool:
        """The target goes to the worker as sent, so every way in which a server might read it must pass."""
        decoded = unquote(path)
        if _CONTROL_CHARACTER.search(decoded):
            return False
        # A proxy between tailrace and the worker may decode the path once more.
        for reading in {path, decoded, unquote(decoded)}:
            resolved = _resolve(reading)
            with_slash = resolved + "/" if reading.endswith("/") else resolved
            if not (self._included.match(reading) and self._included.match(with_slash)):
                return False
            if any(map(self._excluded.match, (reading, resolved, with_slash))):
                return False
        return True
