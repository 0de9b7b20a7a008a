"""What stars replace in a capture's bodies, and what they leave for `check` and for sending it again."""

import gzip
import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest

from proxy.capture import stars
from proxy.capture.stars import Stars
from tests.history.asking import FLAWED, KEY, ask, capture_of
from tests.support import wire
from tests.support.streams import CHAT, choice_event, event, typed_event

# Only the secrets have a Z, so not one letter of them may be left.
ARGUMENTS = json.dumps(
    {"user": "ann", "password": 'ZZ"Z\\Zé\nZ' + "Z" * 5000, "auth": {"a": ["Z"]}, "next": "kept"}
)
WINDOW_BYTES = 32 * 1024


def starred(text, *credentials, **options):
    result = Stars(credentials).over(text.encode(), **options).decode()
    assert len(result.encode()) == len(text.encode())
    return result


def in_pieces(text, seed):
    pieces, draw = [], random.Random(seed)
    while text:
        size = draw.choice([1, 1, 2, 3, 7] if "ZZZZZZZZ" not in text[:8] else [700])
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def chat_piece(*calls):
    return choice_event(
        "chunk", delta={"tool_calls": [{"function": {"arguments": p}, "index": i} for i, p in calls]}
    )


PIECE_EVENTS = {
    "chat": lambda index, piece: chat_piece((index, piece)),
    "chat_function": lambda index, piece: event(
        {"choices": [{"delta": {"function_call": {"arguments": piece}}, "index": index}]}
    ),
    "chat_text": lambda index, piece: event({"choices": [{"index": index, "delta": {"content": piece}}]}),
    "completions": lambda index, piece: event({"choices": [{"index": index, "text": piece}]}),
    "responses": lambda index, piece: typed_event(
        "response.function_call_arguments.delta", delta=piece, output_index=index
    ),
    "messages": lambda index, piece: typed_event(
        "content_block_delta", index=index, delta={"type": "input_json_delta", "partial_json": piece}
    ),
}


@pytest.mark.parametrize("dialect", PIECE_EVENTS)
@pytest.mark.parametrize("seed", range(5))
def test_arguments_that_come_in_pieces_and_by_turns_lose_their_secrets(dialect, seed):
    calls = [in_pieces(ARGUMENTS, seed + index) for index in range(2)]
    turns = sorted((at, index, piece) for index, call in enumerate(calls) for at, piece in enumerate(call))
    stream = b"".join(PIECE_EVENTS[dialect](index, piece) for _, index, piece in turns).decode()
    result = starred(stream, is_stream=True)
    assert "Z" not in result
    pieces = re.findall(r'"(?:arguments|content|text|delta|partial_json)": ("(?:[^"\\]|\\.)*")', result)
    for index in range(2):
        joined = "".join(json.loads(p) for p, turn in zip(pieces, turns, strict=True) if turn[1] == index)
        arguments = json.loads(joined)
        assert (arguments["user"], set(arguments["password"]), arguments["next"]) == ("ann", {"*"}, "kept")


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_a_broken_event_keeps_its_end(line_break):
    stream = 'data: {"token": "ZZ\n\ndata: {"a": "kept"}\n\n'.replace("\n", line_break)
    assert starred(stream) == stream.replace("Z", "*")


def test_one_event_may_end_a_call_and_begin_the_next():
    events = [[(0, '{"password": "Z')], [(0, 'Z"}'), (1, '{"pass')], [(1, 'word": "Z"}')]]
    stream = b"".join(chat_piece(*calls) for calls in events).decode()
    assert starred(stream, is_stream=True) == stream.replace("Z", "*")


