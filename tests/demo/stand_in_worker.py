"""A model server that starts at once. It takes the arguments of `vllm serve` and `transformers serve`."""

import argparse
import asyncio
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
options, _ = parser.parse_known_args()


async def health(request):
    return web.Response(status=503 if options.never_ready else 200)


async def models(request):
    return web.json_response({"data": [{"id": options.model}]})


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
    while options.finish_when and not options.finish_when.exists():
        await asyncio.sleep(0.02)
    await response.write(b"data: [DONE]\n\n")
    return response


app = web.Application()
app.router.add_get("/health", health)
app.router.add_get("/v1/models", models)
app.router.add_post("/v1/chat/completions", generate)
app.router.add_post("/v1/completions", generate)
where = {"path": options.uds} if options.uds else {"host": "127.0.0.1", "port": options.port}
web.run_app(app, **where, shutdown_timeout=0.1, handler_cancellation=True)
