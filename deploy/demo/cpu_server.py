"""`transformers serve`, with what tailrace needs to continue a stream after a crash.

That is vLLM's `continue_final_message`, /tokenize and /detokenize. This file runs in the worker's
environment, and leans on the insides of the release in worker-cpu.txt.
"""

import sys
from typing import Any

from transformers.cli.serving import chat_completion, server
from transformers.cli.transformers import main

CONTINUATION_FIELDS = ("continue_final_message", "add_generation_prompt")
Body = dict[str, Any]
build_plain_server = server.build_server


class ContinuingChatHandler(chat_completion.ChatCompletionHandler):
    def _validate_request(self, body: Body) -> None:
        super()._validate_request({name: body[name] for name in body if name not in CONTINUATION_FIELDS})

    def render_messages(self, engine: Any, messages: list[Body], body: Body) -> Any:
        if not body.get("continue_final_message"):
            return super().render_messages(engine, messages, body)
        return engine.processor.apply_chat_template(
            self.get_processor_inputs_from_messages(messages, engine.modality),
            continue_final_message=True,
            tools=self._normalize_tools(body.get("tools")),
            return_tensors=None if engine.use_cb else "pt",
            return_dict=True,
            **self._chat_template_kwargs(body),
        )


def build_server(models: Any, chat: ContinuingChatHandler, **others: Any) -> Any:
    app = build_plain_server(models, chat, **others)

    @app.post("/tokenize")
    async def tokenize(body: Body) -> Body:
        engine = models.get_engine(body.get("model"))
        if "messages" in body:
            inputs = await chat.run_in_thread(chat.render_messages, engine, body["messages"], body)
        else:
            special = body.get("add_special_tokens", True)
            inputs = await chat.run_in_thread(engine.processor, body["prompt"], add_special_tokens=special)
        ids = inputs["input_ids"]
        return {"tokens": ids if isinstance(ids, list) else ids[0].tolist()}

    @app.post("/detokenize")
    async def detokenize(body: Body) -> Body:
        engine = models.get_engine(body.get("model"))
        return {"prompt": await chat.run_in_thread(engine.processor.decode, body["tokens"])}

    return app


if __name__ == "__main__":
    chat_completion.ChatCompletionHandler = ContinuingChatHandler
    server.build_server = build_server
    sys.exit(main())