@pytest.mark.parametrize(
    "body",
    [
        {"api_key": "Z" * 100_000, "api_keys": ["Z", "Z"], "credentials": {"a": {"b": "Z"}}},
        {"messages": [{"tool_calls": [{"function": {"arguments": '{"password": "Z"}'}}]}]},
        {"messages": [{"role": "tool", "content": '[{"accessToken": "Z"}]'}]},
        {"content": [{"type": "tool_use", "input": {"token": "Z", "properties": {"secret": "Z"}}}]},
        {"arguments": json.dumps('{"password": "Z"}')},
        {"arguments": "{'password': 'Z', 'keys_of': 'kept', 'secrets': ['Z']}"},
        {"arguments": '{"note": "say "hi", "password": "Z"}'},
        {"arguments": '{"note": "no end, "password": "Z"}'},
        {"arguments": '{"password": "Z"Z", "a": "kept"}'},
        {"arguments": '{"password": "Z'},
        {"content": 'It\'s 5" long. <tool_call>{"name": "a", "arguments": {"password": "Z"}}</tool_call>'},
        {"message": "1 validation error: {'type': 'missing', 'input': {'hf_token': 'Z'}}"},
        {"message": str({"arguments": '{"password": "Z"}'})},
    ],
    ids=lambda body: json.dumps(body)[:60],
)
def test_a_secret_is_starred_and_nothing_else(body):
    text = json.dumps(body)
    for form in (text, text.replace('\\"', "\\u0022") if "\\\\" not in text else text):
        assert starred(form) == form.replace("Z", "*")


def assert_only_z_is_starred(text):
    """In a prompt, in a call's arguments, and in an answer that comes in pieces."""
    for body in (json.dumps({"content": text}), json.dumps({"arguments": json.dumps({"command": text})})):
        assert starred(body) == body.replace("Z", "*")
    stream = b"".join(PIECE_EVENTS["chat_text"](0, piece) for piece in in_pieces(text, 0)).decode()
    assert starred(stream) == stream.replace("Z", "*")


@pytest.mark.parametrize(
    "code",
    [
        'h = {"Authorization": "ZZ" + token}',
        '{\n "api_key": "ZZ"  // my key\n}',
        'x = {"auth": [1, 2',
        '{"auth": {\n  // mine\n  "user": "Z",\n  "codes": [\n    null,\n    "Z"',
        '{"password": "ZZ',
        "{'password': 'ZZ",
        '{"password": "Z"ZZ',
        'login(password="ZZ',
        "<parameter=password>ZZ",
    ],
)
@pytest.mark.parametrize("prose", ["Why does it fail?", 'It\'s "odd", isn\'t it?\nprint("a", 1)'])
def test_stars_end_with_the_line_of_a_secret_that_is_not_closed(code, prose):
    assert_only_z_is_starred(f"{code}\n{prose}")


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN=Z; curl -H 'Authorization: Bearer Z' url && mysql --password=Z -u ann",
        'curl -H "X-Api-Key: Z" -H "Cookie: Z" --api-key Z --port 1 -d "token=Z"',
        "docker run --env=REDIS_CACHE_KEY=Z -e DB_PASS='ZZ' postgres://ann:Z@host/db",
        'HOME=/root\nOPENAI_API_KEY=Z\nAPI_KEY_PROD="Z"\nSHELL=sh',
        '{"fields": [{"name": "password", "value": "Z"}, {"name": "user", "value": "ann"}]}',
        '[{"Value": "Z", "Key": "HF_TOKEN"}, {"value": "kept"}]',
        "<function=login>\n<parameter=password>\nZZ\n</parameter>\n<parameter=user>\nann\n</parameter>",
        '<parameter name="token">Z</parameter><arg_key>api_key</arg_key>\n<arg_value>Z</arg_value>',
        '[login(user="ann", password="Z"), get(token=\'Z\', n=1)]',
        'It is 5" long. api_key = "Z"\nos.environ["HF_TOKEN"] = "Z"',
    ],
)
def test_the_value_after_a_secrets_name_is_starred_in_any_notation(text):
    assert_only_z_is_starred(text)


