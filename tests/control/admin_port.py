"""An operator's requests to the admin port."""

from tests.support import wire
from tests.support.client import fetch
from tests.support.waiting import until


async def post(tailrace, target):
    return await fetch(tailrace.admin_address, wire.request_head("POST", target))


async def begin_post(tailrace, target):
    """A client whose answer is read later."""
    return await tailrace.send(wire.request_head("POST", target), address=tailrace.admin_address)


async def status(tailrace, query=""):
    return (await tailrace.admin(f"/status{query}")).json()


async def wait_status(tailrace, **fields):
    async def reached():
        return (await status(tailrace)).items() >= fields.items()

    await until(reached, f"/status to show {fields}")
