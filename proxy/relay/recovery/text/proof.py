"""Proves that a worker would go on from exactly the client's text, and counts that text's tokens.

A server that does not know `continue_final_message` starts a second answer, and a chat template may close
the message, wrap it or trim it. So the prompt is rendered with and without the text, and the two compared.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import msgspec

from proxy.exchange import WORKER_LOST, EndedError
from proxy.observe.document import Fields
from proxy.relay.attempt import fetch_whole
from proxy.relay.body import WorkerRequest
from proxy.relay.recovery.text.continuation import Continuation, before_last_marks
from proxy.relay.recovery.way import UnsupportedError
from proxy.runtime.address import Address
from proxy.runtime.deadline import Deadline
from proxy.worker.launch import Model
from proxy.worker.probes import read_listing

T = TypeVar("T")

# The prompt's last tokens can merge with the text's first.
_MERGING_TOKENS = 16
_MERGING_CHARACTERS = 64
_QUESTION_TIMEOUT_S = 30
# Each proof holds copies of a body that no budget counts.
PROOFS_AT_ONCE = 8


class Join(NamedTuple):
    """Where the second attempt takes over."""

    prompt_tokens: int = 0
    """Of the client's own prompt."""
    generated_tokens: int = 0
    """Of the text, which the second attempt counts as prompt."""
    trimmed_characters: int = 0
    """Of the text's end, which the worker must make again since its template drops white space there."""


class RefusedError(UnsupportedError):
    def __init__(self, path: str, status: int, body: bytes) -> None:
        super().__init__(f"The worker cannot show that it would continue: {path} answered {status}.")
        self.status, self.body = status, body


class _Tokens(msgspec.Struct):
    tokens: msgspec.Raw


class _Text(msgspec.Struct):
    prompt: str


def _listed(ids: bytes) -> bytes:
    listed = ids.translate(None, b"[] \t\r\n")
    if listed.translate(None, b"0123456789,"):
        raise UnsupportedError("The worker's /tokenize does not answer as vLLM's does.")
    return listed and listed + b","


def _as_json(tokens: bytes) -> msgspec.Raw:
    return msgspec.Raw(b"[%b]" % tokens[:-1])


class Questions:
    """Small requests on behalf of one client, with its credentials. They raise EndedError if unanswered."""

    def __init__(
        self, address: Address, for_worker: WorkerRequest, request_id: str, lost_s: Callable[[], float]
    ) -> None:
        self._address = address
        self._request_id = request_id
        self._lost_s = lost_s
        self._request = copy.copy(for_worker)
        self._request.replace_headers(
            [(b"Content-Type", b"application/json")], b"content-type", b"accept", b"accept-encoding"
        )

    async def ask(self, method: str, path: str, body: bytes = b"") -> tuple[int, bytes]:
        request = self._request
        request.method, request.target, request.has_body = method, path.encode(), True
        head = request.head(self._request_id, len(body))
        try:
            async with Deadline(_QUESTION_TIMEOUT_S, self._lost_s):
                reply = await fetch_whole(self._address, head, body, self._lost_s)
        except TimeoutError:
            reply = None
        if reply is None:
            raise EndedError(WORKER_LOST)
        return reply.heads[0].status, b"".join(reply.payloads)

    async def tokenize(self, body: bytes) -> bytes:
        """The ids, each followed by a comma. A million of them as numbers would hold the loop up."""
        return _listed(bytes((await self._post("/tokenize", body, _Tokens)).tokens))

    async def tokenize_text(self, model: object, text: str) -> bytes:
        return await self.tokenize(
            msgspec.json.encode({"model": model, "prompt": text, "add_special_tokens": False})
        )

    async def listing(self) -> list[Model]:
        status, body = await self.ask("GET", "/v1/models")
        if (listing := read_listing(status, body)) is None:
            raise RefusedError("/v1/models", status, body)
        return listing

    async def detokenize(self, model: object, tokens: bytes) -> str:
        body = msgspec.json.encode({"model": model, "tokens": _as_json(tokens)})
        return (await self._post("/detokenize", body, _Text)).prompt

    async def _post(self, path: str, body: bytes, kind: type[T]) -> T:
        status, reply = await self.ask("POST", path, body)
        if status != 200:
            raise RefusedError(path, status, reply)
        try:
            return msgspec.json.decode(reply, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise UnsupportedError(f"The worker's {path} does not answer as vLLM's does.") from None


async def prove(continuation: Continuation, text: str, worker: Questions) -> tuple[Join, Fields]:
    """Returns the body that asks for the rest. Raises UnsupportedError without a proof."""
    join, fields = await _find_join(continuation, text, worker)
    kept = text[: len(text) - join.trimmed_characters]
    # The model would hardly ever make the second half of a token by itself.
    if kept != text and await _splits_a_token(continuation, kept, text, worker):
        kept = before_last_marks(kept)
        join, fields = await _find_join(continuation, kept, worker)
        join = join._replace(trimmed_characters=join.trimmed_characters + len(text) - len(kept))
    return join, continuation.for_the_rest(fields, join.generated_tokens)


async def _splits_a_token(continuation: Continuation, start: str, text: str, worker: Questions) -> bool:
    model, at = continuation.fields.get("model"), max(0, len(start) - _MERGING_CHARACTERS)
    tokens = await worker.tokenize_text(model, text[at:])
    return not tokens.startswith(await worker.tokenize_text(model, start[at:]))


async def _find_join(continuation: Continuation, text: str, worker: Questions) -> tuple[Join, Fields]:
    model = continuation.fields.get("model")
    if token_ids := continuation.prompt_token_ids:
        before = _listed(msgspec.json.encode(token_ids))
        after = before + await worker.tokenize_text(model, text)
        fields = continuation.with_token_ids(_as_json(after))
    else:
        before = await worker.tokenize(continuation.to_tokenize(continuation.fields))
        fields = continuation.with_text(text) if text else continuation.fields
        after = await worker.tokenize(continuation.to_tokenize(fields))
    earlier, *last = before.rsplit(b",", _MERGING_TOKENS + 1)
    start = len(earlier) + 1 if len(last) > _MERGING_TOKENS else 0
    prompt_end = await worker.detokenize(model, before[start:])
    rendered_end = await worker.detokenize(model, after[start:])
    is_whole = rendered_end in (prompt_end + text, prompt_end + text.rstrip())
    if not is_whole or after[:start] != before[:start] or not before:
        raise UnsupportedError("The worker's chat template does not leave the text open and whole.")
    trimmed = len(prompt_end) + len(text) - len(rendered_end)
    prompt_tokens = before.count(b",")
    return Join(prompt_tokens, max(0, after.count(b",") - prompt_tokens), trimmed), fields
