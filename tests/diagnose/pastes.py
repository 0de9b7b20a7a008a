"""The ways in which a stream reaches a ticket. Each takes the text of a stream."""

import json

CURL = """curl -N http://localhost:8000/v1/chat/completions \\
  -d '{
    "model": "m", "stream": true,
    "input": [{"type": "message", "role": "user", "content": "Hi"}]
  }'
"""
VERBOSE = """*   Trying 127.0.0.1:8000...
> POST /v1/chat/completions HTTP/1.1
> Content-Type: application/json
>
} [96 bytes data]
< HTTP/1.1 200 OK
< content-type: text/event-stream; charset=utf-8
< transfer-encoding: chunked
<
{ [243 bytes data]
"""


def chunks(text):
    return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


def margin(make):
    return lambda text: "".join(
        f"{make(n)}{line}".rstrip() + "\n" for n, line in enumerate(text.splitlines())
    )


def fence(text):
    asked = '```json\n{"model": "m", "messages": []}\n```\n'
    return f"Question: why no data: [DONE]\nI sent:\n{asked}and got:\n```text\n{text}\n```\nAny idea?"


def without_blank_lines(text):
    return "".join(f"{line}\n" for line in text.splitlines() if line)


FORMS = {
    "events": lambda text: text,
    "curl -v": lambda text: VERBOSE + text + "* Connection #0 to host localhost left intact",
    "curl -i": lambda text: "HTTP/2 200\ncontent-type: text/event-stream\n\n" + text,
    "array": lambda text: json.dumps(chunks(text)),
    "indented array": lambda text: json.dumps(chunks(text), indent=2),
    "json lines": lambda text: "\n".join(map(json.dumps, chunks(text))),
    "jq": lambda text: "\n".join(json.dumps(chunk, indent=2) for chunk in chunks(text)),
    "objects on one line": lambda text: "".join(map(json.dumps, chunks(text))),
}
MARGINS = {
    "indented": margin(lambda n: "    "),
    "quoted": margin(lambda n: "> "),
    "compose": margin(lambda n: "\x1b[36mgateway-1  | \x1b[0m"),
    "kubectl": margin(lambda n: f"[pod/vllm-7d9f-x2/vllm] 2026-01-02T10:00:{n % 60:02}.{n * 977}Z "),
    "seconds": margin(lambda n: f"[{n * 2.5:4g}] "),
    "journalctl": margin(
        lambda n: f"{'Dec 31' if n < 3 else 'Jan  1'} 00:00:{n % 60:02} gpu1 sh[{98 + n}]: "
    ),
    "logger": margin(
        lambda n: f"2026-01-02 10:00:00,{n:03} {('INFO ', 'DEBUG')[n % 3 > 0]} app.py:7 chunk: "
    ),
}
SURROUNDINGS = {
    "fence": fence,
    "prompt": lambda text: f"me@gpu1:~$ {CURL}{text}me@gpu1:~$ ",
    "prompt in a fence": lambda text: fence(f"$ {CURL}{text}"),
    "prompt after": lambda text: f"{text}\n(venv) [me@gpu1 app]$ ",
    "prose": lambda text: f"Output: see below. I expect data: [DONE]\n\n{text}\n\nWhat is wrong?",
    "crlf": lambda text: fence(text).replace("\n", "\r\n"),
    **MARGINS,
    "log in a fence": lambda text: fence("$ journalctl -u gateway\n" + MARGINS["journalctl"](text)),
    "quoted fence": lambda text: MARGINS["quoted"](fence(text)),
}
