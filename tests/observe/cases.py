"""For each finding, answers that have it alone, and look-alikes that have no finding."""

from proxy.observe.observer import Answer
from tests.observe import output_cases
from tests.observe.answers import *  # noqa: F403 - the tables are written in this vocabulary

# ruff: noqa: F405

GOOD = chat(SAY)
ERROR = {"message": PRIVATE, "type": "InternalServerError", "code": 500}
TOOLS = [{"type": "function"}]
COUNT = {"include_usage": True}
HUGE = b"data: " + b"x" * (16 * 1024 * 1024) + b"\n\n"
SECOND = delta("stop", 1, role="assistant", content="b")


PAGES = {
    "nginx": b"<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body>",
    "Apache": b'<!DOCTYPE HTML PUBLIC "-//IETF//DTD HTML 2.0//EN">\n<html><head>',
    "HAProxy": b"<html><body><h1>503 Service Unavailable</h1>\nNo server is available",
    "Cloudflare": b'<!DOCTYPE html>\n<!--[if lt IE 7]> <html class="no-js ie6 oldie"> <![endif]-->',
    "Varnish": b'\n<?xml version="1.0" encoding="utf-8"?>\n<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0',
    "IIS": b'\xef\xbb\xbf<HTML lang="en"><HEAD>',
}


def function(step, **keys):
    item = typed("function_call", **{"id": "f", "name": "f", "call_id": "a", "arguments": "{}", **keys})
    return typed(f"response.output_item.{step}", item=item)


def part(index):
    return typed("response.content_part.added", item_id="m", content_index=index)


def opened_with(message):
    return stream(
        typed("message_start", message=message), messages().body.removeprefix(sse(START)), route=MESSAGES
    )


def closing(*events):
    return typed("response.completed", response={"output": [event["item"] for event in events]})


def tool_block(arguments, kind="tool_use", name="f", call_id="a"):
    return (
        typed("content_block_start", index=0, content_block=typed(kind, id=call_id, name=name)),
        typed("content_block_delta", index=0, delta=typed("input_json_delta", partial_json=arguments)),
        BLOCK_STOP,
    )


