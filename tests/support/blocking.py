"""What a test without an event loop asks of a TailraceProcess."""

import json
from http.client import HTTPConnection

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import PROCESS_S


def send(address, method, path, body=None, headers=None):
    connection = HTTPConnection(address, timeout=PROCESS_S)
    headers = {"Content-Type": "application/json", "Connection": "close"} | (headers or {})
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
