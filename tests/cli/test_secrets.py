"""No secret shows where a command or a setting does."""

import json
import shlex
from contextlib import suppress

import pytest

from proxy.capture.files import credentials_in
from proxy.capture.stars import Stars
from proxy.cli import main
from proxy.runtime.secret_names import is_secret
from proxy.runtime.values import show_command
from proxy.settings import SettingsError, describe, load_settings
from tests.support.process import TailraceProcess

SIGNED = "https://store.example/model?sv=2024&sig=s3cret%3D&se=2030"
SECRET_NAMES = """hf_token secret_key accessToken X-API-Key apikey api_keys PGPASSWORD client_secret token
    AWS_SECRET_ACCESS_KEY privateKey Ocp-Apim-Subscription-Key db_pass passwd password_confirmation auth
    api_key_2 SECRET_KEY_BASE refresh_tokens Proxy-Authorization credentials jwt Cookie OAuthToken
    COSMOS_PRIMARY_KEY REDIS_CACHE_KEY IMAGE_TOKEN primaryKey API_KEY_PROD HF_TOKEN_READ GITHUB_TOKEN_CI
    apiKeyV2 slack_token_prod VAULT_SECRET_ID APIKEYs"""
PLAIN_NAMES = """max_tokens max_completion_tokens stop_token_ids tokens tokenizer skip_special_tokens author
    keyword bypass password_file secret_name secretary X-Caller AWS_ACCESS_KEY_ID MAX_TOKEN_COUNT
    thinking_token_budget"""
KEPT_IN_BODIES = """bos_token eos_token prompt_cache_key Idempotency-Key monkey next_page_token decoded_token
    sort_key key signature"""


def places(name):
    """What is shown of this name's value in each place where one can stand."""
    value = "s3cret-value"
    body = json.dumps({name: value})
    yield from (show_command(["a", *words]) for words in ([f"--{name}", value], [f"{name}={value}"], [body]))
    yield show_command(["sh", "-c", f"a --{name} {value}"])
    yield str(list(describe({"TAILRACE_WORKER_COMMAND": f"a --{name}={value}"})))
    yield Stars([]).over(body.encode()).decode()
    yield Stars(credentials_in([(name.encode(), value.encode())], b"/")).over(value.encode()).decode()
    with suppress(SettingsError):
        yield load_settings({"TAILRACE_CLIENT_HEADER": name}).client_header and value


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secrets_name_hides_its_value_everywhere(name):
    assert [shown for shown in places(name) if "s3cret" in shown] == []


@pytest.mark.parametrize("name", PLAIN_NAMES.split())
def test_a_name_that_only_looks_like_a_secrets_hides_nothing(name):
    assert ["s3cret" in shown for shown in places(name)] == [True] * 8


@pytest.mark.parametrize("name", KEPT_IN_BODIES.split())
def test_a_look_alike_stays_in_a_body_and_nowhere_else(name):
    assert [shown for shown in places(name) if "s3cret" in shown] == [json.dumps({name: "s3cret-value"})]


def test_the_settings_that_are_hidden_are_those_with_a_secrets_name():
    hidden = {setting.name for setting in describe({}) if is_secret(setting.name)}
    assert hidden == {"TAILRACE_ADMIN_TOKEN", "TAILRACE_WORKER_API_KEY"}
    assert "s3cret" not in str(list(describe(dict.fromkeys(hidden, "s3cret"))))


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
        ["--config", "store: token = s3cret, other: bearer = s3cret"],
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
