import json

import openai
import pytest

from tests.kserve.messages import ANSWER, TEXT
from tests.support import wire
from tests.support.streams import MODEL, completions_events

ASKED = {"annotations": ["token_ids", 7, "request_id"]}


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai, of its completions call
async def test_the_request_id_comes_first_only_in_a_stream_that_asked_for_it(tailrace, worker):
    async def body(nvext, stream=True):
        asked = json.dumps({"model": MODEL, "prompt": "Hi", "stream": stream, "nvext": nvext}).encode()
        return (await tailrace.fetch(wire.post("/v1/completions", asked, [("X-Request-Id", 'r"1')]))).body

    worker.script, events = ANSWER, b"".join(completions_events())
    assert await body(ASKED) == b': request_id "r\\"1"\n\n' + events
    for nvext in (None, {}, {"annotations": ["token_ids"]}, {"annotations": "request_id"}, []):
        assert await body(nvext) == events

    async with openai.AsyncOpenAI(base_url=f"http://{tailrace.address}/v1", api_key="unused") as client:
        chunks = await client.completions.create(
            model=MODEL, prompt="Hi", stream=True, extra_body={"nvext": ASKED}
        )
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == TEXT

    worker.script = wire.response(events, [wire.SSE])
    assert (await body(ASKED)).endswith(events)
    worker.script = wire.response(b"{}")
    assert await body(ASKED, stream=False) == b"{}"
