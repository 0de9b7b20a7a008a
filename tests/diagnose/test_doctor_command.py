"""URLs, errors, conformance and what is printed."""

import contextlib
import json
import ssl
import subprocess

import pytest
from aiohttp import web

from proxy.diagnose import conformance
from proxy.diagnose.doctor import Steps
from proxy.diagnose.endpoint import UnreachableError, root_of
from tests.diagnose.targets import Worker, doctor, nginx_before, report, serving
from tests.support.needs import program
from tests.support.waiting import until
from tests.support.wire import reserved_address

KEY = "sk-0123456789abcdef"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("TAILRACE_IGNORE_FINDINGS", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


def results(worker):
    with serving(worker) as url:
        status, [target], _ = report(url)
    return status, {check["name"]: check["result"] for check in target["checks"]}


def having(result, checks):
    return [name for name, found in checks.items() if found == result]


def stream(*documents):
    text = "".join(f"data: {json.dumps(document)}\n\n" for document in documents)
    return web.Response(text=text + "data: [DONE]\n\n", content_type="text/event-stream")


def test_url_forms():
    for path in ["", "/", "/v1", "/v1/", "/v1/models", "/v1/chat/completions", "/v1?a=b", "/v1 \n"]:
        for start in ["http://", "HTTP://", "", " http://", "http://me:pw@"]:
            assert root_of(f"{start}127.0.0.1:8000{path}") == "http://127.0.0.1:8000"
    assert root_of("https://[::1]/team/v1") == "https://[::1]/team"


@pytest.mark.parametrize("url", ["", "ftp://h", "http://", "h:99999", "http://[", "unix:/run/w.sock", "a b"])
def test_what_is_not_a_url_is_said_to_be_none(url):
    with pytest.raises(UnreachableError, match="not an http or https URL"):
        root_of(url)


def test_a_refused_connection_does_not_stop_the_other_urls():
    with reserved_address() as address, serving(Worker()) as url:
        status, (closed, sound), culprit = report(address, url + "/v1/")
    assert (status, culprit) == (2, None)
    assert closed["error"].startswith("Connection refused")
    assert (sound["model"], sound["outcome"], sound["error"]) == ("m", "completed", None)


@pytest.mark.parametrize(("flags", "status"), [((), 2), (("--model", "m"), 1)])
def test_a_proxy_that_cannot_reach_its_server_is_named(flags, status):
    with reserved_address() as address, nginx_before(f"http://{address}") as url:
        found, out, _ = doctor(url, *flags)
    assert found == status
    assert "a proxy's own" in out


def test_a_bad_certificate_and_a_wrong_scheme(tmp_path):
    pem = tmp_path / "self-signed.pem"
    make = [
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=test",
    ]
    subprocess.run([program("openssl"), *make, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with serving(Worker(), tls) as secure, serving(Worker()) as plain:
        status, targets, _ = report(secure, secure.replace("https", "http"), plain.replace("http", "https"))
    assert status == 2
    for target, words in zip(targets, ["Bad certificate: self", "https://", "use http://"], strict=True):
        assert words in target["error"]


@pytest.mark.parametrize("flags", [(), ("--model", "m")])
@pytest.mark.parametrize(
    ("key", "status", "words"),
    [("", 2, "key is missing"), ("wrong", 2, "key was refused"), (f" {KEY}\r\n", 0, "completed")],
)
def test_the_key(monkeypatch, flags, key, status, words):
    def guard(request, _):
        return None if request.headers.get("Authorization") == f"Bearer {KEY}" else web.Response(status=401)

    monkeypatch.setenv("OPENAI_API_KEY", key)
    with serving(Worker(intercept=guard)) as url:
        found, out, _ = doctor(url, *flags)
    assert found == status
    assert words in out


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize(
    "answer",
    [
        lambda: web.Response(status=403, text=f"{KEY} is over quota"),
        lambda: web.Response(status=500, text="x" * 288 + KEY),
        lambda: stream({"error": {"message": KEY, "type": KEY, "code": KEY}}),
    ],
)
def test_the_key_is_not_printed_when_the_server_quotes_it(monkeypatch, flags, answer):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(Worker(model=KEY, intercept=lambda _, asked: answer() if asked else None)) as url:
        status, out, err = doctor(url.replace("//", f"//me:{KEY}@") + f"/v1?key={KEY}", *flags)
    assert status == 1
    assert KEY[:10] not in out + err


def test_a_redirect_is_not_followed():
    elsewhere = Worker()
    with serving(elsewhere) as other:
        moved = Worker(intercept=lambda *_: web.Response(status=307, headers={"Location": other}))
        with serving(moved) as url:
            status, out, _ = doctor(url)
    assert (status, elsewhere.seen) == (2, [])
    assert "307" in out


@pytest.mark.parametrize("status", [200, 500])
def test_a_servers_text_cannot_drive_the_terminal(status):
    text = "\x1b[2J\x9b\x07\u202e\nDiagnosis: forged"

    def answer(_, asked):
        if asked and status == 500:
            return web.Response(status=500, text=text)
        choice = {"index": 0, "text": text, "delta": {"content": text}, "finish_reason": text}
        return stream({"choices": [choice]}, {"error": {"type": text, "message": text}}) if asked else None

    with serving(Worker(model=text, intercept=answer)) as url:
        _, out, err = doctor(url)
    assert "\\x1b[2J" in out
    assert (out + err).replace("\n", "").isprintable()
    assert "\nDiagnosis: forged" not in out + err


def test_ignoring_a_finding_as_it_advises_works(monkeypatch):
    with serving(Worker(ignores=("done",))) as url:
        status, [target], _ = report(url)
        assert (status, [finding["name"] for finding in target["findings"]]) == (1, ["done_missing"])
        monkeypatch.setenv("TAILRACE_IGNORE_FINDINGS", "done_missing")
        status, [target], _ = report(url)
    assert (status, target["findings"]) == (0, [])


def test_each_result_is_printed_once_and_each_step_is_announced():
    with serving(Worker(metrics=True)) as url:
        _, out, err = doctor(url)
    assert (out.count("passed"), err.count("passed")) == (9, 0)
    assert err.count(f"{url}: check ") == 9
    *_, last_check, last_step = err.splitlines()
    assert ("leaving a long generation" in last_check, "what it could recover" in last_step) == (True, True)


async def test_a_long_step_is_named_again_while_it_lasts(monkeypatch):
    monkeypatch.setattr("proxy.diagnose.doctor.REMIND_EVERY_S", 0.01)
    said = []
    with contextlib.closing(Steps("URL", said.append)) as steps:
        steps.begin("first")
        steps.begin("second")
        await until(lambda: len(said) > 3, "two reminders")
    assert said[:2] == ["URL: first", "URL: second"]
    assert said[3] == "URL: second (still waiting after 0.02 s)"


def test_a_faithful_worker_passes_every_check():
    status, checks = results(Worker(metrics=True))
    assert (status, list(checks.values())) == (0, ["passed"] * 9)


@pytest.mark.parametrize(
    ("ignored", "failed"),
    [
        ("stream_options", ["usage"]),
        ("n", ["n"]),
        ("stop", ["stop"]),
        ("echo", ["echo", "echo_max_tokens_0"]),
        ("suffix", ["suffix"]),
        ("logprobs", ["logprobs"]),
        ("disconnect", ["disconnect"]),
    ],
)
def test_what_a_worker_ignores_fails_its_check_alone(monkeypatch, ignored, failed):
    monkeypatch.setattr(conformance, "_SETTLE_POLLS", 2)
    status, checks = results(Worker(ignores=(ignored,), metrics=ignored == "disconnect"))
    assert (status, having("failed", checks)) == (1, failed)


def test_a_suffix_that_is_appended_fails():
    assert having("failed", results(Worker(appends_suffix=True))[1]) == ["suffix"]


@pytest.mark.parametrize(("code", "result", "status"), [(400, "refused", 0), (500, "failed", 1)])
def test_a_refusal_is_no_fault_but_a_crash_is(code, result, status):
    def answer(request, asked):
        plain = set(asked) <= {"model", "stream", "messages", "max_tokens", "temperature"}
        sound = not asked or (plain and "Content-Type" in request.headers)
        return None if sound else web.json_response({"error": {"message": "no"}}, status=code)

    found, checks = results(Worker(metrics=True, intercept=answer))
    assert (found, list(checks.values())) == (status, [result] * 9)


def test_a_base_model_is_asked_for_completions_and_disconnect_needs_metrics():
    worker = Worker(intercept=lambda request, _: web.Response(status=400) if "chat" in request.path else None)
    status, checks = results(worker)
    assert (status, having("skipped", checks), len(having("passed", checks))) == (0, ["disconnect"], 8)
