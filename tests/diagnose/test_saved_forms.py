import asyncio
import gzip
import json

import pytest

from proxy.diagnose.forms import UnreadableError
from proxy.diagnose.judging import judge
from proxy.diagnose.saved import parse_request, parse_response
from proxy.observe.asked import Asked
from tests.diagnose.saved import CHAT, CURL_18, PLAIN, Capture, chunked, summary, with_line_ends
from tests.support.needs import program

EDITS = {
    "untouched": lambda data: data,
    "lf": lambda data: with_line_ends(data, b"\n"),
    "crlf": lambda data: with_line_ends(data, b"\r\n"),
    "cr": lambda data: with_line_ends(data, b"\r"),
    "cr before every lf": lambda data: data.replace(b"\n", b"\r\n"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "trimmed": bytes.rstrip,
    "one last newline": lambda data: data.rstrip() + b"\n",
    "blank lines around": lambda data: b"\n\r\n" + data + b"\n\n",
    "notepad": lambda data: b"\xef\xbb\xbf" + with_line_ends(data, b"\r\n").rstrip(),
}
BROKEN = ("truncated", "upstream_closed", [])


def ending(verdict):
    return verdict["outcome"], verdict["reason"], verdict["findings"]


def without_offsets(verdict):
    return verdict | {"findings": [(found["name"], found["event"]) for found in verdict["findings"]]}


def with_header(head, line):
    return head[:-2] + line + b"\r\n\r\n"


@pytest.mark.parametrize(
    "name",
    [
        "vllm-0.35.0/messages_stream",
        "vllm-0.35.0/bad_logprobs_stream",
        "llama.cpp-b9222/completions_stream_echo",
        "ollama-0.24.0/chat_nonstream",
        "ollama-0.24.0/fault_runner_sigkill_chat_stream",
    ],
)
def test_every_form_and_edit_gives_the_same_verdict(name, check):
    capture = Capture(name)
    expected = without_offsets(check(capture.raw, capture.request))
    for form in ("raw", "curl", "http2", "body"):
        for how, edit in EDITS.items():
            got = check(edit(getattr(capture, form)), edit(capture.request))
            assert without_offsets(got) == expected, (form, how)


@pytest.mark.parametrize("how", EDITS)
def test_an_edit_neither_hides_nor_invents_a_broken_connection(how, check):
    edit = EDITS[how]
    cut = Capture("vllm-0.35.0/fault_sigterm_chat_stream")
    for response in (cut.raw, cut.head, cut.curl + CURL_18, CHAT.raw[:700], PLAIN.raw[:-1], PLAIN.body[:-30]):
        assert ending(check(edit(response))) == BROKEN
    assert summary(check(edit(Capture("vllm-0.35.0/health").raw))) == ("completed", "-")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_chunks_that_split_the_lines_of_a_crlf_stream_survive_conversion(line_end, check):
    body = with_line_ends(CHAT.body, b"\r\n")
    raw = CHAT.head + chunked(body[:20], body[20:400], body[400:])
    assert check(with_line_ends(raw, line_end)) == check(CHAT.raw)


@pytest.mark.parametrize(
    "before",
    [
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n",
        b"HTTP/2 307 \r\nlocation: /v1/chat/completions\r\ncontent-length: 164\r\n\r\n",
    ],
)
def test_heads_before_the_last_are_skipped(before, check):
    assert check(before + CHAT.curl) == check(before + CHAT.raw) == check(CHAT.raw)


def test_curls_error_line_counts_wherever_it_lands(check):
    cut = CHAT.curl[:700]
    for response in (cut + CURL_18, CURL_18 + cut, cut[:300] + CURL_18 + cut[300:]):
        assert ending(check(response)) == BROKEN


def test_generated_text_about_curl_is_no_broken_connection(check):
    answer = json.loads(PLAIN.body)
    answer["choices"][0]["message"]["content"] = CURL_18.decode()
    assert summary(check(json.dumps(answer).encode())) == ("completed", "-")


def test_a_body_that_curl_decompressed_is_read(check):
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 99\r\n\r\n"
    assert check(head + PLAIN.body) == check(PLAIN.raw)
    head = with_header(CHAT.head, b"Content-Encoding: gzip")
    assert summary(check(head + CHAT.body)) == ("completed", "compressed_stream")
    first_event = CHAT.body.partition(b"\n\n")[0]
    assert summary(check(head + first_event)) == ("truncated", "compressed_stream,finish_missing")


def test_a_compressed_stream_is_judged_by_its_framing(check):
    raw = with_header(CHAT.head, b"Content-Encoding: gzip") + chunked(gzip.compress(CHAT.body, mtime=0))
    assert summary(check(raw)) == ("completed", "compressed_stream")
    assert summary(check(raw[:-20])) == ("truncated", "compressed_stream")


def test_a_refusal_saved_without_its_head_is_no_stream_mode_mismatch(check):
    refused = Capture("vllm-0.35.0/too_long_stream")
    assert summary(check(refused.body, refused.request)) == ("failed", "inband_error")


def test_a_stream_under_another_content_type_is_still_read(check):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n\r\n"
    assert summary(check(head + CHAT.body.partition(b"\n\n")[0])) == ("truncated", "finish_missing")


@pytest.mark.parametrize("form", ["raw", "curl", "http2", "body"])
@pytest.mark.parametrize("capture", [CHAT, PLAIN], ids=["stream", "plain"])
def test_a_good_answer_cut_before_its_finish_reason_is_never_completed(capture, form):
    data = getattr(capture, form)
    if form == "curl":
        data = b"HTTP/1.1 200 Connection established\r\n\r\n" + data
    asked = parse_request(capture.request).asked
    for size in range(data.rindex(b'"finish_reason":"') + 20):
        try:
            saved = parse_response(data[:size])
        except UnreadableError:
            assert size < 60, "only a file too short to recognise may be refused"
            continue
        assert judge(saved, asked if size % 2 else Asked())[0].outcome == "truncated", size


def test_the_request_may_be_chunked_under_a_prefix_or_only_its_body(check):
    capture = Capture("llama.cpp-b9222/completions_stream_echo")
    body = capture.request.partition(b"\r\n\r\n")[2]
    head = b"POST /gateway/v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    pretty = json.dumps(json.loads(body), indent=2).encode()
    for request in (body, pretty, head + chunked(pretty[:30], pretty[30:])):
        for edit in (EDITS["untouched"], EDITS["notepad"]):
            assert summary(check(capture.raw, edit(request))) == ("completed", "echo_missing")
    assert summary(check(capture.raw)) == ("completed", "-")


@pytest.mark.parametrize("name", ["chat_stream", "fault_sigterm_chat_stream"])
async def test_real_curl_output_gets_the_verdict_of_the_bytes_it_was_sent(name, check, socket_dir):
    capture = Capture(f"vllm-0.35.0/{name}")

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        await reader.readexactly(2)
        writer.write(capture.raw)
        writer.close()
        await writer.wait_closed()

    path = str(socket_dir / "server.sock")
    async with await asyncio.start_unix_server(answer, path):
        curl = await asyncio.create_subprocess_exec(
            *(program("curl"), "-q", "-isS", "--noproxy", "*", "--unix-socket", path),
            *("-H", "Expect: 100-continue", "-d", "{}", "http://localhost/v1/chat/completions"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        saved, _ = await curl.communicate()
    assert check(saved) == check(capture.raw)
