"""Full collections are put off under load, so a request must be freed by its reference counts alone."""

import pytest

from tests.support import wire
from tests.support.garbage import counting_garbage
from tests.support.streams import EVENTS_BY_PATH, request_body


async def completed(call, client, events):
    await call.send_apart([*map(wire.chunk, events), wire.LAST_CHUNK])


async def broken(call, client, events):
    await call.send_apart(map(wire.chunk, events[:3]))
    call.close()


async def abandoned(call, client, events):
    await call.send_apart(map(wire.chunk, events[:3]))
    client.close()


@pytest.mark.parametrize("ending", [completed, broken, abandoned])
async def test_a_request_leaves_no_garbage_for_the_collector(tailrace, ending):
    async with counting_garbage(tailrace) as kinds:
        for count, (path, events) in enumerate(EVENTS_BY_PATH.items(), start=1):
            client, call, _ = await tailrace.begin_stream(wire.post(path, request_body(path)))
            await ending(call, client, events())
            await tailrace.request_line(count)
            client.close()
    assert not [kind for kind in kinds if kind.startswith(("proxy.", "aiohttp.web"))], kinds
