"""tailrace's own requests to the worker. They bypass admission and are not counted."""

import asyncio
from typing import Self

import aiohttp
import msgspec

from proxy.address import Address, UnixAddress

HEALTH_TIMEOUT_S = 10


class _Model(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Model]


class Probes:
    def __init__(self, address: Address, health_path: str, key: str | None) -> None:
        self._health_path = health_path
        connector: aiohttp.BaseConnector
        if isinstance(address, UnixAddress):
            origin, connector = "localhost", aiohttp.UnixConnector(str(address.path), force_close=True)
        else:
            origin, connector = str(address), aiohttp.TCPConnector(force_close=True)
        self._session = aiohttp.ClientSession(
            f"http://{origin}",
            connector=connector,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(HEALTH_TIMEOUT_S),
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

    async def models(self) -> list[str] | None:
        try:
            async with asyncio.timeout(2), self._session.get("/v1/models", allow_redirects=False) as response:
                listing = msgspec.json.decode(await response.read(), type=_Listing)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None
        return [model.id for model in listing.data]

    async def _status(self, path: str) -> int:
        async with self._session.get(path, allow_redirects=False) as response:
            return response.status
