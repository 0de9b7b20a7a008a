"""ROUTES decides what reaches the worker, however the path is spelled."""

import pytest

from tests.support import wire
from tests.support.refusals import refusal_message


async def relayed(tailrace, paths):
    tailrace.worker.script = wire.response()
    statuses = {path: (await tailrace.fetch(wire.post(path))).status for path in paths}
    assert set(statuses.values()) <= {200, 404}, statuses
    passed = [path for path in paths if statuses[path] == 200]
    assert [call.target for call in tailrace.worker.calls] == passed
    return passed


async def test_the_default_routes_pass_the_api_and_hide_the_workers_controls(tailrace):
    api = ["/v1/embeddings", "/v1/responses/resp_1/cancel", "/v2/rerank", "/version", "/version?x=1"]
    hidden = [
        *(
            "/",
            "/invocations",
            "/tokenize",
            "/scale_elastic_ep",
            "/sleep",
            "/docs",
            "/v1x/other",
            "/versions",
        ),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/load_lora_adapter?x=/v1/other"),
        *("/v1/fault_tolerance/apply", "/invocations?/v1/other", "/x/v1/other", "/metrics/x"),
    ]
    assert await relayed(tailrace, api + hidden) == api


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ("*", ["/v1/a", "/v1/b", "/v1/load_lora_adapter", "/tokenize", "/a.b", "/axb"]),
        ("/tokenize", ["/tokenize"]),
        ("/a.b", ["/a.b"]),
        ("!/v1/b,/v1/*", ["/v1/a", "/v1/load_lora_adapter"]),
        (" /v1/a , /tokenize, ", ["/v1/a", "/tokenize"]),
        ("*,!/v1/*", ["/tokenize", "/a.b", "/axb"]),
    ],
)
async def test_routes_can_be_set(start, routes, expected):
    paths = ["/v1/a", "/v1/b", "/v1/load_lora_adapter", "/tokenize", "/a.b", "/axb"]
    assert await relayed(await start(ROUTES=routes), paths) == expected


async def test_a_hidden_route_gets_a_404_that_names_the_setting(tailrace):
    response = await tailrace.fetch(wire.post("/tokenize"))
    assert "TAILRACE_ROUTES" in await refusal_message(tailrace, response, 404, "route")


async def test_a_refused_head_request_gets_no_body(tailrace):
    client = await tailrace.connect()
    response = await client.ask(wire.request_head("HEAD", "/tokenize", [("Connection", "close")]))
    assert response.status == 404
    assert await client.is_closed_by_peer()


async def test_no_spelling_of_a_hidden_path_reaches_the_worker(tailrace, worker):
    worker.script = wire.response()
    spellings = [
        "/v1/../invocations",
        "/v1/./../invocations",
        "/v1/%2e%2e/invocations",
        "/v1/.%2E/invocations",
        "/v1/..%2finvocations",
        "/v1/%2E%2E%2Finvocations",
        "/v1/..",
        "/invocations/../v1/other",
        "/v1/./fault_tolerance/apply",
        "/v1/x/../fault_tolerance/apply",
        "/v1//fault_tolerance/apply",
        "/v1/%2ffault_tolerance/apply",
        "/v1/fault_tolerance%2Fapply",
        "/v1/%66ault_tolerance/apply",
        "//v1/load_lora_adapter",
        "//localhost/v1/other",
        "/v1%2fload_lora_adapter",
        "/v1/load_lora%5Fadapter",
        "/v1/load_lora_adapter/.",
        "/v1/load_lora_adapter//",
        "/v1/load_lora_adapter#x",
        # The `$` that ends a Starlette route also matches before a final newline.
        "/v1/load_lora_adapter%0A",
        "http://localhost/invocations",
        "http://localhost/v1/../invocations",
        "http://v1/invocations",
    ]
    statuses = {target: (await tailrace.fetch(wire.post(target))).status for target in spellings}
    assert {target: status for target, status in statuses.items() if status not in (400, 404)} == {}
    assert not worker.calls


async def test_the_unread_body_of_a_refused_request_is_never_taken_for_a_request(tailrace, worker):
    worker.script = wire.response()
    client = await tailrace.connect()
    request = wire.post("/tokenize", wire.get("/v1/inner")) + wire.get(headers=[("Connection", "close")])
    assert (await client.ask(request)).status == 404
    while not await client.is_closed_by_peer():
        pass
    assert not worker.saw(b"/v1/inner")
