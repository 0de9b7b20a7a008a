"""openai-python calls that stay open, each in a thread, while something happens to the worker."""

import contextlib
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL

PROMPT = "Count from one to a thousand, with commas."
PATIENCE_S = 90


class Call:
    """`result()` is "finished", "raised" or "cut silently"."""

    def __init__(self, pool, client, api, stream=True, tokens=LONG_ANSWER_TOKENS):
        self.api, self.stream = api, stream
        self.request_id = f"{api}-{'streamed' if stream else 'plain'}-{uuid.uuid4().hex[:8]}"
        self.has_output = threading.Event()
        self._future = pool.submit(self._run, client, tokens)

    def _run(self, client, tokens):
        options = {
            "model": MODEL,
            "temperature": 0,
            "stream": self.stream,
            "extra_body": {"ignore_eos": True},
            "extra_headers": {"X-Request-Id": self.request_id},
        }
        if self.api == "responses":
            answer = client.responses.create(input=PROMPT, max_output_tokens=tokens, **options)
        elif self.api == "chat":
            messages = [{"role": "user", "content": PROMPT}]
            answer = client.chat.completions.create(messages=messages, max_tokens=tokens, **options)
        else:
            answer = client.completions.create(prompt=PROMPT, max_tokens=tokens, **options)
        if not self.stream:
            return bool(answer.choices[0].finish_reason)
        with answer:
            return any(list(map(self._is_last, answer)))

    def _is_last(self, event):
        if self.api == "responses":
            if event.type == "response.output_text.delta":
                self.has_output.set()
            return event.type in ("response.completed", "response.incomplete")
        choice = event.choices[0]
        if choice.delta.content if self.api == "chat" else choice.text:
            self.has_output.set()
        return choice.finish_reason in ("stop", "length")

    @property
    def error(self):
        return self._future.exception(PATIENCE_S)

    @property
    def is_open(self):
        return not self._future.done()

    def result(self):
        if self.error is None:
            return "finished" if self._future.result() else "cut silently"
        # The library's own error, or its HTTP client's: neither a slip of this file's nor a timeout.
        assert type(self.error).__module__.startswith(("openai", "httpx")), repr(self.error)
        assert "Timeout" not in type(self.error).__name__
        return "raised"

    def wait_for_output(self):
        assert self.has_output.wait(PATIENCE_S), f"{self.request_id} had no output: {self._future}"


def wait_until(condition, what, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)


@contextlib.contextmanager
def under_steady_load(vllm):
    """Five clients each make one short call after another. Yields the growing list of those that ended."""
    ended, enough = [], threading.Event()
    kinds = [(api, True) for api in ("chat", "completions", "responses")]
    kinds += [(api, False) for api in ("chat", "completions")]

    def keep_calling(api, stream):
        while not enough.is_set():
            call = Call(pool, vllm.relayed, api, stream, tokens=4)
            call.result()
            ended.append(call)

    with ThreadPoolExecutor(2 * len(kinds)) as pool:
        clients = [pool.submit(keep_calling, *kind) for kind in kinds]
        try:
            yield ended
        finally:
            enough.set()
        for client in clients:
            client.result()


@contextlib.contextmanager
def under_load(vllm, short_tokens=None):
    """Yields the calls once the engine is generating for all. A short stream, if asked for, is the last."""
    with ThreadPoolExecutor(8) as pool:
        calls = [Call(pool, vllm.relayed, api) for api in ("chat", "completions", "responses")]
        calls += [Call(pool, vllm.relayed, api, stream=False) for api in ("chat", "completions")]
        for call in calls:
            if call.stream:
                call.wait_for_output()
        vllm.wait_running(len(calls))
        if short_tokens:
            calls.append(Call(pool, vllm.relayed, "chat", tokens=short_tokens))
            calls[-1].wait_for_output()
        yield calls
