import json

from tests.kserve.messages import ANSWER, TEXT, answer, failure, is_final, output, piece, request, stream_all
from tests.support import wire
from tests.support.streams import DONE, MODEL, event


def bad_requests():
    def changed(change, **options):
        message = request(**options)
        change(message)
        return message

    def with_raw(data, **options):
        return changed(lambda m: m.raw_input_contents.__setitem__(-1, data), **options)

    yield request(image="x"), "'image' is unknown"
    yield request(stream=False, streaming=False), "'streaming' is repeated"
    yield changed(lambda m: m.inputs.append(m.inputs[0]), raw=False), "'text_input' is repeated"
    yield changed(lambda m: m.inputs.pop(0), raw=False, stream=False), "'text_input' is missing"
    yield request(True), "'text_input' must have type BYTES"
    yield request(stream="true"), "'stream' must have type BOOL"
    yield changed(lambda m: m.inputs[0].shape.append(2)), "'text_input' must have shape [1] or [1, 1]"
    yield changed(lambda m: m.inputs[0].shape.pop()), "'text_input' must have shape"
    yield changed(lambda m: m.inputs[1].shape.append(1), stream=False), "'stream' must have shape [1]"
    for raw in (True, False):
        yield request(b"\xff", raw=raw), "'text_input' must be UTF-8"
    for data in (b"", b"Hi", b"\3\0\0\0Hi", b"\1\0\0\0Hi"):
        yield with_raw(data), "'text_input' must be a 4-byte little-endian length"
    yield with_raw(b"\0\0", stream=False), "'stream' must be one raw byte"
    yield changed(lambda m: m.raw_input_contents.pop(), stream=False), "all inputs or none"
    yield changed(lambda m: m.inputs[0].contents.bytes_contents.append(b"x")), "all inputs or none"
    yield changed(lambda m: m.inputs[0].contents.bytes_contents.append(b"x"), raw=False), "one element"
    yield changed(lambda m: m.outputs.add(name="logprobs")), "'logprobs' is unknown"
    for text in (
        "{",
        "[]",
        '{"a":' * 100_000,
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a": %s}' % ("9" * 5000),
    ):
        yield request(sampling_parameters=text), "'sampling_parameters' must be a JSON object"
    for n in (0, 129, 1.5, True, "two"):
        yield request(sampling={"n": n}), "from 1 to 128"
    yield request(sampling={"prompt": "x"}), "may not hold prompt"
    yield request(request_id="x" * 1025), "id may have at most 1024"


async def test_a_bad_input_is_named_and_never_reaches_the_worker(serve, worker):
    stub = (await serve()).stub
    table = list(bad_requests())
    for asked, expected in [*table, (request(stream=True), "Use ModelStreamInfer")]:
        code, message = await failure(stub.ModelInfer(asked, timeout=5))
        assert (code, expected in message) == ("INVALID_ARGUMENT", True), (expected, message)
    table.append((request(stream=True, exclude_input_in_output=False), "'exclude_input_in_output' must"))
    for asked, expected in table:
        [reply] = await stream_all(stub, asked)
        assert is_final(reply)
        assert "INVALID_ARGUMENT" in reply.error_message
        assert expected in reply.error_message
    assert not worker.calls


async def test_inputs_and_sampling_values_become_a_streamed_completions_request(serve, worker):
    stub, worker.script = (await serve()).stub, ANSWER
    prompt = 'é "水"\n\0'
    ours = {"model": MODEL, "prompt": prompt, "stream": True, "stream_options": {"include_usage": True}}
    batched, with_parameters = request(prompt), request(prompt)
    batched.inputs[0].shape.append(1)
    with_parameters.parameters["max_tokens"].int64_param = 7
    with_parameters.parameters["priority"].uint64_param = 1
    with_parameters.parameters["triton_enable_empty_final_response"].bool_param = True
    for asked, sampling in [
        (request(prompt, stream=False), {}),
        (request(prompt, raw=False, streaming=False), {}),
        (batched, {}),
        (with_parameters, {"max_tokens": 7}),
        (request(prompt, sampling={"temperature": "0.1", "stream": False}), {"temperature": "0.1"}),
        (request(prompt, sampling_parameters='\ufeff{"seed": 1}\r\n'), {"seed": 1}),
        (request(prompt, sampling_parameters=" \n"), {}),
        (request(prompt, sampling={"structured_outputs": '{"a": 1}'}), {"structured_outputs": {"a": 1}}),
    ]:
        reply = await stub.ModelInfer(asked)
        assert (output(reply), output(reply, "finish_reason")) == ([TEXT], ["stop"])
        assert worker.calls[-1].target == "/v1/completions"
        assert json.loads(worker.calls[-1].body) == ours | sampling

    reply = await stub.ModelInfer(request("So: ", exclude_input_in_output=False, return_finish_reason=False))
    assert (output(reply), output(reply, "finish_reason")) == ([f"So: {TEXT}"], None)


