"""A worker with chosen faults, a real nginx on a port, and `tailrace doctor` to point at them."""

import asyncio
import contextlib
import io
import json
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from proxy.cli import main
from tests.support import nginx
from tests.support.wire import reserved_address

SAMPLE_TOKENS = 96


@dataclass
class Worker:
    """Honours every parameter but those in `ignores`. Only the timed stream is paced, to save time."""

    pace_s: float = 0
    tokens: int = 48
    padding: int = 0
    blocks: bool = False
    ignores: tuple = ()
    appends_suffix: bool = False
    metrics: bool = False
    model: str = "m"
    intercept: object = None
    """Given a request and its fields, it may return the response."""
    running: int = 0
    seen: list = field(default_factory=list)

    async def handle(self, request):
        asked = json.loads(await request.read() or "{}")
        self.seen.append((request.path, request.headers, asked))
        if self.intercept and (response := self.intercept(request, asked)) is not None:
            return response
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": self.model}]})
        if request.path == "/metrics" and self.metrics:
            return web.Response(text=f'vllm:num_requests_running{{engine="0"}} {self.running}\n')
        if request.method == "GET":
            return web.Response(status=200 if request.path == "/health" else 404)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if asked.get("ignore_eos"):
            self.running += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.running -= "disconnect" not in self.ignores
        honoured = {name: value for name, value in asked.items() if name not in self.ignores}
        events = list(self.events(honoured, chat="chat" in request.path))
        pace_s = self.pace_s if asked["max_tokens"] == SAMPLE_TOKENS else 0
        if self.blocks:
            time.sleep(pace_s * len(events))  # the fault under test
        for piece in events if pace_s and not self.blocks else [b"".join(events)]:
            await response.write(piece)
            await asyncio.sleep(0 if self.blocks else pace_s)
        return response

    def events(self, asked, chat):
        kind = "chat.completion.chunk" if chat else "text_completion"
        head = {"id": "c" + "0" * self.padding, "object": kind, "created": 1, "model": self.model}
        words, finish = [f" w{number}" for number in range(min(asked["max_tokens"], self.tokens))], "length"
        if asked.get("stop"):
            words, finish = words[: words.index(" " + asked["stop"][0])], "stop"
        texts = [asked["prompt"], *words] if asked.get("echo") else [*words]
        texts += [asked["suffix"]] if self.appends_suffix and "suffix" in asked else []
        documents = []
        for index in range(asked.get("n", 1)):
            for number, text in enumerate(texts or [""], 1):
                choice = {"delta": {"role": "assistant", "content": text}} if chat else {"text": text}
                if asked.get("logprobs"):
                    choice["logprobs"] = {"content": [{"token": text, "logprob": -1.0}]}
                ending = finish if number >= len(texts) else None
                documents.append({"choices": [{"index": index, **choice, "finish_reason": ending}]})
        if asked.get("stream_options"):
            given = 9 + len(asked.get("suffix", ""))
            usage = {"prompt_tokens": given, "completion_tokens": len(words)}
            documents.append({"choices": [], "usage": usage | {"total_tokens": given + len(words)}})
        for document in documents:
            yield f"data: {json.dumps(head | document)}\n\n".encode()
        if "done" not in self.ignores:
            yield b"data: [DONE]\n\n"


@contextlib.contextmanager
def serving(worker, tls=None):
    """On a loop and thread of its own, so that it can block that loop. Yields its URL."""
    loop = asyncio.new_event_loop()

    async def start():
        server = web.Server(worker.handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner

    runner = loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def nginx_before(url, directives=""):
    with (
        tempfile.TemporaryDirectory() as name,
        reserved_address() as address,
        nginx.running(Path(name), nginx.balancer(address, [url.removeprefix("http://")], directives)),
    ):
        yield f"http://{address}"


def doctor(*arguments):
    """Its exit status, stdout and stderr."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main(["doctor", *arguments]), out.getvalue(), err.getvalue()


def report(*arguments):
    status, out, _ = doctor("--json", *arguments)
    whole = json.loads(out)
    return status, whole["targets"], whole["culprit"]
