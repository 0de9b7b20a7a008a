"""The status page in a real browser, while the real vLLM streams."""

import openai
import pytest

from tests.page.browser import chromium
from tests.page.page import EVENTS, ID, opened
from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL


def test_a_real_stream_is_shown_found_by_its_answers_id_and_cancelled(vllm):
    with chromium() as browser, opened(browser, vllm.tailrace) as page:
        page.wait_text("#state", "worker ready")
        with vllm.relayed.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Tell me a story about a mill."}],
            max_tokens=LONG_ANSWER_TOKENS,
            temperature=0.5,
            stream=True,
            extra_body={"ignore_eos": True},
            extra_headers={"X-Request-Id": "on-the-page"},
        ) as stream:
            answer_id = [next(stream).id for _ in range(3)][-1]
            page.wait_column("requests", ID, ["on-the-page"])
            assert int(page.column("requests", EVENTS)[0].replace(",", "")) >= 3
            page.wait(lambda: page.headline("events") != "0")
            assert page.search(answer_id).startswith("open ")
            assert page.texts(".request dd")[:2] == ["on-the-page", answer_id]
            assert "temperature0.5" in page.texts(".sampling")[0]
            page.confirm("#requests [data-action=cancel]")
            with pytest.raises(openai.APIError, match="An operator cancelled"):
                list(stream)
        assert page.failure("on-the-page").startswith("cancelled/operator ")
        assert browser.console() == []
    vllm.wait_running(0)