@pytest.mark.parametrize(
    "form",
    [
        "db:\n  password: {}7\n",
        "aws_secret_access_key = {}7\n",
        "DB_PASSWORD=a;{0}&{0}({0}\\{0}",
        "Cookie: a=b; session={}",
        'ssh host "export TOKEN=\\"{0} {0}\\"; printf A=1\\nHF_TOKEN={0}"',
        'login(password="{0} \\" {0}")',
        'PRIVATE_KEY="BEGIN\n{}\nEND"\n',
        '<parameter=private_key>\nBEGIN "a"\n{0} < {0}\n</parameter>',
    ],
)
def test_a_value_is_starred_to_its_end(form):
    result = starred(json.dumps({"content": form.format("Z" * 40_000)}))
    assert "Z" not in json.loads(result)["content"]


@pytest.mark.parametrize(
    "text",
    [
        "for key in d: print(sorted(x, key=len), self.key)\nkey=len",
        "token = next(it)\ntoken = tokens[10]\nif token == 'a': token = None",
        "def login(password: str, token=None): return get(token=token, api_key=self.key, auth=load(1))",
        'password = input("Password: ")\nurl = "/?token=" + token + f"&api_key={key}"',
        'curl -H "Authorization: Bearer $OPENAI_API_KEY" --max-tokens 5 --password --verbose',
        "url = base + '?token='\nurl += token  # it's added",
        "The secret: be kind. The bearer of a token is let in at http://host:8000/a@b.",
        'generate(max_tokens=5, eos_token="</s>")\nToken::Word => 1',
        '<parameter=key>\nEnter\n</parameter> {"name": "get_token", "arguments": {"value": "a"}}',
    ],
)
def test_ordinary_code_and_prose_stay(text):
    assert_only_z_is_starred(text)


@pytest.mark.parametrize(
    "value", ["password=", "password='a", "a --token ", "<parameter=token>a", "TOKEN=a\\"]
)
def test_stars_in_a_calls_text_leave_its_json_whole(value):
    arguments = json.dumps({"a": value, "b": "it's </b>"})
    assert json.loads(json.loads(starred(json.dumps([arguments])))[0])["b"] == "it's </b>"


async def test_check_finds_no_loop_in_an_answer_with_everyday_code(start, where, check):
    tailrace = await start(CAPTURE_DIR=where)
    text = 'h = {"Authorization": "Bearer " + token}\n' + " ".join(f"Step {n} is done." for n in range(80))
    events = [choice_event("chunk", "length", delta={"role": "assistant", "content": text})]
    await tailrace.relay(ask("a"), wire.STREAM_HEAD + wire.chunked(events))
    capture, line = await capture_of(tailrace, "a"), await tailrace.request_line()
    assert check(capture)[2] == line["findings"]


def test_what_a_request_needs_to_be_sent_again_stays_whole():
    definition = {"type": "string", "description": "The password", "enum": ["a"], "default": "a"}
    schema = {"properties": {"password": definition, "auth": {"$ref": "#/x"}}, "required": ["password"]}
    text = json.dumps(
        {
            "max_tokens": 16384,
            "stop_token_ids": [128001],
            "prompt_cache_key": "abc",
            "chat_template_kwargs": {"bos_token": "<s>"},
            "tools": [{"parameters": schema | {"$defs": {"token": definition}}}],
            "response_format": {"dependentRequired": {"password": ["user"]}},
            "guided_json": json.dumps(schema),
            "logprobs": {"content": [{"token": "a", "top_logprobs": [{"token": "b"}]}]},
            "content": [{"type": "thinking", "signature": "abc"}, {"key": "Enter", "pass": 2, "auth": None}],
            "text": 'The "password": "kept"',
        }
    )
    assert starred(text) == text


def test_a_number_stays_a_number():
    assert json.loads(starred('{"password": 987654, "a": 987654}')) == {"password": 111111, "a": 987654}


def test_a_secret_is_hidden_wherever_a_window_ends():
    field = f'"password": "Z\\u00e9Z", "note": "{KEY}", "arguments": "{{\\"token\\": \\"Z\\"}}"'
    expected = field.replace("Z\\u00e9Z", "*" * 8).replace("Z", "*").replace(KEY, "*" * len(KEY))
    for size in range(WINDOW_BYTES - len(field), WINDOW_BYTES + 1):
        assert starred(" " * size + field, KEY.encode()) == " " * size + expected
        assert set(starred(f'{{"token":"{"Z" * size}\\u00e9\\"Z"}}')[10:-2]) == {"*"}


