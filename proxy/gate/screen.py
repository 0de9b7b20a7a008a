"""The checks that need only a request's head."""

import re

from proxy.exchange import UNKNOWN_ROUTE, EndedError, refusal
from proxy.gate.routes import JSON_ROUTES, Routes
from proxy.settings import Settings

_JSON_MEDIA_TYPE = re.compile(r"\s*[\w.+-]+/(?:[\w.+-]+\+)?json\s*(?:;|$)", re.IGNORECASE)


class Screen:
    """Refuses a request for its route or its content type."""

    def __init__(self, settings: Settings) -> None:
        self._routes = Routes(settings.routes)
        self._require_json = settings.content_type == "reject"

    def allows(self, path: str) -> bool:
        return self._routes.allows(path)

    def check_route(self, path: str) -> None:
        if not self.allows(path):
            raise EndedError(UNKNOWN_ROUTE)

    def check_content_type(self, route: str, content_type: str) -> None:
        """For a request that has a body."""
        if self._require_json and route in JSON_ROUTES and not _JSON_MEDIA_TYPE.match(content_type):
            raise refusal(
                415,
                "content_type",
                f"{route} takes JSON. Add the header Content-Type: application/json "
                "(with curl: -H 'Content-Type: application/json').",
            )
