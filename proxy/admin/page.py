"""The status page: static files, joined into one response, that poll /status. It holds no data of its own."""

import base64
import hashlib
from importlib.resources import files

from aiohttp import web

# They share one scope, and each uses only those before it.
_SCRIPTS = ("page.text.js", "page.tables.js", "page.charts.js", "page.panels.js", "page.search.js", "page.js")


def _read(name: str) -> str:
    return files("proxy.admin").joinpath(name).read_text(encoding="utf-8")


def _hash(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


class Page:
    """The status page, with the headers that keep it to its own scripts."""

    def __init__(self) -> None:
        style, script = _read("page.css"), "\n".join(['"use strict";', *map(_read, _SCRIPTS)])
        html = _read("page.html").replace("<style></style>", f"<style>{style}</style>")
        self._html = html.replace("<script></script>", f"<script>{script}</script>").encode()
        # Only the page's own script and style may run, and no other site may frame its buttons.
        self._policy = (
            f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )

    def response(self, status: int) -> web.Response:
        headers = {"Content-Security-Policy": self._policy, "Cache-Control": "no-store"}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return web.Response(
            status=status, body=self._html, content_type="text/html", charset="utf-8", headers=headers
        )
