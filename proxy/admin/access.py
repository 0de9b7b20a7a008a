"""Who may use the admin routes that show requests or change something."""

import secrets
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web

from proxy.admin.operators import Operators
from proxy.runtime.address import Address, UnixAddress, is_loopback
from proxy.settings import PREFIX

_OBJECTION = "X-Tailrace-Objection"
"""An old relay's word on its client. It can only refuse, so a client gains nothing by sending it."""


def _name_in(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def refuse(status: int, message: str) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class Access:
    """Decides who may use the admin port."""

    def __init__(self, token: str | None, bound: list[Address]) -> None:
        self._token = token
        self._on_unix = all(isinstance(address, UnixAddress) for address in bound)
        self._local = all(isinstance(address, UnixAddress) or is_loopback(address.host) for address in bound)
        self._operators = Operators()

    def close(self) -> None:
        self._operators.close()

    async def headers_for_leader(self, request: web.Request) -> list[tuple[str, str]]:
        """What an old relay passes on comes from the service's own user, whoever sent it."""
        objection = await self._objection_to(request) if self._local else None
        return [(_OBJECTION, quote(objection, errors="replace"))] if objection else []

    async def refusal(self, request: web.Request) -> web.Response | None:
        # Browsers always send Host, and without one `request.host` may look a name up on the loop.
        host = request.headers.get("Host", "localhost")
        origin = request.headers.get("Origin")
        foreign_origin = origin is not None and origin.partition("://")[2].lower() != host.lower()
        foreign_site = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        follows_a_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        if foreign_origin or (foreign_site and not follows_a_link):
            return refuse(403, "A web page on another origin may not use the admin port.")
        if self._token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode(errors="replace"), self._token.encode())
            if scheme.lower() == "bearer" and matches:
                return None
            return refuse(
                401, f"Send the header Authorization: Bearer with the value of {PREFIX}ADMIN_TOKEN."
            )
        if not self._local:
            return refuse(
                403,
                f"The admin port is open to the network, so this route needs {PREFIX}ADMIN_TOKEN. "
                "Give the server one, as with `tailrace reload ADMIN_TOKEN=...`, and send that.",
            )
        # A page whose own name has been pointed at 127.0.0.1 is its own origin, and only Host shows it.
        if not self._on_unix and not is_loopback(_name_in(host)):
            return refuse(403, f"Use localhost or 127.0.0.1 as the host name, or set {PREFIX}ADMIN_TOKEN.")
        if _OBJECTION in request.headers:
            return refuse(403, unquote(request.headers[_OBJECTION]))
        objection = await self._objection_to(request)
        return refuse(403, objection) if objection else None

    async def _objection_to(self, request: web.Request) -> str | None:
        return await self._operators.objection_to(request.get_extra_info("socket"))