FIRES = {
    "stream_mode_mismatch": [
        *(plain(reply(), stream=spelling) for spelling in (True, "true", 1)),
        plain(reply()).but(query="stream=true"),
        GOOD.but(request={}),
    ],
    "compressed_stream": [stream(b"\x1f\x8b").but(answer=Answer(200, True, compressed=True))],
    "data_prefix_missing": [chat(SAY, dumps(SAY) + b"\n"), stream(b'[{\n"a": 1}]\n', route="/other")],
    "bad_event": [
        *(chat(SAY, b"data: %b\n\n" % data) for data in (b"{", b'{"a": "\xff"}', b"7", b'{"choices": 1}')),
        chat(SAY, delta(content=7)),
        stream(b"data: cut", route="/other"),
        responses(ITEM, ITEM_TEXT | {"delta": 7}),
        messages(b"data: <html>\n\n"),
        plain(b"<html>"),
        *(
            plain(body, route)
            for body in (b"", b"\n", {"hello": 1})
            for route in (CHAT, TEXT, RESPONSES, MESSAGES)
        ),
    ],
    "empty_data": [
        chat(SAY, block + b"\n\n") for block in (b"data:", b"data", b"event: ping", b"id: 1", b"retry: 5")
    ],
    "event_too_large": [stream(ROLE, HUGE, DONE, stream_options=COUNT)],
    "data_after_end": [
        stream(GOOD.body, usage()),
        stream(GOOD.body, DONE),
        stream(CREATED, COMPLETED, DONE, DONE, route=RESPONSES),
        stream(messages().body, BLOCK, route=MESSAGES),
    ],
    "inband_error": [
        *(stream(ROLE, e, DONE) for e in ({"error": ERROR}, {"error": PRIVATE}, {"object": "error"})),
        *(stream(ROLE, e) for e in (b"event: error\ndata: oops\n\n", b"error: {}\n\n")),
        stream(START, typed("error", message=PRIVATE), route=MESSAGES),
        responses(end=typed("response.failed", response={"error": ERROR})),
        plain({"error": ERROR}),
        *(
            stream(e, DONE, route="/v1/audio/transcriptions")
            for e in ({"error": ERROR}, b"event: error\ndata: oops\n\n")
        ),
    ],
    "engine_abort": [
        chat(finish="abort"),
        chat(SAY, finish="error"),
        plain(reply("abort")),
        messages(BLOCK, BLOCK_TEXT, BLOCK_STOP, reason=None, **output_cases.JSON[1]),
        messages(*tool_block("{"), reason=None),
        stream(START, typed("message_stop"), route=MESSAGES),
        plain(OPENING | {"content": [typed("text", text=PRIVATE)]}, MESSAGES),
        output_cases.closed_as("cancelled", ITEM, ITEM_TEXT, **output_cases.JSON[2]),
        stream(CREATED, typed("response.cancelled", response={"status": "cancelled"}), route=RESPONSES),
        plain({"status": "cancelled", "output": []}, RESPONSES),
    ],
    "proxy_error_page": [plain(page, status=502 + n % 3) for n, page in enumerate(PAGES.values())],
    "field_missing": [
        *(opened_with({key: OPENING[key] for key in OPENING if key != lost}) for lost in OPENING),
        opened_with(OPENING | {"role": None}),
        opened_with(None),
    ],
    "tool_id_duplicate": [
        calling(call(), call(index=1)),
        plain(reply("tool_calls", tool_calls=[call(index=None)] * 2)),
        messages(*tool_block("{}") * 2, reason="tool_use"),
        plain(
            typed("message", content=[typed("tool_use", id="a", name="f")] * 2, stop_reason="tool_use"),
            MESSAGES,
        ),
        responses(function("added"), function("added", id="g")),
        responses(*[function("added"), function("done")] * 2),
        plain(
            {"status": "completed", "output": [function("done", id=id_)["item"] for id_ in "fg"]}, RESPONSES
        ),
    ],
    "finish_missing": [
        *(stream(*events) for events in ([], [DONE], [ROLE, SAY], [ROLE, SAY, DONE])),
        chat(SAY, finish=""),
        chat(SAY, delta(index=1, content="b"), n=2),
        stream(CREATED, ITEM, route=RESPONSES),
        stream(START, BLOCK, route=MESSAGES),
        plain(reply(None)),
    ],
    "choice_missing": [
        chat(SAY, n="2"),
        completion(text("a", "stop"), prompt=["a", "b"]),
        completion(text("a", "stop"), prompt=[[1], [2]]),
        plain(reply(), n=2),
    ],
    "done_missing": [stream(ROLE, SAY, STOP), stream(text("a", "stop"), route=TEXT)],
    "finish_duplicate": [chat(SAY, STOP, SAY), chat(SAY, STOP, finish="length")],
    "finish_unknown": [chat(SAY, finish=PRIVATE), plain(reply("eos"))],
    "choice_index": [
        *(chat(delta(index=index, content="a")) for index in (-1, 0.5, "0", True)),
        chat(SAY, SECOND),
        plain(reply(index=-1)),
    ],
    "id_changed": [chat(SAY | {"id": PRIVATE})],
    "role_missing": [stream(SAY, STOP, DONE), plain(reply(role=None))],
    "empty_output": [chat(), completion(text("", "stop")), plain(reply(content=None))],
    "usage_missing": [chat(SAY, stream_options=COUNT)],
    "usage_inconsistent": [
        chat(SAY, usage(total=4)),
        chat(SAY, usage(prompt_tokens_details={"cached_tokens": 4})),
        chat(SAY, usage(made=0)),
        chat(SAY, usage(given=0)),
        opened_with(OPENING | {"usage": {"input_tokens": 0}}),
        responses(
            end=typed("response.completed", response={"usage": {"input_tokens": 0, "output_tokens": 2}})
        ),
        chat(*[SAY | {"usage": {"completion_tokens": 0}}] * 3),
        plain(reply() | {"usage": usage(total=4)["usage"]}),
    ],
    "echo_missing": [
        completion(text("other", "stop"), echo=True),
        completion(text("", "length"), echo=True, max_tokens=0),
        plain(text("other", "stop"), TEXT, echo="true"),
    ],
    "logprobs_missing": [
        chat(SAY, logprobs=True),
        completion(text("a", "stop"), logprobs=0),
        plain(reply(), logprobs=True),
    ],
    "stop_leaked": [
        chat(SAY, stop=PRIVATE),
        chat(*(delta(content=letter) for letter in "xxENDx"), stop=["zz", "END"]),
        completion(text(PRIVATE), text("END", "stop"), echo=True, stop="END"),
        plain(reply(), stop=[PRIVATE]),
    ],
    "tool_header_missing": [
        calling(call(call_id=None)),
        calling(call(name="")),
        responses(function("added"), function("done", name="")),
        messages(*tool_block("{}", name=""), reason="tool_use"),
        calling(call(index=None), call(call_id="b", index=None)),
        plain(reply("tool_calls", tool_calls=[call(call_id="")])),
    ],
    "tool_index_reused": [calling(call(), call(call_id="b"))],
    "tool_args_invalid": [
        calling(call(PRIVATE)),
        responses(function("added"), function("done", arguments="{")),
        messages(*tool_block("{"), reason="tool_use"),
        plain(reply("tool_calls", tool_calls=[call("{")])),
    ],
    "tool_finish_mismatch": [
        chat(SAY, finish="tool_calls"),
        calling(call(), finish="stop"),
        plain(reply("tool_calls")),
    ],
    "tool_markup_leaked": [
        *(chat(delta(content=markup), tools=TOOLS) for markup in ("[TOOL_CALLS]", "<|python_tag|>")),
        chat(delta(content="<tool"), delta(content="_call>"), tools=TOOLS),
        plain(reply(content="<tool_call>"), tools=TOOLS),
    ],
    "event_order": [
        stream(ITEM, COMPLETED, route=RESPONSES),
        responses(ITEM_TEXT),
        responses(ITEM, ITEM_TEXT | {"type": "response.reasoning_text.delta"}),
        responses(ITEM | {"sequence_number": 1}, ITEM_TEXT | {"sequence_number": 1}),
        stream(messages().body.removeprefix(sse(START)), route=MESSAGES),
        messages(BLOCK, BLOCK_STOP, BLOCK_TEXT),
        messages(BLOCK, tool_block("{}")[1]),
        messages(START),
        responses(CREATED),
        responses(ITEM, part(1)),
        responses(ITEM, part(0), part(0)),
    ],
    "final_mismatch": [
        responses(ITEM, ITEM_TEXT, typed("response.output_text.done", item_id="m", text="other")),
        responses(function("added"), function("done", call_id="b")),
        responses(function("added"), function("done", call_id="b", id="g")),
        responses(function("added"), end=closing(function("done", call_id="b", id="g"))),
    ],
    "http10_hop": [GOOD.but(answer=Answer(200, True, http10_peer=True))],
}

