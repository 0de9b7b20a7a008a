"""A model server that starts at once. It takes the arguments of `vllm serve` and `transformers serve`."""

import argparse
import asyncio
import json
import logging
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("verb", choices=["serve"])
parser.add_argument("model")
parser.add_argument("--uds")
parser.add_argument("--port", type=int)
parser.add_argument("--never-ready", action="store_true")
parser.add_argument("--no-chat-template", action="store_true")
parser.add_argument("--finish-when", type=Path, help="answers stay open until this file exists")
parser.add_argument("--counts", action="store_true", help="a chat counts to 9 and stalls, or goes on to 19")
options, _ = parser.parse_known_args()
probes = 0


async def health(request):
    global probes
    probes += 1
    return web.Response(status=503 if options.never_ready else 200)


async def count_probes(request):
    return web.json_response(probes)


async def models(request):
    return web.json_response({"data": [{"id": options.model}]})


async def tokenize(request):
    text = "".join(message["content"] for message in (await request.json())["messages"])
    return web.json_response({"tokens": list(text.encode())})


async def detokenize(request):
    return web.json_response({"prompt": bytes((await request.json())["tokens"]).decode()})


async def send(response, delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "chat-1", "object": "chat.completion.chunk", "choices": [choice]}
    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())


async def count(body, response):
    said = body["messages"][-1]["content"].split() if body.get("continue_final_message") else []
    await send(response, {"role": "assistant", "content": ""})
    for number in range(len(said), 20 if said else 10):
        await send(response, {"content": f" {number}"})
    if not said:
        await asyncio.Event().wait()


async def generate(request):
    body = await request.json()
    if body["model"] != options.model:
        raise web.HTTPNotFound(text="no such model")
    if options.no_chat_template and "messages" in body:
        raise web.HTTPBadRequest(text="no chat template")
    if not body.get("stream"):
        return web.json_response({"choices": []})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(f": answer from {options.model}\n\n".encode())
    if options.counts:
        await count(body, response)
    while options.finish_when and not options.finish_when.exists():
        await asyncio.sleep(0.02)
    await send(response, {}, "stop")
    await response.write(b"data: [DONE]\n\n")
    return response


app = web.Application()
app.router.add_get("/health", health)
app.router.add_get("/probes", count_probes)
app.router.add_get("/v1/models", models)
app.router.add_post("/tokenize", tokenize)
app.router.add_post("/detokenize", detokenize)
app.router.add_post("/v1/chat/completions", generate)
app.router.add_post("/v1/completions", generate)
where = {"path": options.uds} if options.uds else {"host": "127.0.0.1", "port": options.port}
logging.basicConfig(level=logging.INFO, format="%(levelname)s:     %(message)s")
web.run_app(app, **where, access_log_format='%a - "%r" %s', shutdown_timeout=0.1, handler_cancellation=True)
