"""An HTTP client for one address, of either kind."""

import aiohttp

from proxy.runtime.address import Address, UnixAddress


def session_for(address: Address, headers: dict[str, str] | None = None) -> aiohttp.ClientSession:
    """It keeps no connection, and leaves the time limit to its caller."""
    connector: aiohttp.BaseConnector
    if isinstance(address, UnixAddress):
        origin, connector = "localhost", aiohttp.UnixConnector(str(address.path), force_close=True)
    else:
        origin, connector = str(address), aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(
        f"http://{origin}", connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
    )
