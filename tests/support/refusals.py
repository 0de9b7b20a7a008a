"""What every answer of tailrace's own has in common."""

from email.utils import parsedate_to_datetime


def error_message(response, status, reason):
    """Checks for a whole OpenAI-shaped error, and returns its message."""
    assert (response.status, response.ending) == (status, "complete"), response.body
    assert response.header("Content-Type").startswith("application/json")
    assert response.header("X-Request-Id")
    assert parsedate_to_datetime(response.header("Date")).tzname() == "UTC"
    error = response.json()["error"]
    assert error["code"] == reason
    assert error["type"]
    assert error["message"]
    if status == 503:
        assert int(response.header("Retry-After")) >= 0
    return error["message"]


async def refusal_message(tailrace, response, status, reason):
    """As `error_message`, and checks the refusal's one log line."""
    message = error_message(response, status, reason)
    request_id = response.header("X-Request-Id")
    assert await tailrace.verdict(request_id=request_id) == (status, "rejected", reason)
    assert len(tailrace.log.find(event="request", request_id=request_id)) == 1
    return message
