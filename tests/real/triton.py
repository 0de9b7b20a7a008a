"""tritonclient's requests and replies, and calls that stay open while something happens to the worker."""

import contextlib
import json
import queue

import numpy as np
import tritonclient.grpc as triton

from tests.real.load import PATIENCE_S, PROMPT
from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL


def tensor(name, datatype, value):
    array = np.array([value], dtype=object if datatype == "BYTES" else bool)
    return triton.InferInput(name, [1], datatype).set_data_from_numpy(array)


def request(request_id, prompt, stream, **sampling):
    """The keywords that each of tritonclient's ways to infer takes."""
    inputs = [
        tensor("text_input", "BYTES", prompt.encode()),
        tensor("sampling_parameters", "BYTES", json.dumps({"temperature": 0} | sampling).encode()),
        tensor("stream", "BOOL", stream),
    ]
    return {"model_name": MODEL, "inputs": inputs, "request_id": request_id}


def long_request(request_id, stream):
    return request(request_id, PROMPT, stream, max_tokens=LONG_ANSWER_TOKENS, ignore_eos=True)


def joined(results, output):
    return b"".join(result.as_numpy(output)[0] for result in results).decode()


def is_final(result):
    flag = result.get_response().parameters.get("triton_final_response")
    return flag is not None and flag.bool_param


class Replies:
    """A callback for the sync client."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def __call__(self, result, error):
        self._queue.put((result, error))

    def next(self):
        return self._queue.get(timeout=PATIENCE_S)

    def wait_for_output(self):
        result, error = self.next()
        assert error is None
        assert not is_final(result)

    def until_the_end(self):
        """A stream's remaining results, and the error that ended it, if one did."""
        results = []
        while not (results and is_final(results[-1])):
            result, error = self.next()
            if error:
                return results, error
            results.append(result)
        return results, None


@contextlib.contextmanager
def open_stream(vllm, keywords):
    """Leaving the block cancels what is still running."""
    replies = Replies()
    with triton.InferenceServerClient(vllm.grpc_address) as client:
        client.start_stream(replies)
        try:
            client.async_stream_infer(**keywords)
            yield replies
        finally:
            client.stop_stream(cancel_requests=True)


@contextlib.contextmanager
def open_folded_call(vllm, keywords):
    """Leaving the block cancels what is still running."""
    replies = Replies()
    with triton.InferenceServerClient(vllm.grpc_address) as client:
        call = client.async_infer(**keywords, callback=replies)
        try:
            yield replies
        finally:
            call.cancel()
