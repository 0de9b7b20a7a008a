"""tailrace's own requests to the worker. They bypass admission and are not counted."""

from typing import Self

import aiohttp

from proxy.address import Address, UnixAddress

HEALTH_TIMEOUT_S = 10


class Probes:
    def __init__(self, address: Address, health_path: str) -> None:
        self._health_path = health_path
        connector: aiohttp.BaseConnector
        if isinstance(address, UnixAddress):
            origin, connector = "localhost", aiohttp.UnixConnector(str(address.path), force_close=True)
        else:
            origin, connector = str(address), aiohttp.TCPConnector(force_close=True)
        self._session = aiohttp.ClientSession(
            f"http://{origin}", connector=connector, timeout=aiohttp.ClientTimeout(HEALTH_TIMEOUT_S)
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def is_healthy(self) -> bool:
        try:
            status = await self._status(self._health_path)
            if status == 404:
                status = await self._status("/v1/models")
        except (aiohttp.ClientError, TimeoutError):
            return False
        # A worker that asks for a key is up.
        return status < 300 or status in (401, 403)

    async def _status(self, path: str) -> int:
        async with self._session.get(path, allow_redirects=False) as response:
            return response.status
