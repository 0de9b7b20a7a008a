"""Cases for the rules about what an answer says. Each is written once, and built in every dialect."""

import re

from tests.observe.answers import *  # noqa: F403 - the tables are written in this vocabulary

# ruff: noqa: F405

CHAT_REASONS = {"stop": "stop", "limit": "length", "call": "tool_calls"}
MESSAGES_REASONS = {"stop": "end_turn", "limit": "max_tokens", "call": "tool_use"}


def pieces(whole):
    size = max(3, len(whole) // 6)
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def in_chat(said, thought, called, end, refusal, request):
    calls = [call(called[1], name=called[0])] if called else []
    events = [delta(reasoning=piece) for piece in pieces(thought)] + [delta(content=p) for p in pieces(said)]
    events += [delta(tool_calls=[one]) for one in calls] + [delta(refusal="No")] * refusal
    whole = reply(
        CHAT_REASONS[end], content=said, reasoning_content=thought, tool_calls=calls, refusal="No" * refusal
    )
    return [chat(*events, finish=CHAT_REASONS[end], **request), plain(whole, **request)]


def in_messages(said, thought, called, end, refusal, request):
    events, blocks = [], []
    for kind, whole in (("thinking", thought), ("text", said)):
        if whole:
            deltas = [typed(f"{kind}_delta", **{kind: piece}) for piece in pieces(whole)]
            events += [typed("content_block_start", index=0, content_block=typed(kind))]
            events += [*(typed("content_block_delta", index=0, delta=one) for one in deltas), BLOCK_STOP]
            blocks.append(typed(kind, **{kind: whole}))
    if called:
        block = typed("tool_use", id="a", name=called[0], input={})
        arguments = typed(
            "content_block_delta", index=0, delta=typed("input_json_delta", partial_json=called[1])
        )
        events += [typed("content_block_start", index=0, content_block=block), arguments, BLOCK_STOP]
        blocks.append(block | {"input": json.loads(called[1])})
    reason = "refusal" if refusal else MESSAGES_REASONS[end]
    whole = typed("message", content=blocks, stop_reason=reason)
    return [messages(*events, reason=reason, **request), plain(whole, MESSAGES, **request)]


def in_responses(said, thought, called, end, refusal, request):
    events, items = [], []
    for kind, name, whole in (("reasoning", "reasoning_text", thought), ("message", "output_text", said)):
        if whole:
            events.append(typed("response.output_item.added", item=typed(kind, id=kind)))
            events += [typed(f"response.{name}.delta", item_id=kind, delta=piece) for piece in pieces(whole)]
            items.append(typed(kind, id=kind, content=[typed(name, text=whole)]))
    if refusal:
        items.append(typed("message", id="no", content=[typed("refusal", refusal="No")]))
    if called:
        items.append(typed("function_call", id="f", call_id="a", name=called[0], arguments=called[1]))
        events += [typed(f"response.output_item.{step}", item=items[-1]) for step in ("added", "done")]
    whole = {"status": "incomplete" if end == "limit" else "completed", "output": items}
    last = typed(f"response.{whole['status']}", response=whole)
    return [responses(*events, end=last, **request), plain(whole, RESPONSES, **request)]


def in_completions(said, thought, called, end, refusal, request):
    if thought or called or refusal or "tools" in request:
        return []
    events = [*map(text, pieces(said)), text("", CHAT_REASONS[end])]
    return [completion(*events, **request), plain(text(said, CHAT_REASONS[end]), TEXT, **request)]


def everywhere(said="", thought="", called=None, end="stop", refusal=False, asks=(), **request):
    """`asks` holds the chat, Messages and Responses forms of the request's fields."""
    chats, anthropics, openais = asks or ({}, {}, {})
    forms = ((in_chat, chats), (in_completions, chats), (in_messages, anthropics), (in_responses, openais))
    return [
        case for build, own in forms for case in build(said, thought, called, end, refusal, request | own)
    ]


def tools(*choices, more=(), schema=None):
    listed = (
        typed("function", function={"name": "f", "parameters": schema}),
        {"name": "f", "input_schema": schema or {}},
        typed("function", name="f", parameters=schema),
    )
    choices = choices or (None,) * 3
    return [
        {"tools": [tool, *more], "tool_choice": choice} for tool, choice in zip(listed, choices, strict=True)
    ]


def formats(schema):
    return (
        {"response_format": typed("json_schema", json_schema={"name": "s", "schema": schema})},
        {"output_config": {"format": typed("json_schema", schema=schema)}},
        {"text": {"format": typed("json_schema", name="s", schema=schema)}},
    )


def both(first, second):
    return [one | other for one, other in zip(first, second, strict=True)]


JSON = (
    {"response_format": typed("json_object")},
    {"output_config": {"format": typed("json_schema")}},
    {"text": {"format": typed("json_schema")}},
)
STOPS = ({"stop": "END"}, {"stop_sequences": ["END"]}, {"stop": ["END"]})
REQUIRED = tools("required", typed("any"), "required")
NAMED = tools(typed("function", function={"name": "f"}), typed("tool", name="f"), typed("function", name="f"))
AUTO = tools(
    typed("allowed_tools", allowed_tools={"mode": "auto"}), typed("auto"), typed("allowed_tools", mode="auto")
)
NONE = tools("none", typed("none"), "none")
CALL = ("f", "{}")
UNIT = "".join(f"{number:03}," for number in range(64))
MARKUP = [
    "<tool_call>",
    "<function=f>",
    "[TOOL_CALLS]",
    "<\uff5cDSML\uff5cinvoke",
    "commentary to=functions.f",
    "<\uff5c\uff5cDSML\uff5c\uff5ctool_calls>",
    "<|function_call|>",
    "function call<|role_sep|>",
    'call:f{port:<|"|>Brest<|"|>}',
    '{"name": "f"}</tool_call>',
    "f<arg_key>port</arg_key>",
    "]<]minimax[>[<invoke",
    '<steptml:invoke name="f">',
    "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary",
]
TURN_CHANGES = [
    "<|im_end|>\n<|im_start|>user",
    "<|endoftext|><|im_start|>system",
    "<|eot_id|><|start_header_id|>assistant",
    "<|eot|><|header_start|>user",
    "<end_of_turn>\n<start_of_turn>model",
    "<turn|>\n<|turn>user",
    "<|end|>\n<|user|>",
    "</s><s>[INST]",
    "<\uff5cend\u2581of\u2581sentence\uff5c><\uff5cUser\uff5c>",
    "<|end|><|start|>user",
    "<|return|><|start|>assistant",
    "<|endoftext|><|assistant|>",
    "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER_TOKEN|>",
    "<|end_of_text|>\n<|start_of_role|>user",
]
CHATML = TURN_CHANGES[0]
PORT = typed("object", properties={"port": typed("string", enum=["Brest"])}, required=["port"])
NOT_A_PORT = [f'{{"port": "{PRIVATE}"}}', '{"port": 7}', "{}"]
LIMITS = ({"max_completion_tokens": 2}, {"max_tokens": 2}, {"max_output_tokens": 2})
SPLIT_EMOJI = b"".join(
    b'data: {"choices": [{"delta": {"content": "\\u%b"}}]}\n\n' % half for half in (b"d83c", b"df0a") * 2
)

FAILURE = typed("error", error=typed("api_error"))
ADDED_TOOLS = [
    {"messages": [{"role": "developer", "tools": [typed("function", function={"name": "g"})]}]},
    {"messages": [{"role": "user", "content": [typed("tool_addition", tool={"definition": {"name": "g"}})]}]},
    {"input": [typed("additional_tools", tools=[typed("function", name="g")])]},
]


def closed_as(status, *events, **request):
    """vLLM closes an aborted answer with `response.completed`, and so did its older versions a cut one."""
    return responses(*events, end=typed("response.completed", response={"status": status}), **request)


def escaped(case):
    """The case with its request as Python, Go, .NET and PHP write it."""
    python = json.dumps(case.request)
    go = python.replace("<", "\\u003c").replace(">", "\\u003e")
    dotnet = re.sub(r"\\u\w{4}", lambda escape: "\\u" + escape[0][2:].upper(), go).replace('\\"', "\\u0022")
    return [case.but(request=form.encode()) for form in (python, go, dotnet, python.replace("/", "\\/"))]


def counted(made):
    """An answer of reasoning alone in each dialect, with its usage."""
    spent = {"input_tokens": 3, "output_tokens": made}
    thought = typed("reasoning", id="r", summary=[typed("summary_text", text=PRIVATE)])
    blocks = [typed("thinking", thinking=PRIVATE)]
    count = usage(made=made, total=9)
    return [
        stream(ROLE, delta(reasoning=PRIVATE), STOP, count, DONE, **LIMITS[0]),
        plain(count | reply(content=None, reasoning=PRIVATE), **LIMITS[0]),
        plain(typed("message", content=blocks, stop_reason="end_turn", usage=spent), MESSAGES, **LIMITS[1]),
        plain({"status": "completed", "output": [thought], "usage": spent}, RESPONSES, **LIMITS[2]),
        plain({"status": "completed", "output": [thought], "usage": spent} | LIMITS[2], RESPONSES),
    ]


def vectors(*embeddings):
    return plain({"data": [{"embedding": one} for one in embeddings]}, "/v1/embeddings")


FIRES = {
    "output_loop": [
        *everywhere(PRIVATE + "!" * 256, end="limit"),
        *everywhere(thought="\U0001f30a? " * 90 + "\ufffd", end="limit"),
        *everywhere(UNIT[5:] + UNIT * 7 + UNIT[:5], end="limit"),
        chat(SAY, finish="repetition"),
        chat(delta(content="!" * 300), finish="content_filter"),
        closed_as("incomplete", ITEM, ITEM_TEXT | {"delta": "!" * 300}),
        chat(delta(content="!" * 300), finish="length").but(request=None),
    ],
    "text_garbled": [
        *everywhere(f"\ufffd{PRIVATE}\ufffd a \ufffd"),
        *everywhere("An\u0120old\u0120mill\u0120\u00e9"),
        chat(*(delta(content=letter) for letter in "a\u0120b\u0120c\u0120d")),
        responses(ITEM, *(ITEM_TEXT | {"delta": piece} for piece in ("a\u0120b\u0120c\u0120", "", "d"))),
    ],
    "reasoning_only": [*everywhere(thought=PRIVATE), *everywhere("\n\n", PRIVATE), *counted(1)],
    "template_token_leaked": [
        *(case for change in TURN_CHANGES for case in everywhere(f"{PRIVATE}{change}\nMore?")[:3]),
        *everywhere(CHATML, end="limit", skip_special_tokens=True),
        *everywhere(CHATML, user="<s>Old</s> <think>"),
    ],
    "schema_mismatch": [
        *(
            case
            for wrong in NOT_A_PORT
            for case in everywhere(called=("f", wrong), end="call", asks=tools(schema=PORT))
            + everywhere(wrong, asks=formats(PORT))
        ),
        *everywhere(called=("f", "{}"), end="call", asks=tools(schema=PORT, more=[typed("web_search")])),
        *(chat(delta(content="{}"), structured_outputs={"json": form}) for form in (PORT, json.dumps(PORT))),
        in_messages("{}", "", None, "stop", False, {"output_format": typed("json_schema", schema=PORT)})[0],
        messages(
            typed(
                "content_block_start", index=0, content_block=typed("tool_use", id="a", name="f", input={})
            ),
            BLOCK_STOP,
            reason="tool_use",
            **tools(schema=PORT)[1],
        ),
    ],
    "reasoning_leaked": [*everywhere(f"{PRIVATE}</think>Yes"), *everywhere("</think><think>", "<think>")],
    "json_invalid": [
        *everywhere('Sure. {"a": 1}', asks=JSON),
        *everywhere('```json\n{"a": 1}\n```', asks=JSON),
        chat(SAY, structured_outputs={"json": {"type": "object"}}),
    ],
    "vector_invalid": [
        vectors([0.5], [None, None]),
        vectors([float("nan")]),
        vectors([None]).but(route=None),
        plain(json.dumps({"data": [{"embedding": [None]}]}, indent=4).encode(), "/v1/embeddings"),
    ],
    "tool_unknown": [
        *everywhere(called=(PRIVATE, "{}"), end="call", asks=tools()),
        *everywhere(called=(PRIVATE, "{}"), end="limit", asks=tools()),
        *everywhere(called=(PRIVATE, "{}"), end="call", asks=tools(), user='The "tools" are'),
        calling(call(name="g"), tools=[typed("function", function={"name": "tools"})]),
    ],
    "tool_choice_ignored": [*everywhere(PRIVATE, asks=REQUIRED), *everywhere(PRIVATE, asks=NAMED)],
    "tool_args_invalid": [
        *everywhere(called=("f", '"{}"'), end="call"),
        *everywhere(called=("f", "[1]"), end="call"),
        calling(call({"a": 1})),
        *(case for odd in ([], [1], {}) for case in in_chat("", "", ("f", odd), "call", False, {})),
        *in_responses("", "", ("f", [1]), "call", False, {}),
    ],
    "tool_finish_mismatch": [
        *in_messages("", "", CALL, "stop", False, {}),
        *in_messages("a", "", None, "call", False, {}),
        *in_messages("", "", CALL, "stop", False, AUTO[1]),
        *in_chat("", "", CALL, "stop", False, AUTO[0]),
    ],
    "tool_markup_leaked": [
        *(case for markup in MARKUP for case in everywhere(f"Let me look. {markup}", asks=tools())),
        *everywhere("Done.", "<tool_call>", asks=tools()),
        *everywhere("<tool_call>", asks=tools(), user="What is [TOOL_CALLS]?"),
        responses(
            ITEM,
            ITEM_TEXT | {"delta": "<tool_call>"},
            end=typed(
                "response.completed", response={"output": [typed("function_call", call_id="a", name="f")]}
            ),
            **tools()[2],
        ),
        *everywhere(f"{UNIT[:-4]}<tool_call>" + "".join(map(str, range(2000))), asks=tools()),
    ],
}

LOOK_ALIKES = {
    "output_loop": [
        *everywhere("!" * 300),
        *everywhere("!" * 300, end="limit", ignore_eos=True),
        *everywhere(PRIVATE + "!" * 255, end="limit"),
        *everywhere(UNIT * 7 + UNIT[:-1], end="limit"),
        *everywhere(f"{UNIT}." * 9, end="limit"),
        *everywhere("-" * 300 + "\nDone", end="limit"),
        *everywhere("Done", "Hm. " * 100, end="limit"),
        *everywhere("!" * 300, called=CALL, end="limit"),
        *everywhere("".join(f"| {row} | 0 | 0 |\n" for row in range(60)), end="limit"),
        completion(text("!" * 300), text("!", "length"), echo=True, prompt="!" * 300),
    ],
    "text_garbled": [
        *everywhere("a\ufffd b\ufffd"),
        *everywhere("\ufffd\ufffd\ufffd", user="\ufffd"),
        *everywhere("a\u0120b\u0120c\u0120d", user="\u0120"),
        *everywhere("\u0120gantija, \u0120urdan u \u0120nien \u0120did"),
        chat(delta(content="\ufffd" * 3)).but(
            request=json.dumps({"stream": True, "user": "\ufffd"}).encode()
        ),
        chat(delta(content="\ufffd" * 3)).but(request=None),
        chat(delta(content="a", logprobs={"content": [{"token": "a\u0120b\ufffd", "logprob": 0}] * 3})),
        chat(SPLIT_EMOJI),
    ],
    "reasoning_only": [
        *everywhere(thought=PRIVATE, end="limit"),
        *everywhere(thought=PRIVATE, asks=STOPS),
        *everywhere(thought=PRIVATE, refusal=True),
        *everywhere(thought=PRIVATE, called=CALL, end="call"),
        *everywhere("Yes", PRIVATE),
        *counted(2),
    ],
    "template_token_leaked": [
        *everywhere("Close with <|im_end|>, and open with <|im_start|>user"),
        *everywhere("<|im_start|>user\nHi<|im_end|>\n<|im_start|>"),
        *everywhere("Hm<|end|><|start|>assistant<|channel|>final"),
        *everywhere("Yes", CHATML),
        *everywhere(CHATML, user="What is <|im_start|>?"),
        *everywhere(CHATML, ignore_eos=True),
        *everywhere(CHATML, skip_special_tokens="false"),
        *(one for change in TURN_CHANGES for one in escaped(chat(delta(content=change), user=change))),
        completion(text(PRIVATE + CHATML, "stop"), echo=True),
        completion(text(CHATML, "stop"), prompt=[1, 2]),
        chat(delta(content=CHATML)).but(request=None),
        chat(delta(content=CHATML), user="<|" * 100_000),
    ],
    "schema_mismatch": [
        *everywhere(called=("f", '{"port": "Brest", "more": 1}'), end="call", asks=tools(schema=PORT)),
        *everywhere('{"port": "Brest"}', asks=formats(PORT)),
        *everywhere(called=("f", "{}"), end="limit", asks=tools(schema=PORT)),
        *everywhere("{}", end="limit", asks=formats(PORT)),
        *everywhere("{}", called=CALL, end="call", asks=formats(PORT)),
        *everywhere(called=("g", "{}"), end="call", asks=tools(schema=PORT, more=[{"name": "g"}])),
        *everywhere(called=CALL, end="call", asks=tools(schema=PORT, more=[{"name": "f"}])),
        *everywhere(called=CALL, end="call", asks=tools(schema=PORT | {"title": "x" * 2**18})),
        calling(call(""), **tools(schema=PORT)[0]),
        responses(
            typed(
                "response.output_item.done",
                item=typed("function_call", call_id="a", name="f", namespace="n", arguments="{}"),
            ),
            **tools(schema=PORT, more=[typed("namespace", name="n")])[2],
        ),
    ],
    "reasoning_leaked": [
        *everywhere("<think>Hm</think>Yes</think>"),
        *everywhere("Hm</think>Yes", user="What does </think> mean?"),
        *everywhere("Yes", "Hm</think>"),
        *(completion(text("Hm</think>Yes", "stop"), prompt=ids) for ids in ([1, 2], [[1, 2]])),
        completion(text("Hm</think>Yes", "stop"), prompt=None, prompt_embeds="AAAA"),
        chat(delta(content="</think>")).but(request=b'{"stream": true, "prompt": "\\u003cthink\\u003e"}'),
    ],
    "json_invalid": [
        *everywhere(' {"a": [1, "\u6c34"]}\n', PRIVATE, asks=JSON),
        *everywhere('{"a"', end="limit", asks=JSON),
        *everywhere("I cannot", refusal=True, asks=JSON),
        *everywhere("I will look", called=CALL, end="call", asks=JSON),
        *everywhere('{"a"', asks=both(JSON, STOPS)),
        *everywhere(PRIVATE, response_format=typed("text"), text={"verbosity": "low"}),
        chat(delta(content="x" * (2**20 + 1)), **JSON[0]),
        closed_as("incomplete", ITEM, ITEM_TEXT, **JSON[2]),
        closed_as("cancelled", ITEM, ITEM_TEXT, background=True, **JSON[2]),
        chat(delta(content=[typed("reasoning", text="Hm"), typed("text", text="{}")]), **JSON[0]),
        chat(delta(content="1}"), continue_final_message=True, **JSON[0]),
    ],
    "vector_invalid": [vectors([0.5, 1]), vectors("NaN/AAA="), vectors([]), vectors(None)],
    "tool_unknown": [
        *everywhere(called=CALL, end="call", asks=tools()),
        *everywhere(called=("g", "{}"), end="call"),
        *(
            case
            for other in (
                typed("web_search", name="s"),
                typed("custom", name="c"),
                typed("namespace", name="n"),
            )
            for case in everywhere(called=("g", "{}"), end="call", asks=tools(more=[other]))
        ),
        calling(call("", name="ti"), call(name="de"), tools=[typed("function", function={"name": "tide"})]),
        calling(call(""), call(), **tools()[0]),
        calling(call("", name="ti"), finish="length", tools=[typed("function", function={"name": "tide"})]),
        *everywhere(called=("g", "{}"), end="call", asks=both(tools(), ADDED_TOOLS)),
    ],
    "tool_choice_ignored": [
        *everywhere(called=CALL, end="call", asks=REQUIRED),
        *everywhere(PRIVATE, end="limit", asks=REQUIRED),
        *everywhere(refusal=True, asks=REQUIRED),
        *everywhere(PRIVATE, asks=AUTO),
        *everywhere(PRIVATE, asks=both(REQUIRED, STOPS)),
        responses(ITEM, ITEM_TEXT, **REQUIRED[2]),
        *everywhere(PRIVATE, asks=tools({}, {"disable_parallel_tool_use": True}, {})),
        chat(delta(content=[typed("refusal", refusal="No")]), **REQUIRED[0]),
    ],
    "tool_args_invalid": [*everywhere(called=("f", "null"), end="call"), calling(call(None))],
    "tool_finish_mismatch": [
        *everywhere(called=CALL, asks=NAMED),
        *everywhere(called=CALL, asks=REQUIRED),
        *(
            plain(
                typed("message", content=[block | {"id": "a", "name": "f"}], stop_reason="end_turn"), MESSAGES
            )
            for block in (typed("server_tool_use"), typed("tool_use", caller=typed("code_execution")))
        ),
        calling(call(), finish="stop", tools=[typed("web_search")]),
        calling(
            call(), finish="stop", tool_choice=typed("allowed_tools", mode="required", tools=["f"] * 9000)
        ),
    ],
    "tool_markup_leaked": [
        *everywhere("<tool_call>", end="limit", asks=tools()),
        *everywhere("<tool_call>", asks=NONE),
        *everywhere("<tool_call>{}</tool_call>", asks=tools(), user="What is <tool_call> for?"),
        *(
            one
            for markup in MARKUP
            for one in escaped(chat(delta(content=markup), user=markup, **tools()[0]))
        ),
        *everywhere("Usage: tide [OPTIONS] [ARGS]. Press <escape>, or set <parameter name=", asks=tools()),
        *everywhere("<tool_call>", called=CALL, end="call", asks=tools()),
        *everywhere('{"name": "f", "arguments": {}}', asks=tools()),
        *everywhere("Use <function> or a tool_call, as in functools.cache", asks=tools()),
    ],
}
