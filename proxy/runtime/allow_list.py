"""The prefill workers that tailrace may contact."""

import ipaddress
import re
from dataclasses import dataclass

_ENTRY = re.compile(r"(?:http://)?(?:\[([^\]]+)\](/\d+)?|([^:\[\]]+)):(\d{1,5})(?:-(\d{1,5}))?/?", re.ASCII)
_TARGET = re.compile(r"(?:http://)?(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+)):([1-9]\d{0,4})/?", re.ASCII)
# The resolver reads 0x7f.1 and 2130706433 as addresses, so a name's last label must begin with a letter.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Allowed:
    """One entry: a host name or a network, and its ports."""

    where: str | ipaddress.IPv4Network | ipaddress.IPv6Network
    ports: range


def parse_entry(text: str) -> Allowed:
    """Reads `name:8000`, `10.0.0.5:8000`, `10.0.0.0/24:8000-8007` or `[fd00::/64]:8000`."""
    match = _ENTRY.fullmatch(text.lower())
    if not match:
        raise ValueError("each entry is a host or a network, a colon, and a port or a range of ports")
    host = (match[1] or match[3]).removesuffix(".") + (match[2] or "")
    ports = range(int(match[4]), int(match[5] or match[4]) + 1)
    if not ports or ports[0] < 1 or ports[-1] > 65535:
        raise ValueError("a port is from 1 to 65535, and a range goes upward")
    if _NAME.fullmatch(host):
        return Allowed(host, ports)
    try:
        return Allowed(ipaddress.ip_network(host, strict=False), ports)
    except ValueError:
        raise ValueError("an entry is no host name, IP address or network") from None


def allowed_target(allowed: tuple[Allowed, ...], text: str) -> tuple[str, int] | None:
    """The host and port to dial. A name must itself be listed, so no client's name is ever resolved."""
    match = _TARGET.fullmatch(text.lower()) if text.isascii() else None
    if not match:
        return None
    host, port = (match[1] or match[2]).removesuffix("."), int(match[3])
    places = [entry.where for entry in allowed if port in entry.ports]
    if host in places:
        return host, port
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    # Linux connects 0.0.0.0 to this machine.
    listed = any(not isinstance(place, str) and address in place for place in places)
    return (str(address), port) if listed and not address.is_unspecified else None
