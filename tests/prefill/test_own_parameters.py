import json

from proxy.relay.remote_hosts import MAX_SEPARATORS, might_name_remote_host, names_remote_host
from tests.prefill.phases import via
from tests.support import wire
from tests.support.streams import CHAT

REMOTE = '{"kv_transfer_params": {"remote_host": "127.0.0.1"}}'
PEER_ID = "___prefill_addr_127.0.0.1:1___decode_addr_127.0.0.1:2_" + "0" * 32
ESCAPED = REMOTE.replace("_", "\\u005F")


def is_denied(body):
    data = bytearray(body.encode() if isinstance(body, str) else body)
    return might_name_remote_host(data) and names_remote_host(data)


def test_a_remote_host_is_found_in_every_shape():
    encodings = ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be")
    for body in (
        *(text.encode(encoding) for text in (REMOTE, ESCAPED) for encoding in encodings),
        *(REMOTE.replace(letter, f"\\u{ord(letter):04x}") for letter in "kv_transferpm"),
        '{"sampling_params": [{"extra_args": ' + REMOTE + "}]}",
        REMOTE[:-1] + ', "kv_transfer_params": null}',
        '{"kv_transfer_params": {"remote_host": null, "remote_host": "a"}}',
        '{"kv_transfer_params": {"remote_host": {}}}',
        '{"kv_transfer_params": {"remote_bootstrap_addr": "a"}}',
        '{"a": NaN, "b": ' + "9" * 5000 + ", " + ESCAPED[1:],
        json.dumps({"kv_transfer_params": '{"remote_host": "a"}'}),
        'kv_transfer_params={"remote_host":"a"}',
    ):
        assert is_denied(body), body


def test_every_connectors_way_to_name_a_peer_is_found():
    host = "127.0.0.1"
    for body in (
        {"ec_transfer_params": {"hash": {"peer_host": host, "peer_port": 1}}},
        {"ec_transfer_params": {"consumer_zmq": f"tcp://{host}:1"}},
        {"vllm_xargs": {"ec_transfer_params": "text"}},
        {"kv_transfer_params": {"remote_hosts": [host]}},
        {"kv_transfer_params": {"remote_kv_source": {"remote_host": host}}},
        {"kv_transfer_params": {"disagg_spec": {"receiver_host": host}}},
        {"request_id": PEER_ID},
        {"request_id": "\U0001f600" * 1000 + PEER_ID},
    ):
        text = json.dumps(body)
        for spelling in (text, text.replace("_", "\\u005f"), text.encode("utf-16")):
            assert is_denied(spelling), body
    assert is_denied('ec_transfer_params={"hash":{"peer_host":"a"}}')


async def test_a_peer_in_the_request_id_header_is_denied(split, worker):
    tailrace = await split()
    assert (await tailrace.fetch(wire.post(CHAT, headers=[("X-Request-Id", PEER_ID)]))).status == 403
    assert not worker.calls


def test_parameters_that_would_upset_the_scheduler_are_denied():
    for value in (True, 1, "no"):
        assert is_denied(json.dumps({"kv_transfer_params": {"do_remote_prefill": value}}))
    for value in ("text", 1, [1]):
        assert is_denied(json.dumps({"vllm_xargs": {"kv_transfer_params": value}}))


def test_a_body_too_deep_or_wide_to_check_is_denied():
    assert is_denied("[" * 100_000 + ESCAPED)
    assert is_denied('{"kv_transfer_params": null, "a": [' + "0," * MAX_SEPARATORS + "0]}")


def test_a_mere_mention_passes():
    schema = {"type": "object", "properties": {"remote_host": {"type": "string"}}}
    for body in (
        {"prompt": REMOTE},
        {"prompt": PEER_ID, "request_id": "mine"},
        {"ec_transfer_params": {"hash": {"metadata": {}}, "ec_items": [{"transfer_id": "a"}]}},
        {"tools": [{"parameters": {"properties": {"kv_transfer_params": schema, "remote_host": schema}}}]},
        {"kv_transfer_params": None, "remote_host": "a", "vllm_xargs": {"a": 1}},
        {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}},
        {"metadata": {"kv_transfer_params": "remote_" * 50_000}},
    ):
        assert not is_denied(json.dumps(body)), body


async def test_they_are_denied_on_any_route_with_or_without_the_header(split, prefiller, worker):
    tailrace = await split()
    body = ESCAPED.encode()
    requests = [wire.post(path, body) for path in (CHAT, "/v1/responses", "/v1/messages", "/v1/other")]
    for count, request in enumerate([*requests, via(prefiller, body)], 1):
        assert (await tailrace.fetch(request)).status == 403
        assert await tailrace.verdict(count) == (403, "rejected", "prefill_denied")
    assert not worker.calls
    assert not prefiller.connections
