"""Where vLLM loads the plugin, and the middleware that answers tailrace's header."""

import asyncio
import json
import logging
import pkgutil
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.metadata import version
from typing import Any

from . import grammar
from .files import Files
from .protocol import FIELD, HEADER, OUTDATED, VERSION, ObstacleError, obstacle_in
from .stream import CURRENT, Stream
from .trials import GrammarTrial, Trial

log = logging.getLogger("vllm.tailrace")  # vLLM shows only the loggers under its own

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_HEADER = HEADER.lower().encode()
_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
_NEEDED = (
    *(f"{_LLM}.generate", f"{_LLM}.add_request", f"{_LLM}.abort"),
    "vllm.v1.engine.core_client:EngineCoreClient.add_request_async",
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
    "vllm.v1.engine:EngineCoreOutput",
    *grammar.NEEDED,
)
# A Responses stream sends its head and two events before it turns to the engine.
_MAX_HELD_MESSAGES = 8


def load() -> None:
    """vLLM calls this in each of its processes. An exception would stop it from starting."""
    try:
        if missing := next(filter(_is_missing, _NEEDED), None):
            unable = f"unable missing {missing.replace(':', '.')}"
            log.warning("tailrace's plugin is off. %s", obstacle_in(unable))
            _add_middleware(unable)
        else:
            grammar.install()
            _wrap_generate()
            _add_middleware(None)
    except Exception:
        log.exception("tailrace's plugin is off, since it could not be loaded.")


def _is_missing(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return True
    return False


def _wrap_generate() -> None:
    """Every dialect goes through it."""
    kind = pkgutil.resolve_name(_LLM)
    original = kind.generate

    def generate(llm: Any, *arguments: Any, **named: Any) -> AsyncIterator[Any]:
        outputs: AsyncIterator[Any] = original(llm, *arguments, **named)
        stream = CURRENT.get()
        return stream.follow(outputs, llm, arguments, named) if stream else outputs

    kind.generate = generate


def _add_middleware(unable: str | None) -> None:
    from fastapi import FastAPI
    from starlette.middleware import Middleware

    original = FastAPI.build_middleware_stack

    def build_middleware_stack(app: Any) -> Any:
        # The last is the innermost: behind the check of the key, and before any compression.
        app.user_middleware.append(Middleware(Plugin, unable=unable))
        return original(app)

    FastAPI.build_middleware_stack = build_middleware_stack


class Plugin:
    """A request without the header goes by untouched."""

    def __init__(self, app: App, unable: str | None) -> None:
        self._app, self._unable = app, unable
        self._plain_trial, self._grammar_trial = Trial(), GrammarTrial()
        self._files: Files | None = None
        self._version = ""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        # uvicorn can start a request in the context of the one before it on the connection.
        CURRENT.set(None)
        if scope["type"] == "lifespan" and not self._unable:
            self._look_at_files(scope)
        asked = dict(scope["headers"]).get(_HEADER) if scope["type"] == "http" else None
        if (files := self._files) is None and asked in (b"hello", b"resume"):
            await _answer(send, 200 if asked == b"hello" else 409, self._unable or "unable fault")
        elif files and asked == b"hello":
            await _answer(send, 200, await self._hello(scope, files))
        elif files and asked == b"resume":
            await self._resume(scope, receive, send, files)
        elif files and asked == b"report":
            CURRENT.set(stream := Stream(files.fingerprint, self._grammar_trial))
            await self._app(scope, receive, _with_reports(stream, send))
        else:
            await self._app(scope, receive, send)

    def _look_at_files(self, scope: Message) -> None:
        """Before the server listens, so no request waits for the disk."""
        try:
            self._version = version("vllm")
            self._files = Files(scope["app"].state.engine_client.model_config.model)
        except Exception:
            log.exception("tailrace's plugin is off, since it could not look at the model.")

    async def _hello(self, scope: Message, files: Files) -> str:
        try:
            await self._plain_trial.passed(scope["app"].state.engine_client)
        except ObstacleError as obstacle:
            return f"unable {obstacle}"
        is_outdated = await asyncio.to_thread(files.have_changed)
        return f"ready {VERSION} {self._version}{OUTDATED if is_outdated else ''}"

    async def _resume(self, scope: Message, receive: Receive, send: Send, files: Files) -> None:
        """The head waits until the ids have been checked, since it tells tailrace whether they were taken."""
        try:
            fields = json.loads(await _read_body(receive))
            stream = Stream(files.fingerprint, self._grammar_trial, fields.pop(FIELD).splitlines())
            unread = [{"type": "http.request", "body": json.dumps(fields).encode()}]
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            await _answer(send, 409, "unable ids")
            return
        CURRENT.set(stream)
        held: list[Message] = []
        send_on, has_head = _with_reports(stream, send), False

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def send_once_checked(message: Message) -> None:
            nonlocal has_head
            if stream.refusal and not has_head:
                return
            held.append(message)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if stream.is_resumed and not has_head:
                held[0]["headers"] = [*held[0]["headers"], (_HEADER, b"resumed")]
            has_head = has_head or stream.is_resumed or is_last or len(held) > _MAX_HELD_MESSAGES
            while has_head and held:
                await send_on(held.pop(0))

        try:
            await self._app(scope, receive_again, send_once_checked)
        except Exception:
            if has_head or not stream.refusal:
                raise
        if stream.refusal and not has_head:
            await _answer(send, 409, f"unable {stream.refusal}")


def _with_reports(stream: Stream, send: Send) -> Send:
    """Each message of a stream's body is whole events, so comments fit in front of it."""

    async def flush() -> None:
        if stream.unsent:
            await send({"type": "http.response.body", "body": stream.take_unsent(), "more_body": True})

    def send_with_reports(message: Message) -> Awaitable[None]:
        if stream.flush and stream.unsent:
            message["body"] = stream.take_unsent() + message.get("body", b"")
        elif message["type"] == "http.response.start":
            is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
            stream.flush = flush if is_stream else None
        return send(message)

    return send_with_reports


async def _read_body(receive: Receive) -> bytearray:
    body, has_more = bytearray(), True
    while has_more:
        message = await receive()
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
    return body


async def _answer(send: Send, status: int, said: str) -> None:
    body = json.dumps({"error": {"message": obstacle_in(said)}} if status >= 400 else {}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send(
        {"type": "http.response.start", "status": status, "headers": [*headers, (_HEADER, said.encode())]}
    )
    await send({"type": "http.response.body", "body": body})