def test_a_value_in_text_is_hidden_wherever_a_window_ends():
    text = "HF_TOKEN=ZZ --api-key ZZ <parameter=token>ZZ</parameter> sort_key='kept'"
    for size in range(WINDOW_BYTES - len(text), WINDOW_BYTES + 600):
        body = json.dumps([" " * size + text])
        assert starred(body) == body.replace("Z", "*")


def test_an_image_of_zeros_stays_whole_under_a_key_of_zeros_and_takes_little_memory():
    body = json.dumps({"url": f"data:image/png;base64,{'A' * 4_000_000}", "said": "AAAAAAAA!"}).encode()
    tracemalloc.start()
    result = Stars([b"AAAAAAAA"] * 8).over(body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == body.replace(b"AAAAAAAA!", b"********!"), peak < 2 * len(body)) == (True, True)


@pytest.mark.parametrize(
    "unit",
    ["AAAAAAAA ", "[", '{"token":"a"}', '"{\\"', "\\", '"', "token=a ", "token='", "<parameter=token>"],
)
@pytest.mark.parametrize("opening", ["", '"\\n'])
def test_no_body_takes_much_more_memory_than_itself(unit, opening):
    body = (opening + unit * (60_000 // len(unit))).encode()
    tracemalloc.start()
    Stars([b"AAAAAAAA"]).over(body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(body)


async def test_a_capture_that_takes_too_long_to_search_is_lost_and_counted(start, where, monkeypatch):
    monkeypatch.setattr(stars, "MAX_CPU_S", 0.01)
    tailrace = await start(CAPTURE_DIR=where)
    await tailrace.relay(ask("a", user="{" * 1_000_000), FLAWED)
    await tailrace.wait_metric("tailrace_captures_total", 1, result="too_large")
    assert list(where.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "findings"),
    [
        (ARGUMENTS, []),
        ('{"password": "Z", "auth_token": "basic", "pass": 12345}', []),
        ('{"password": "Z\\Z"}', ["tool_args_invalid"]),
        ('{"password": "Z\nZ"}', ["tool_args_invalid"]),
    ],
    ids=["long", "enum_and_number", "bad_escape", "line_break"],
)
async def test_check_gives_a_call_with_stars_the_logs_verdict(start, where, check, arguments, findings):
    tailrace = await start(CAPTURE_DIR=where)
    fields = {"password": {"type": "string"}, "auth_token": {"enum": ["basic"]}, "pass": {"type": "integer"}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}
    opening = {"role": "assistant", "tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}
    pieces = [chat_piece((0, piece)) for piece in in_pieces(arguments, 0)]
    events = [choice_event("chunk", delta=opening), *pieces, choice_event("chunk", "tool_calls", delta={})]
    earlier = {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}
    request = ask("a", path=CHAT, tools=[tool], messages=[earlier], hf_token="Z")
    await tailrace.relay(request, wire.STREAM_HEAD + wire.chunked(events))
    capture, line = await capture_of(tailrace, "a"), await tailrace.request_line()
    assert check(capture)[2] == line["findings"] == [*findings, "done_missing"]
    assert [b"Z" in Path(capture[name]).read_bytes() for name in ("request", "response")] == [False] * 2


async def test_a_compressed_body_is_not_kept(start, where, check):
    tailrace, packed = await start(CAPTURE_DIR=where), gzip.compress(b'{"token": "Z"}', mtime=0)
    encoding = ("Content-Encoding", "gzip")
    request = wire.post(CHAT, packed, [("X-Request-Id", "a"), encoding])
    await tailrace.relay(request, wire.response(packed, [encoding], "400 No"))
    assert check(await capture_of(tailrace, "a"))[:2] == ("http_error", "worker_4xx")
    assert [path.read_bytes().endswith(b"\n" + b"*" * len(packed)) for path in where.iterdir()] == [True] * 2
