"""The events that vLLM makes of an engine's steps, in each dialect. Every run has ids of its own."""

import itertools
from typing import NamedTuple

from tests.support.streams import CHAT, DONE, MODEL, event, typed_event

COMPLETIONS, MESSAGES, RESPONSES = "/v1/completions", "/v1/messages", "/v1/responses"
_numbers = itertools.count(1_000_000)


class Step(NamedTuple):
    choice: int
    parts: list
    """Pairs of a kind and a text. The kind is "text", "reasoning", or the number of a tool call."""
    finish_reason: str | None
    made: int
    """The choice's tokens so far."""


def fresh(prefix):
    return f"{prefix}-{next(_numbers)}"


def chunks(path, asked, steps, given):
    is_chat, options, calls, made = path == CHAT, asked.get("stream_options") or {}, set(), {}
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    common = {"id": fresh("cmpl"), "object": kind, "created": next(_numbers), "model": MODEL}

    def usage(count):
        return {"usage": {"prompt_tokens": given, "completion_tokens": count, "total_tokens": given + count}}

    def chunk(index, output, count, finish_reason=None):
        running = (
            usage(count) if options.get("include_usage") and options.get("continuous_usage_stats") else {}
        )
        return event(
            common | {"choices": [{"index": index, **output, "finish_reason": finish_reason}]} | running
        )

    for step in steps:
        for index in range(int(asked.get("n") or 1) if is_chat and not made else 0):
            yield chunk(index, {"delta": {"role": "assistant", "content": ""}}, 0)
        made[step.choice], delta = step.made, {}
        for part, text in step.parts:
            if isinstance(part, str):
                delta["content" if part == "text" else part] = text
                continue
            call = {"index": part, "function": {"arguments": text}}
            if (step.choice, part) not in calls:
                calls.add((step.choice, part))
                call |= {
                    "id": fresh("call"),
                    "type": "function",
                    "function": {"name": "f", "arguments": text},
                }
            delta.setdefault("tool_calls", []).append(call)
        output = {"delta": delta} if is_chat else {"text": delta["content"]}
        reason = "tool_calls" if step.finish_reason and (step.choice, 0) in calls else step.finish_reason
        yield chunk(step.choice, output, step.made, reason)
    if options.get("include_usage"):
        yield event(common | {"choices": []} | usage(sum(made.values())))
    yield DONE


def messages(path, asked, steps, given):
    index, current, last = -1, None, None

    def close():
        if current == "reasoning":
            signature = {"type": "signature_delta", "signature": fresh("sig")}
            yield typed_event("content_block_delta", index=index, delta=signature)
        if current is not None:
            yield typed_event("content_block_stop", index=index)

    for step in steps:
        if last is None:
            usage = {"input_tokens": given, "output_tokens": 0}
            message = {"id": fresh("msg"), "type": "message", "role": "assistant", "model": MODEL}
            yield typed_event("message_start", message=message | {"content": [], "usage": usage})
        last = step
        for part, text in (pair for pair in step.parts if pair[1]):
            name = {"text": "text", "reasoning": "thinking"}.get(part)
            if part != current:
                yield from close()
                index, current = index + 1, part
                call = {"type": "tool_use", "id": fresh("call"), "name": "f", "input": {}}
                block = {"type": name, name: ""} if name else call
                yield typed_event("content_block_start", index=index, content_block=block)
            delta = {"type": f"{name or 'input_json'}_delta", name or "partial_json": text}
            yield typed_event("content_block_delta", index=index, delta=delta)
    yield from close()
    reason = "max_tokens" if last.finish_reason == "length" else "end_turn" if name else "tool_use"
    usage = {"input_tokens": given, "output_tokens": last.made}
    yield typed_event("message_delta", delta={"stop_reason": reason}, usage=usage)
    yield typed_event("message_stop")


def responses(path, asked, steps, given):
    numbers, items, made = itertools.count(), [], [0]
    opened = {"id": fresh("resp"), "object": "response", "created_at": next(_numbers), "model": MODEL}

    def numbered(name, **fields):
        return typed_event(f"response.{name}", **fields, sequence_number=next(numbers))

    def parts():
        for step in steps:
            made[0] = step.made
            yield from (pair for pair in step.parts if pair[1])

    for name in ("created", "in_progress"):
        yield numbered(name, response=opened | {"status": "in_progress", "output": []})
    for part, pairs in itertools.groupby(parts(), lambda pair: pair[0]):
        name, item = {
            "text": ("output_text", {"type": "message", "role": "assistant", "content": []}),
            "reasoning": ("reasoning_text", {"type": "reasoning", "summary": []}),
        }.get(
            part,
            ("function_call_arguments", {"type": "function_call", "call_id": fresh("call"), "name": "f"}),
        )
        item, whole, key = {"id": fresh("item")} | item, "", "text" if isinstance(part, str) else "arguments"
        place = {"item_id": item["id"], "output_index": len(items)} | {"content_index": 0}
        yield numbered("output_item.added", output_index=len(items), item=item)
        if key == "text":
            yield numbered("content_part.added", **place, part={"type": name, "text": ""})
        for _, text in pairs:
            whole += text
            yield numbered(f"{name}.delta", **place, delta=text)
        yield numbered(f"{name}.done", **place, **{key: whole})
        if key == "text":
            yield numbered("content_part.done", **place, part={"type": name, "text": whole})
        item |= {"content": [{"type": name, "text": whole}]} if key == "text" else {key: whole}
        yield numbered("output_item.done", output_index=len(items), item=item)
        items.append(item)
    usage = {"input_tokens": given, "output_tokens": made[0], "total_tokens": given + made[0]}
    yield numbered("completed", response=opened | {"status": "completed", "output": items, "usage": usage})


EVENTS_OF = {CHAT: chunks, COMPLETIONS: chunks, MESSAGES: messages, RESPONSES: responses}
