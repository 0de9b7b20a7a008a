"""The status page: one static file that polls /status. It holds no data of its own."""

import base64
import hashlib
import re
from importlib.resources import files

from aiohttp import web


class Page:
    """The status page, with the headers that keep it to its own scripts."""

    def __init__(self) -> None:
        self._html = files("proxy.admin").joinpath("page.html").read_bytes()
        # Only the page's own script and style may run, and no other site may frame its buttons.
        self._policy = (
            f"default-src 'none'; script-src {self._hash(b'script')}; style-src {self._hash(b'style')}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )

    def response(self, status: int) -> web.Response:
        headers = {"Content-Security-Policy": self._policy, "Cache-Control": "no-store"}
        if status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return web.Response(
            status=status, body=self._html, content_type="text/html", charset="utf-8", headers=headers
        )

    def _hash(self, tag: bytes) -> str:
        [content] = re.findall(b"<%b>(.*?)</%b>" % (tag, tag), self._html, re.DOTALL)
        return f"'sha256-{base64.b64encode(hashlib.sha256(content).digest()).decode()}'"
