"""Requests, events and whole exchanges for the tests of live verdicts."""

import anthropic
import openai

from tests.support import wire
from tests.support.streams import CHAT, DONE, MODEL, chat_events, choice_event, event, request_body

ROLE, *TEXT, FINISH, _ = chat_events()
UNFINISHED = [ROLE, *TEXT, DONE]
COMPLETED = (200, "completed", None)
SMALL_BUFFER = {"receive_buffer": 2**14}


def ask(path=CHAT, **options):
    return wire.post(path, request_body(path, **options))


def text_event(text):
    return choice_event("chat.completion.chunk", delta={"content": text})


def finish_event(reason):
    return choice_event("chat.completion.chunk", reason, delta={})


def usage_event(prompt, completion):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    return event({"id": "cmpl-1", "object": "chat.completion.chunk", "choices": [], "usage": usage})


def streamed(events):
    return wire.STREAM_HEAD + wire.chunked(events)


async def deliver(call, response, events):
    """Sends the events one at a time, each once the client has the one before."""
    for piece in events:
        size = len(response.body) + len(piece)
        call.send(wire.chunk(piece))
        await response.read_body(size)


async def flood_with_text(call):
    """Sends chat output until tailrace stops reading, and returns it."""
    piece = text_event("x" * 8000)
    sent = await call.flood(frame=lambda _: wire.chunk(piece))
    return piece * sent.count(b"\n\n")


async def read_with_official_client(tailrace, path=CHAT):
    """The text of one stream, read by the vendor's own client for that path."""
    url, options = f"http://{tailrace.address}", {"api_key": "unused", "max_retries": 0, "timeout": 10}
    asked = {"model": MODEL, "stream": True}
    messages = [{"role": "user", "content": "Say something"}]
    if path == "/v1/messages":
        async with anthropic.AsyncAnthropic(base_url=url, **options) as client:
            stream = await client.messages.create(messages=messages, max_tokens=16, **asked)
            return "".join([part.delta.text async for part in stream if part.type == "content_block_delta"])
    async with openai.AsyncOpenAI(base_url=url + "/v1", **options) as client:
        if path == "/v1/responses":
            stream = await client.responses.create(input="Say something", **asked)
            return "".join([part.delta async for part in stream if part.type == "response.output_text.delta"])
        if path == "/v1/completions":
            stream = await client.completions.create(prompt="Say something", **asked)
            return "".join([part.choices[0].text async for part in stream])
        stream = await client.chat.completions.create(messages=messages, **asked)
        return "".join([part.choices[0].delta.content or "" async for part in stream])
