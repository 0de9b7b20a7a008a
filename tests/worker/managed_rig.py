"""tailrace with a stub worker of its own, and blocking ways to ask about them."""

import json
import shlex
import time
from http.client import HTTPConnection

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.process import PROCESS_S, ROOT, TailraceProcess
from tests.support.stub_worker import COMMAND

STUB = shlex.join(COMMAND)
SERVE = f'exec {STUB} --uds "$0"'


def managed(folder, script=SERVE, where="{socket}", *, prelude=None, env=None, **settings):
    """The worker is a shell script, with its address in $0. `prelude` is Python that tailrace runs first."""
    # Any tailrace clears what a dead one left in the same TMPDIR.
    env = {"TMPDIR": str(folder), **(env or {})}
    if prelude:
        (folder / "sitecustomize.py").write_text(prelude)
        env["PYTHONPATH"] = ":".join(filter(None, [str(folder), str(ROOT), env.get("PYTHONPATH")]))
    return TailraceProcess("serve", "--", "sh", "-c", script, where, env=env, **settings)


def eventually(condition, timeout=PROCESS_S):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s"
        time.sleep(0.01)
    return value


def send(address, method, path, body=None):
    connection = HTTPConnection(address, timeout=PROCESS_S)
    headers = {"Content-Type": "application/json", "Connection": "close"}
    connection.request(method, path, body and json.dumps(body), headers)
    answer = connection.getresponse()
    # The answer keeps the socket open until it is closed itself.
    if connection.sock:
        connection.sock.close()
    return answer


def admin(tailrace, path, method="GET"):
    with send(tailrace.admin_address, method, path) as answer:
        return answer.status, answer.read().decode()


def status(tailrace):
    return json.loads(admin(tailrace, "/status")[1])


def reload(tailrace, *changes, **options):
    ran = tailrace.reload(*changes, **options)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def complete(tailrace):
    with send(tailrace.address, "POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 2}) as answer:
        return json.load(answer)["choices"][0]["text"]


def samples(tailrace, prefix):
    """Keyed by the name without `prefix`, then the labels' values in the order of their names."""
    return {
        (
            sample.name.removeprefix(prefix),
            *(value for _, value in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families(admin(tailrace, "/metrics")[1])
        for sample in family.samples
        if sample.name.startswith(prefix)
    }


def launched(tailrace, count=1):
    return psutil.Process(tailrace.wait_log(count=count, event="worker_launched")["pid"])


def launches(tailrace):
    return len(tailrace.log.find(event="worker_launched"))


def state(tailrace, name, count=1):
    return tailrace.wait_log(count=count, event="worker_state", state=name)
