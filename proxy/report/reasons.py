"""What an operator is told about each way in which a request can end. A finding's words are its rule's."""

from typing import NamedTuple


class Explanation(NamedTuple):
    meaning: str
    cause: str
    fix: str


_WORKERS_OUTPUT = "Read the worker's output at that time (`event=worker_output` in the log)."
RECOVER_HINT = "`TAILRACE_RECOVER=true` gives such requests a second attempt."

REASONS: dict[str, Explanation] = {
    "completed": Explanation(
        "The client got the whole answer.",
        "No check found a fault in it.",
        "If the text was bad, send the request again with the same sampling parameters and a seed.",
    ),
    "rejected/bad_request": Explanation(
        "tailrace could not take the request as it was sent.",
        "The client, or a proxy in front, sent something that is not plain HTTP/1.1 or a valid call.",
        "Correct what the error's message names.",
    ),
    "rejected/route": Explanation(
        "tailrace does not relay this path.",
        "The path is not among those that `TAILRACE_ROUTES` allows, often for want of `/v1`.",
        "Correct the client's base URL, or add the path to `TAILRACE_ROUTES`.",
    ),
    "rejected/content_type": Explanation(
        "The route takes JSON, and the request did not say that it was.",
        "The client sent no JSON Content-Type, as `curl -d` does by default.",
        "Send `Content-Type: application/json`, or set `TAILRACE_CONTENT_TYPE=pass`.",
    ),
    "rejected/body_too_large": Explanation(
        "The request was over the limit on size.",
        "It holds a large image or a very long prompt.",
        "Send less, or raise `TAILRACE_MAX_BODY`.",
    ),
    "rejected/body_timeout": Explanation(
        "The request did not arrive in time.",
        "The client stopped sending, or its Content-Length is larger than its body.",
        "Check the client and its network, or raise `TAILRACE_BODY_TIMEOUT`.",
    ),
    "rejected/overloaded": Explanation(
        "There was no room for the request, so the worker never saw it.",
        "The queue, the memory for request bodies or the limit on open files was full.",
        "Retry, add a replica, or raise the limit that the error's message names.",
    ),
    "rejected/queue_timeout": Explanation(
        "The request waited too long in the queue, and the worker never saw it.",
        "Every slot stayed taken, or its caller was at its own `max_inflight`.",
        "Add a replica, or raise `TAILRACE_MAX_INFLIGHT` or `TAILRACE_QUEUE_TIMEOUT`.",
    ),
    "rejected/not_ready": Explanation(
        "The worker was not ready, and never saw the request.",
        "It was starting, or being replaced after a failure.",
        "Retry once it is ready. With `TAILRACE_HOLD_TIMEOUT`, such requests wait for it.",
    ),
    "rejected/draining": Explanation(
        "tailrace was draining, so the worker never saw the request.",
        "It was stopping, restarting the worker, or drained by an operator.",
        "Use another replica. `tailrace resume` ends an operator's drain.",
    ),
    "rejected/prefill_denied": Explanation(
        "The request named a host that tailrace may not contact.",
        "Its prefill target or its `kv_transfer_params` is outside `TAILRACE_PREFILL_ALLOW`.",
        "Correct the router, or add that host and port to the setting.",
    ),
    "http_error/worker_overloaded": Explanation(
        "The worker answered 429 or 503.",
        "It had more requests than it takes, or was not serving.",
        "Lower `TAILRACE_MAX_INFLIGHT`, so that requests wait in tailrace's queue, or add a replica.",
    ),
    "http_error/worker_4xx": Explanation(
        "The worker refused the request.",
        "A parameter, the model's name or the API key is wrong, or the prompt is too long.",
        "Correct what the answer's body names. The client got that body unchanged.",
    ),
    "http_error/worker_5xx": Explanation(
        "The worker answered with an error of its own.",
        "Its engine had died, or this request met a bug in it.",
        _WORKERS_OUTPUT,
    ),
    "failed/inband_4xx": Explanation(
        "The worker refused the request inside a 200.",
        "vLLM sends a stream's head before it checks some parameters.",
        "Correct what the error event names. The client got that event unchanged.",
    ),
    "failed/inband_error": Explanation(
        "The worker reported an error inside a 200.",
        "Its engine died, or failed on this request.",
        f"{_WORKERS_OUTPUT} Then send the request again.",
    ),
    "failed/engine_abort": Explanation(
        "The engine gave the request up.",
        "It was shutting down or pausing, or could not load the request's KV cache.",
        f"{_WORKERS_OUTPUT} Then send the request again.",
    ),
    "failed/upstream_closed": Explanation(
        "The worker took the request, and gave no answer that could be used.",
        "It crashed or was killed before it answered, or its answer was not valid.",
        f"{_WORKERS_OUTPUT} {RECOVER_HINT}",
    ),
    "failed/prefill_failed": Explanation(
        "The prefill worker did not compute the prompt.",
        "It was down, too slow, or has no KV connector.",
        "Check that worker. With `TAILRACE_PREFILL_ON_FAILURE=local`, our own worker does its part.",
    ),
    "failed/internal_error": Explanation(
        "tailrace itself failed on this request.",
        "That is a bug in tailrace, and not in the worker.",
        "Please report it, with the log's `internal_error` line for this request.",
    ),
    "cancelled/client_closed": Explanation(
        "The client closed its connection before the answer was whole.",
        "A user pressed stop, or a timeout ran out in the client or in a proxy in front.",
        "If it always happens after the same time, raise that timeout, such as nginx's `proxy_read_timeout`.",
    ),
    "cancelled/operator": Explanation(
        "An operator cancelled the request.",
        "Someone used `tailrace cancel`, the page or the admin port.",
        "Send it again if it is still wanted.",
    ),
    "cancelled/shutdown": Explanation(
        "A drain cut the request.",
        "It was still open when the time ran out for a stop, a restart or an operator's drain.",
        "Send it again. Raise `TAILRACE_DRAIN_TIMEOUT`, or use `tailrace reload`, which cuts nothing.",
    ),
    "cancelled/output_loop": Explanation(
        "`TAILRACE_STOP_LOOPS` ended an answer that kept repeating itself.",
        "The sampling is too greedy for this prompt, or the worker has NaNs in its cache.",
        "Raise the temperature or a penalty. If many requests loop at once, restart the worker.",
    ),
    "timed_out/client_stall": Explanation(
        "The client stopped reading.",
        "It hung, or lost its network without closing the connection.",
        "Fix the client, or raise `TAILRACE_CLIENT_STALL_TIMEOUT` if it is only slow.",
    ),
    "timed_out/worker_silent": Explanation(
        "The worker sent nothing for this request for too long.",
        "The request waited in the worker's own queue, or the worker lost it.",
        "Lower `TAILRACE_MAX_INFLIGHT` if the worker is overloaded, or raise `TAILRACE_IDLE_TIMEOUT`.",
    ),
    "timed_out/worker_hung": Explanation(
        "The worker hung while it had this request.",
        "Its engine made no progress for any request, as after a GPU or NCCL fault.",
        f"Look for Xid errors in the kernel's log, and send the request again. {RECOVER_HINT}",
    ),
    "timed_out/max_duration": Explanation(
        "The request was at the worker for longer than is allowed.",
        "It asked for many tokens, or the worker was slow under load.",
        "Ask for fewer tokens, or raise `TAILRACE_MAX_DURATION`.",
    ),
    "truncated/upstream_closed": Explanation(
        "The worker's connection broke in the middle of the answer.",
        "The worker crashed, or was killed, as the kernel does when memory runs out.",
        f"{_WORKERS_OUTPUT} {RECOVER_HINT}",
    ),
    "truncated/unfinished": Explanation(
        "The answer ended cleanly, but with a part missing.",
        "The engine died and the server closed the stream as if it were done, or it ignores `n`.",
        f"{_WORKERS_OUTPUT} For a server that never sends a finish reason, set "
        "`TAILRACE_IGNORE_FINDINGS=finish_missing`.",
    ),
}

RECOVERED = Explanation(
    "The client got the whole answer, but only after a pause.",
    "Its worker was lost, and the request waited for a second attempt.",
    f"{_WORKERS_OUTPUT} With `TAILRACE_RECOVER_URL`, another replica ends such a pause within seconds.",
)


def name_of(outcome: str | None, reason: str | None) -> str:
    """Its key in `REASONS`."""
    return "/".join(filter(None, (outcome, reason)))