LOOK_ALIKES = {
    "stream_mode_mismatch": [
        plain({"error": ERROR}, status=400, stream=True),
        plain(b"", status=307, stream=True),
        plain(reply(), stream="false"),
        GOOD.but(request=None),
    ],
    "compressed_stream": [plain(b"\x1f\x8b").but(answer=Answer(200, False, compressed=True))],
    "data_prefix_missing": [
        chat(SAY, b': {"a": 1}\n\n', b"[note]: x\n\n", b"event: message\nid: 1\nretry: 5\n", SAY)
    ],
    "bad_event": [
        stream(ROLE, SAY, STOP, b"data:[DONE]"),
        stream(b"\xef\xbb\xbf", GOOD.body),
        chat(delta(content=[typed("text", text="a")])),
        chat(delta(content="NaN", logprobs={"content": [float("nan"), float("-inf")]}), logprobs=True),
        chat(b'data: {"choices":\ndata: [{"delta": {"content": "\\ud83d"}}], "new": [1]}\n\n'),
        chat(SAY, b"event: progress\ndata: half\n\n"),
        responses(typed("response.new", delta={}, item=1)),
        messages(typed("new", index="a")),
        stream(b"data: text\n\n", route="/other"),
        chat(delta(content="a", logprobs=[float("-inf")] * 50_000)),
    ],
    "empty_data": [chat(SAY, b":\n\n", b": ping\n\n", b"\n\n")],
    "event_too_large": [chat(delta(content="x" * (15 * 1024 * 1024)))],
    "data_after_end": [
        stream(GOOD.body, b": bye\n\n"),
        stream(responses().body, DONE, route=RESPONSES),
        stream(messages().body, DONE, route=MESSAGES),
    ],
    "inband_error": [chat(delta(content='{"error": 1}\nerror: x') | {"error": None})],
    "engine_abort": [
        messages(typed("message_delta", delta={"stop_reason": None})),
        responses(end=typed("response.completed", response={"status": "cancelled", "background": True})),
        plain({"status": "cancelled", "output": []}, RESPONSES, background=True),
    ],
    "proxy_error_page": [
        *(plain(PAGES["nginx"], status=status) for status in (404, 413, 500)),
        plain({"error": {"message": PAGES["nginx"].decode()}}, status=502),
        plain(b'<?xml version="1.0"?><Error><Code>SlowDown</Code></Error>', status=503),
        plain(b"Service Unavailable", status=503),
    ],
    "field_missing": [opened_with(OPENING | {"id": None, "model": None, "usage": {}})],
    "tool_id_duplicate": [
        calling(call("{"), call("}")),
        calling(*(call(call_id="a" * 500 + str(index), index=index) for index in (0, 1))),
        plain(chunk(*(reply("tool_calls", at, tool_calls=[call()])["choices"][0] for at in (0, 1))), n=2),
        messages(*tool_block("{}"), *tool_block("{}", call_id="b"), reason="tool_use"),
        responses(function("added"), function("added"), function("done"), end=closing(function("done"))),
        responses(end=closing(function("done"), {"item": typed("function_call_output", call_id="a")})),
    ],
    "finish_missing": [responses(end=typed("response.incomplete")), stream({"a": 1}, route="/other")],
    "choice_missing": [chat(SAY, SECOND, n=2), completion(text("a", "stop"), prompt=[1, 2, 3])],
    "done_missing": [responses(), messages(), plain(reply())],
    "finish_duplicate": [chat(SAY, STOP), stream(ROLE, SAY, STOP, usage() | delta(content=""), DONE)],
    "finish_unknown": [
        chat(delta("", content="a"), finish=reason)
        for reason in ("length", "function_call", "content_filter")
    ]
    + [chat(SAY, finish="repetition", ignore_eos=True)],
    "choice_index": [chat(chunk({"delta": {"content": "a"}})), chat(SAY, SECOND).but(request=None)],
    "id_changed": [stream(chunk(id=""), ROLE, SAY | {"id": ""}, STOP, DONE)],
    "role_missing": [
        stream(SAY, delta("stop", role="assistant"), DONE),
        stream(delta("content_filter"), DONE),
        plain(chunk({"index": 0, "finish_reason": "content_filter"})),
    ],
    "empty_output": [
        *(
            chat(delta(**{key: "a"})).but(request={"stream": 1, "stop": "x"})
            for key in ("reasoning", "reasoning_content")
        ),
        chat(delta(refusal="a")),
        chat(delta(audio={"data": "AA=="})),
        chat(stop="x"),
        chat(finish="length"),
        chat().but(request=None),
    ],
    "usage_missing": [stream(ROLE, SAY, usage() | STOP, DONE, stream_options=COUNT)],
    "usage_inconsistent": [
        chat(SAY, usage(total=50)),
        chat(usage(0, 0, 0), finish="length"),
        opened_with(OPENING | {"usage": {"input_tokens": 0, "cache_read_input_tokens": 9}}),
        chat(SAY, usage(made=0), usage(made=90, total=93)),
        completion(text(PRIVATE, "length"), usage(made=0), echo=True),
        chat(SAY, usage(made=float("nan"))),
        responses(
            function("added", caller=typed("program")),
            typed("response.function_call_arguments.delta", item_id="f", delta="{}"),
            end=typed("response.completed", response={"usage": {"output_tokens": 0}}),
        ),
    ],
    "echo_missing": [
        completion(text(PRIVATE[:2]), text(PRIVATE[2:] + "!", "stop"), echo=True),
        completion(text("a" * 256 + "c", "stop"), echo=True, prompt="a" * 256 + "b"),
        completion(*(text(t, "stop", i) for i, t in enumerate("aabb")), echo=True, prompt=["a", "b"], n=2),
        completion(text("a", "stop"), echo=True, prompt=[1, 2]),
        completion(text("a", "stop"), echo=True, truncate_prompt_tokens=1),
    ],
    "logprobs_missing": [
        chat(SAY, logprobs=False),
        chat(finish="length", logprobs=True),
        completion(text("a", logprobs={"token_logprobs": [-1]}), text("b", "stop"), logprobs=0),
    ],
    "stop_leaked": [
        chat(SAY, stop=PRIVATE, include_stop_str_in_output=True),
        chat(SAY, stop=""),
        chat(delta(reasoning="END"), stop="END"),
        calling(call('{"a": "END"}'), stop="END"),
        completion(text(PRIVATE + "!", "stop"), echo=True, stop=PRIVATE),
        chat(delta(content="a"), SECOND, n=2, stop="ab"),
    ],
    "tool_header_missing": [calling(call("", name=None), call("{}", call_id=None))],
    "tool_index_reused": [
        calling(call("{"), call("}"), call(call_id="b", index=1)),
        plain(reply("tool_calls", tool_calls=[call(), call(call_id="b")])),
    ],
    "tool_args_invalid": [
        calling(call("")),
        calling(call("{"), finish="length"),
        calling(call("x" * (1024 * 1024 + 1))),
        calling(call(""), *(call(letter, None, None) for letter in '{"a": [1, 22]}')),
        messages(*tool_block("{"), reason="max_tokens"),
        responses(function("done", arguments="{"), end=typed("response.incomplete")),
    ],
    "tool_finish_mismatch": [
        calling(call(), finish="stop", tool_choice=choice) for choice in ("required", typed("function"))
    ],
    "tool_markup_leaked": [
        chat(delta(content="<tool_call>")),
        chat(delta(content="<tool_call>"), finish="length", tools=TOOLS),
        chat(delta(content="<tool_call>"), tools=TOOLS, tool_choice="none"),
        chat(delta(content="<tool_call>", tool_calls=[call()]), finish="tool_calls", tools=TOOLS),
    ],
    "event_order": [
        stream(typed("ping"), messages(BLOCK, typed("ping"), BLOCK_TEXT).body, route=MESSAGES),
        messages(*tool_block("{}", "server_tool_use")),
        responses(ITEM | {"output_index": 4}, ITEM_TEXT | {"output_index": -1}),
        responses(ITEM, ITEM | {"type": "response.output_item.updated"}, ITEM_TEXT),
        responses(ITEM, part(0), part(None), part(2), ITEM, part(0)),
    ],
    "final_mismatch": [
        responses(ITEM, *[ITEM_TEXT, typed("response.output_text.done", item_id="m", text=PRIVATE)] * 2),
        responses(ITEM, ITEM_TEXT, end=closing({"item": typed("message", id="other")})),
        responses(
            function("added"), end=closing(function("done", id="g"), function("done", id="h", call_id="b"))
        ),
    ],
    "http10_hop": [plain(reply()).but(answer=Answer(200, False, http10_peer=True))],
}

for table, more in ((FIRES, output_cases.FIRES), (LOOK_ALIKES, output_cases.LOOK_ALIKES)):
    for name, cases in more.items():
        table.setdefault(name, []).extend(cases)

SMALL = [c for table in (FIRES, LOOK_ALIKES) for cases in table.values() for c in cases if len(c.body) < 4096]
