"""Clients inside the container."""

import json
from contextlib import contextmanager


def completion(port, **fields):
    """A curl command that fails on an error status or a cut answer."""
    body = json.dumps({"model": "stub", "prompt": "hi", **fields})
    return (
        "curl --silent --show-error --fail-with-body --no-buffer --max-time 40 "
        f"--json '{body}' http://127.0.0.1:{port}/v1/completions"
    )


def assert_serves(host, port):
    assert json.loads(host.run(completion(port, max_tokens=2)))["choices"][0]["text"] == " t0 t1"


def status_of(host, admin_port):
    return json.loads(host.run(f"curl --silent --show-error --fail http://127.0.0.1:{admin_port}/status"))


@contextmanager
def stream_that_must_finish(host, port, seconds):
    tokens = seconds * 10
    with host.spawn(completion(port, stream=True, max_tokens=tokens, pace=0.1)) as client:
        assert '" t0"' in client.stdout.readline()
        yield client
        rest = client.stdout.read()
    assert client.returncode == 0, rest
    assert f'" t{tokens - 1}"' in rest
    assert rest.endswith("data: [DONE]\n\n")


@contextmanager
def requests_that_must_succeed(host, port):
    """One after another, each on a new connection, from before the block until after it."""
    ask = f"{completion(port)}; echo"
    loop = f"until [ -e /run/enough ]; do {ask}; sleep 0.05; done; {ask}"
    host.run("rm -f /run/enough")
    with host.spawn(loop) as client:
        try:
            assert '"choices"' in client.stdout.readline()
            yield
        finally:
            host.run("touch /run/enough")
        answers = client.stdout.read()
    assert client.returncode == 0, answers[-1000:]
