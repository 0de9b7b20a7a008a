from pathlib import Path

import pytest

from proxy.runtime.address import TcpAddress, UnixAddress
from proxy.runtime.values import show_command
from proxy.settings import SettingsError, describe, load_settings, warnings_about
from proxy.worker.launch import fill_in
from tests.support.generated import assert_generated


def load(**settings):
    return load_settings({f"TAILRACE_{name}": value for name, value in settings.items()})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1.5", 1.5),
        ("500ms", 0.5),
        ("2m", 120),
        ("2 MIN", 120),
        ("1m30s", 90),
        ("1h", 3600),
        ('"45s"', 45),
        (" 45\r", 45),
        ("45 # systemd keeps this", 45),
        ("", 120),
    ],
)
def test_a_duration_is_read_as_people_write_it(text, seconds):
    assert load(DRAIN_TIMEOUT=text).drain_timeout_s == seconds


@pytest.mark.parametrize(
    ("text", "size"),
    [("1000", 1000), ("64MiB", 64 << 20), ("64m", 64 << 20), ("64Mi", 64 << 20), ("1.5 kB", 1500)],
)
def test_a_size_is_read_as_people_write_it(text, size):
    assert load(MAX_BODY=text).max_body_bytes == size


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("http://gpu-1:8000", TcpAddress("gpu-1", 8000)),
        ("http://gpu-1:8000/v1/", TcpAddress("gpu-1", 8000)),
        ("http://gpu-1", TcpAddress("gpu-1", 80)),
        ("localhost:8000", TcpAddress("localhost", 8000)),
        ("[::1]:8000", TcpAddress("::1", 8000)),
        ("8000", TcpAddress("127.0.0.1", 8000)),
        ("unix:/run/w.sock", UnixAddress(Path("/run/w.sock"))),
        ("unix:///run/w.sock", UnixAddress(Path("/run/w.sock"))),
    ],
)
def test_an_address_is_read_as_people_write_it(text, address):
    assert load(WORKER_URL=text).worker_url == address


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("BODY_TIMEOUT", "soon", "a duration is"),
        ("BODY_TIMEOUT", "-5", "a duration is"),
        ("BODY_TIMEOUT", "1,5", "a duration is"),
        ("BODY_TIMEOUT", "1 000", "needs its unit"),
        ("BODY_TIMEOUT", "0", "greater than 0"),
        ("MAX_BODY", "64 miles", "a size is"),
        ("MAX_INFLIGHT", "0", "greater than 0"),
        ("MAX_QUEUE", "many", "integer"),
        ("LISTEN", "127.0.0..1:8080", "not a valid name"),
        ("LISTEN", "localhost", "a host and a port"),
        ("LISTEN", "127.0.0.1:99999", "65535"),
        ("LISTEN", "unix:/" + "x" * 200, "107 bytes"),
        ("WORKER_URL", "https://gpu-1", "no TLS"),
        ("WORKER_URL", "http://gpu-1/api", "no path"),
        ("CONTENT_TYPE", "allow", "'reject' or 'pass'"),
        ("CLIENT_HEADER", "Authorization", "credential"),
        ("CLIENT_HEADER", "X-Api-Key", "credential"),
        ("ROUTES", "v1/*", "starts with /"),
        ("ROUTES", "!/metrics", "allows nothing"),
        ("WORKER_COMMAND", "vllm serve ${MODEL} --uds {socket}", "unexpanded"),
        ("WORKER_COMMAND", "sudo /usr/bin/docker run -p {port}:8000 vllm", "attach"),
        ("WORKER_COMMAND", "cd /srv && vllm serve --uds {socket}", "sh -c"),
        ("WORKER_COMMAND", "vllm serve 'm --uds {socket}", "quote"),
    ],
)
def test_a_bad_value_names_its_variable_the_cause_and_an_example_that_works(name, text, cause):
    with pytest.raises(SettingsError, match=f"TAILRACE_{name} .*{cause}") as error:
        load(**{name: text})
    load(**{name: str(error.value).partition(f"Example: TAILRACE_{name}=")[2]})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"WORKER_COMMAND": "vllm serve m"}, "where the worker listens"),
        ({"WORKER_COMMAND": "w --uds {socket}", "WORKER_URL": "localhost:1"}, "both a socket and a port"),
        ({"WORKER_URL": "http://127.0.0.1:8080"}, "TAILRACE_LISTEN and TAILRACE_WORKER_URL"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, cause):
    with pytest.raises(SettingsError, match=cause):
        load(**settings)


def test_only_the_exact_placeholders_are_filled_in():
    settings = load(WORKER_COMMAND="""A=1 w {model} --port={port} --json '{"a": {"b": "x #y"}}' {x} # note""")
    assert fill_in(settings.worker_command, "odd {port}", TcpAddress("127.0.0.1", 9)) == [
        *("env", "A=1", "w", "odd {port}", "--port=9"),
        *("--json", '{"a": {"b": "x #y"}}', "{x}"),
    ]


def test_a_command_given_as_one_quoted_argument_is_split():
    assert load_settings({}, ["vllm serve m --port {port}"]).worker_command[:2] == ("vllm", "serve")


def test_an_unknown_name_gets_the_nearest_known_one():
    [warning] = warnings_about({"TAILRACE_MAX_INFLIHGT": "1", "OTHER": "1"}, load())
    assert warning.startswith("TAILRACE_MAX_INFLIHGT ")
    assert warning.endswith(" TAILRACE_MAX_INFLIGHT.")


@pytest.mark.parametrize(
    "command",
    [
        ["vllm", "--api-key", "s3cret", "s3cret2", "--shown"],
        ["vllm", "--api_key=s3cret", "--hf-token", "s3cret", "--shown"],
        ["vllm", "--api-key=k", "s3cret", "--api-keys", "s3cret", "--shown"],
        ["env", "HF_TOKEN=p@s3cret", "vllm", "--shown"],
        ["sh", "-c", "vllm --api-key k s3cret --shown"],
        ["curl", "-H", "Authorization: Bearer s3cret", "http://me:s3cret@host/", "--shown"],
        ["vllm", "--config", '{"api_key": "s3cret"}', "--shown"],
    ],
)
def test_a_command_is_shown_without_its_secrets(command):
    assert "s3cret" not in show_command(command)
    assert "--shown" in show_command(command)


def test_the_docs_list_every_setting():
    rows = [f"| `{s.name}` | {s.value and f'`{s.value}`'} | {s.meaning} |\n" for s in describe({})]
    assert_generated("docs/settings.md", "| Name | Default | Meaning |\n|---|---|---|\n" + "".join(rows))
