"""The two requests of a hand-off, for vLLM's NIXL connector. Other fields keep their bytes."""

import re

import msgspec
from msgspec import Raw

from proxy.observe.asked import Asked
from proxy.relay.fields import Fields, read_fields

_UNSET = (Raw(b"null"), Raw(b"false"))
_EMPTY_LIST = re.compile(rb"\[\s*\]")
_CUT_SHORT = re.compile(rb'"finish_reason"\s*:\s*"(?:error|abort)"')
_FOR_PREFILL = {
    "stream": False,
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "kv_transfer_params": {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        "remote_engine_id": None,
        "remote_block_ids": None,
        "remote_host": None,
        "remote_port": None,
    },
}
# vLLM refuses the first without a stream, and the second above max_tokens.
_NOT_FOR_PREFILL = ("stream_options", "min_tokens")


def can_split(asked: Asked, fields: Fields) -> bool:
    """A reply holds the blocks of one sequence, and the prompt's own logprobs need it computed here."""

    def is_set(name: str, *neutral: bytes) -> bool:
        return name in fields and fields[name] not in (*_UNSET, *map(Raw, neutral))

    return not (
        asked.choices != 1
        or is_set("use_beam_search")
        or is_set("best_of", b"1")
        or is_set("prompt_logprobs")
        or (asked.echo and (asked.logprobs_count or asked.logprobs_flag))
    )


def prefill_body(fields: Fields) -> bytes:
    kept = {name: value for name, value in fields.items() if name not in _NOT_FOR_PREFILL}
    return msgspec.json.encode(kept | _FOR_PREFILL)


def _lacks_blocks(params: Fields) -> bool:
    blocks = params.get("remote_block_ids", _UNSET[0])
    # vLLM 0.10 gives an empty list for a prompt under one block, and takes it. In the versions that send a
    # remote_request_id, an empty list reaches an assertion.
    return blocks in _UNSET or ("remote_request_id" in params and bool(_EMPTY_LIST.fullmatch(blocks)))


def transfer_params(reply: bytes) -> Raw | None:
    """None unless the prefill worked. Parameters without blocks would trip vLLM's scheduler."""
    fields = read_fields(reply) or {}
    params = read_fields(bytes(fields.get("kv_transfer_params", b"")))
    failed = fields.get("error", _UNSET[0]) not in _UNSET or fields.get("object") == Raw(b'"error"')
    if failed or not params or _CUT_SHORT.search(fields.get("choices", b"")):
        return None
    pulls = params.get("do_remote_prefill")
    if pulls in _UNSET:
        return None  # our own parameters, echoed: the decode worker would pull nothing
    if pulls is not None and _lacks_blocks(params):
        return None
    return fields["kv_transfer_params"]


def decode_body(fields: Fields, params: Raw) -> bytes:
    return msgspec.json.encode(fields | {"kv_transfer_params": params})