async def test_choices_keep_their_position_and_their_own_finish_reason(serve, worker):
    stub = (await serve()).stub
    usage = event({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 4}})
    worker.script = answer(
        piece("b", index=1), piece("a"), piece("水", "novel", 1), piece("c", "length"), usage
    )
    replies = await stream_all(stub, request(sampling={"n": 2}, streaming=True))
    assert [output(reply) for reply in replies] == [["", "b"], ["a", ""], ["", "水"], ["c", ""]]
    assert [is_final(reply) for reply in replies] == [False, False, False, True]
    [folded] = await stream_all(stub, request(sampling={"n": 2}))
    assert (output(folded), is_final(folded)) == (["ac", "b水"], True)
    assert output(folded, "finish_reason") == output(replies[-1], "finish_reason") == ["length", "novel"]


async def test_a_failed_or_truncated_stream_is_an_error(serve, worker):
    stub = (await serve()).stub
    error = {"error": {"message": "it broke", "code": 500}}
    for sent, code, words in [
        (wire.STREAM_HEAD + wire.chunk(piece("a")), "INTERNAL", "broke off"),
        (wire.STREAM_HEAD + wire.chunked([piece("a")]), "INTERNAL", "before the answer was complete"),
        (answer(piece("a")), "INTERNAL", "before the answer was complete"),
        (answer(piece("a"), event(error)), "INTERNAL", "it broke"),
        (answer(piece("a", "stop"), event(error)), "INTERNAL", "it broke"),
        (answer(piece("a", "abort")), "INTERNAL", "aborted"),
        (answer(piece("a", "error")), "INTERNAL", ""),
        (answer(b"data: {\n\n", piece("a", "stop")), "INTERNAL", "not a readable"),
        (answer(piece("a", "stop", index=1)), "INTERNAL", "not a readable"),
        (wire.response(DONE), "INTERNAL", "not a readable"),
        (b"", "INTERNAL", "broke off"),
        (wire.response(json.dumps(error).encode(), status="400 Bad"), "INVALID_ARGUMENT", "it broke"),
        (wire.response(b'{"error": "Unauthorized"}', status="401 No"), "UNAUTHENTICATED", "Unauthorized"),
    ]:

        async def script(call, sent=sent):
            call.send(sent)
            call.close()

        worker.script = script
        got, message = await failure(stub.ModelInfer(request()))
        assert (got, words in message) == (code, True), (sent, message)
        *earlier, last = await stream_all(stub, request(request_id="r1", stream=True))
        assert last.error_message == f"[request id: r1] {code}: {message}"
        assert is_final(last)
        assert not any(map(is_final, earlier))


async def test_nothing_that_follows_the_last_event_changes_the_reply(serve, worker):
    """The log calls such an answer completed, and an HTTP client stops reading there too."""
    tailrace = await serve()
    for late in (
        event({"error": {"message": "dying"}}),
        b"error: dying\n\n",
        b"data: junk\n\n",
        piece("more"),
    ):
        worker.script = answer(piece("a", "stop"), DONE, late)
        assert output(await tailrace.stub.ModelInfer(request())) == ["a"]
        [reply] = await stream_all(tailrace.stub, request(stream=True))
        assert (output(reply), reply.error_message) == (["a"], "")
    await tailrace.request_line(8, outcome="completed")


async def test_stop_loops_ends_a_call_and_its_generation(serve, worker):
    tailrace = await serve(STOP_LOOPS="true")
    worker.script = wire.STREAM_HEAD + wire.chunk(piece("Wait, 水. " * 10)) * 100
    code, message = await failure(tailrace.stub.ModelInfer(request(), timeout=5))
    assert (code, "TAILRACE_STOP_LOOPS" in message) == ("INTERNAL", True)
    *earlier, last = await stream_all(tailrace.stub, request(stream=True))
    assert (earlier != [], is_final(last), message in last.error_message) == (True, True, True)
    await tailrace.request_line(2, outcome="cancelled", reason="output_loop")
    await tailrace.wait_idle()


async def test_requests_on_one_stream_run_side_by_side_and_fail_alone(serve, worker):
    stub = (await serve()).stub
    stream, calls = stub.ModelStreamInfer(timeout=5), {}

    async def read():
        reply = await stream.read()
        return reply.infer_response.id, output(reply), bool(reply.error_message), is_final(reply)

    for name in "abc":
        await stream.write(request(request_id=name, stream=True))
        calls[name] = await worker.next_call()
        calls[name].send(wire.STREAM_HEAD, wire.chunk(piece(name)))
        assert await read() == (name, [name], False, False)
    await stream.write(request(request_id="d", model="other"))
    assert await read() == ("d", None, True, True)
    await stream.done_writing()
    calls["b"].reset()
    assert await read() == ("b", None, True, True)
    for name in "ca":
        calls[name].send(wire.chunked([piece(".", "stop"), DONE]))
        assert await read() == (name, ["."], False, True)
    assert (await stream.code()).name == "OK"

    asked = stream_all(stub, request(model="other"), metadata=[("triton_grpc_error", "true")])
    assert (await failure(asked))[0] == "NOT_FOUND"
