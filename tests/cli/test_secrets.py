"""No secret shows where a command or a setting does."""

import json
import shlex

import pytest

from proxy.cli import main
from proxy.runtime.values import show_command
from proxy.settings import describe
from tests.support.process import TailraceProcess

SIGNED = "https://store.example/model?sv=2024&sig=s3cret%3D&se=2030"


@pytest.mark.parametrize(
    "words",
    [
        [SIGNED],
        ["https://store.example/model?X-Amz-Signature=s3cret"],
        ["https://store.example/model?s3cret"],
        ["https://store.example/model#s3cret"],
        ["store.example/model?hmac=s3cret"],
        [f"--lora-modules=a={SIGNED}"],
        ["s3://id:s3cret/s3cret@bucket/model"],
        ["-H", "Authorization: Token s3cret"],
        ["-H", "authorization:s3cret"],
        ["-H", "Proxy-Authorization: Negotiate s3cret"],
        ["-H", 'Authorization: Digest username="me", response="s3cret"'],
        ["-H", "Authorization: AWS4-HMAC-SHA256 Credential=a/b, SignedHeaders=host, Signature=s3cret"],
        ["-H", "Authorization:", "Token", "s3cret"],
        ["-H", "Cookie: a=b; session=s3cret"],
        ["-H", "X-Auth: Token s3cret"],
        ["--header=Authorization: ApiKey s3cret"],
        ["--headers", json.dumps({"Authorization": "Token s3cret"})],
        ["--config", json.dumps({"url": SIGNED, "api_key": ["s3cret", "s3cret"], "password": 'a"s3cret'})],
        ["OTEL_EXPORTER_OTLP_HEADERS=Authorization=Splunk s3cret"],
        ["STORE=Endpoint=a;SharedAccessSignature=s3cret"],
        ["DB_PASS=s3cret", "--passphrase", "s3cret"],
        ["--oauth2-bearer", "s3cret"],
        ["-u", "me:s3cret"],
        ["-ume:s3cret"],
        ["--proxy-user", "me:s3cret"],
    ],
    ids=" ".join,
)
def test_a_secret_is_hidden_in_a_command_and_in_a_script(words):
    command = ["curl", *words, "--shown"]
    assert "s3cret" not in show_command(command)
    assert "--shown" in show_command(command)
    for script in (shlex.join(command), " ".join(map(json.dumps, command)).replace('" "', " ")):
        assert "s3cret" not in show_command(["sh", "-c", script])


def test_a_script_shows_what_follows_a_quoted_secret():
    script = f'curl -H "Authorization: Token s3cret" "{SIGNED}" && serve'
    hidden = 'curl -H "Authorization: ***" "https://store.example/model?***" && serve'
    assert shlex.split(show_command(["sh", "-c", script]))[2] == hidden


def test_a_command_without_secrets_is_shown_whole():
    command = (
        "python -u -m vllm serve org/model@main --tokenizer org/other --max-num-batched-tokens 8192 "
        """--otlp-traces-endpoint http://collector:4317/v1 --bypass on -O '{"pass_config": {"a": 1}}'"""
    )
    assert show_command(shlex.split(command)) == command


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MODEL", SIGNED),
        ("HEALTH_PATH", "/health?sig=s3cret"),
        ("READY_COMMAND", "curl -H 'Authorization: Token s3cret' host"),
        ("WORKER_RESTART_COMMAND", f"curl {SIGNED}"),
    ],
)
def test_config_hides_the_secret_in_a_setting(name, value):
    assert "s3cret" not in str(list(describe({f"TAILRACE_{name}": value})))


def test_the_launch_is_logged_without_the_secrets_of_its_model_or_flags(socket_dir):
    command = ["false", "{model}", "{socket}", "--header", "Authorization: Token s3cret"]
    env = {"TMPDIR": str(socket_dir)}
    with TailraceProcess("serve", "--", *command, env=env, MODEL=SIGNED, START_ATTEMPTS=1) as tailrace:
        assert tailrace.wait() == 1
    assert "store.example/model" in tailrace.wait_log(event="worker_launched")["command"]
    assert "s3cret" not in str(tailrace.lines)


def test_a_forgotten_double_dash_does_not_print_the_workers_key(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "vllm", "serve", "model", "--api-key", "s3cret"])
    said = capsys.readouterr().err
    assert "--api-key" in said
    assert "s3cret" not in said
