"""How long look-ups take in a history of a million requests, and how long they hold the event loop.

python -m tests.bench.history
"""

import argparse
import asyncio
import secrets
import tempfile
import time
from pathlib import Path

from proxy.exchange import Exchange, Query
from proxy.report import answers
from tests.history.keeping import leading

USUAL = {
    "peer": "10.0.0.7",
    "user_agent": "OpenAI/Python 2.8.1",
    "method": "POST",
    "model": "Qwen/Qwen3-8B",
    "path": "/v1/chat/completions",
    "route": "/v1/chat/completions",
    "outcome": "completed",
    "status": 200,
    "input_tokens": 900,
    "output_tokens": 200,
    "duration_s": 4.123456789,
    "ttft_s": 0.123456789,
}


async def fill(history, requests, users):
    for number in range(requests):
        name = secrets.token_hex(16) if number else "oldest"
        who = {"client": f"team-{number % users % 8}", "user": f"user-{number % users}"}
        history.note(Exchange(name, time.monotonic(), response_id=f"chatcmpl-{name}", **who, **USUAL))
        if number % 5000 == 0:
            await history.read(bool)
    await history.read(bool)


async def measure(history, name, job):
    began, longest_s = time.monotonic(), 0
    reading = asyncio.create_task(history.read(job))
    while not reading.done():
        slept = time.monotonic()
        await asyncio.sleep(0.001)
        longest_s = max(longest_s, time.monotonic() - slept - 0.001)
    await reading
    print(f"{name}: {time.monotonic() - began:.2f} s; the loop was late by {longest_s * 1000:.0f} ms at most")


async def main(options):
    with tempfile.TemporaryDirectory() as folder:
        async with leading(path := Path(folder, "history"), 2**31) as history:
            began = time.time()
            await fill(history, options.requests, options.users)
            print(f"{path.stat().st_size / options.requests:.0f} bytes for each request")

            def search(query, limit=100):
                return lambda store: answers.search(store, query, limit, [])

            for name, job in {
                "the oldest id": lambda store: answers.Matches.of(store, "oldest").ended[0],
                "an unknown id": lambda store: answers.Matches.of(store, "unknown"),
                "the oldest time": search(Query(until=began)),
                "a user who has none": search(Query(user="nobody")),
                "a user's latest 10,000": search(Query(user="user-1"), answers.MAX_SEARCHED),
                "an outcome that none has": search(Query(outcome="truncated")),
                "a caller's latest 10,000": search(Query(client="team-1"), answers.MAX_SEARCHED),
                "all usage": lambda store: store.usage(None, None),
                "usage within a quarter of an hour": lambda store: store.usage(began + 1, time.time() - 1),
            }.items():
                await measure(history, name, job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10**6)
    parser.add_argument("--users", type=int, default=1000)
    asyncio.run(main(parser.parse_args()))
