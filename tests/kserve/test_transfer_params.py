from tests.kserve.messages import ANSWER, TEXT, failure, output, request


async def test_a_callers_own_remote_host_is_denied(serve, worker):
    worker.script = ANSWER
    tailrace = await serve(PREFILL_ALLOW="127.0.0.1:8000")

    def infer(host):
        return tailrace.stub.ModelInfer(request(sampling={"kv_transfer_params": {"remote_host": host}}))

    assert (await failure(infer("127.0.0.1")))[0] == "PERMISSION_DENIED"
    assert not worker.calls
    assert output(await infer(None)) == [TEXT]
