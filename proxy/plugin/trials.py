"""Resumes a short answer before anything relies on that, since a name in vLLM can change its meaning."""

import asyncio
import copy
import uuid
from typing import Any

from .protocol import ChoiceOutput, ObstacleError
from .stream import CURRENT, Stream

_TOKENS = 3
_PATTERN = "q1z2x3"  # no tokenizer has this as one token


class Trials:
    """Each raises an exception unless it passes, and one that has passed is not run again."""

    def __init__(self) -> None:
        self._passed: set[str] = set()
        self._one_at_a_time = asyncio.Lock()

    async def pass_plain(self, llm: Any) -> None:
        config = llm.model_config
        is_other_kind = config.is_encoder_decoder or getattr(config, "is_diffusion", False)
        if is_other_kind or "generate" not in await llm.get_supported_tasks():
            raise ObstacleError("no_text")
        await self._pass("trial", llm, {"max_tokens": _TOKENS, "ignore_eos": True})

    async def pass_grammar(self, llm: Any) -> None:
        """Only when it is needed, since an engine's first grammar takes seconds to set up."""
        from vllm.sampling_params import StructuredOutputsParams

        pattern = StructuredOutputsParams(regex=_PATTERN)
        await self._pass("grammar", llm, {"max_tokens": 2 * len(_PATTERN), "structured_outputs": pattern})

    async def _pass(self, name: str, llm: Any, options: dict[str, Any]) -> None:
        async with self._one_at_a_time:
            if name in self._passed:
                return
            ids, text = await _answer(llm, options, first := Stream())
            start = [first.unsent[0], ChoiceOutput(0, ids[:1]).line()]
            again, text_again = await _answer(llm, options, Stream(start))
            # Rounding can change a free answer after the cut, but not its length, or a text that is forced.
            is_same = text_again == text if name == "grammar" else len(again) == len(ids)
            if not (is_same and len(ids) > 1 and again[0] == ids[0]):
                raise ObstacleError(name)
            self._passed.add(name)


async def _answer(llm: Any, options: dict[str, Any], stream: Stream) -> tuple[list[int], str]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA, **copy.deepcopy(options))
    prompt, mark = {"type": "token", "prompt_token_ids": [1, 2, 3]}, CURRENT.set(stream)
    try:
        results = llm.generate(prompt, params, f"tailrace-{uuid.uuid4().hex}", reasoning_ended=True)
    finally:
        CURRENT.reset(mark)
    outputs = [result.outputs[0] async for result in results]
    return [one for output in outputs for one in output.token_ids], "".join(output.text for output in outputs)
