import base64
import json
import random

import pytest

from proxy.observe.asked import Asked, read_request
from tests.observe.answers import CHAT, TEXT

IMAGE = base64.b64encode(random.Random(3).randbytes(1_500_000)).decode()


@pytest.mark.parametrize("image", ["", IMAGE], ids=len)
@pytest.mark.parametrize("odd", [None, float("nan"), float("-inf"), "\ud83d", "\\ud83d"], ids=ascii)
def test_a_request_is_read_around_images_and_what_only_python_writes(image, odd):
    body = {"model": "Infinity", "messages": [image, odd], "stream": "true", "n": "2", "stop": "NaN"}
    asked = read_request(CHAT, "", json.dumps(body).encode())
    assert (asked.model, asked.stream, asked.choices, asked.hidden_stops) == ("Infinity", True, 2, ("NaN",))


@pytest.mark.parametrize("blob", [IMAGE, "\U0001f600" * 100_000], ids=len)
def test_skimming_splits_no_escape(blob):
    body = json.dumps({"messages": [blob], "model": "m"}).replace("/", "\\/")
    assert read_request(CHAT, "", bytearray(body.encode())).model == "m"


def test_a_skimmed_prompt_is_not_held_against_its_echo():
    asked = read_request(TEXT, "", json.dumps({"prompt": IMAGE, "echo": True}).encode())
    assert (asked.echo, asked.echoes) == (True, ())


def test_a_request_of_countless_nans_is_read():
    assert read_request(CHAT, "", b'{"a": [%b1]}' % (b"NaN," * 50_000)).readable


def test_a_million_token_ids_are_one_prompt():
    assert read_request(TEXT, "", b'{"prompt": [%b1]}' % (b"12345, " * 10**6)).choices == 1


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"\xff", b'{"stream": true', b'{"a":' + b"[" * 10**5, b'{"a":[%b1]}' % (b"1," * 3 * 10**6)],
    ids=len,
)
def test_an_unreadable_request_asks_for_nothing(body):
    assert read_request(CHAT, "", body) == Asked("chat", any_dialect=False)
