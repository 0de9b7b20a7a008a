"""Resumes a short answer before anything relies on that, since a name in vLLM can change its meaning."""

import asyncio
import copy
import logging
import uuid
from typing import Any

from .protocol import ChoiceOutput, ObstacleError
from .stream import CURRENT, Stream

log = logging.getLogger("vllm.tailrace")

_TOKENS = 3
_PATTERN = "q1z2x3"  # no tokenizer has this as one token


class Trial:
    """It has a task of its own, so that whoever waits for it may leave. One that has failed is run again."""

    obstacle = "trial"

    def __init__(self) -> None:
        self._task: asyncio.Future[None] | None = None
        self._met: str | None = None

    def begin(self, llm: Any) -> None:
        """Raises ObstacleError if it failed the last time."""
        self._running(llm)
        if self._met:
            raise ObstacleError(self._met)

    async def passed(self, llm: Any) -> None:
        await asyncio.shield(self._running(llm))
        if self._met:
            raise ObstacleError(self._met)

    def _running(self, llm: Any) -> asyncio.Future[None]:
        if self._task is None or (self._task.done() and self._met):
            self._task = asyncio.ensure_future(self._run(llm))  # noqa: TID251  # our tasks module is not here
        return self._task

    async def _run(self, llm: Any) -> None:
        self._met = await self._obstacle_met(llm)

    async def _obstacle_met(self, llm: Any) -> str | None:
        try:
            options = await self._options(llm)
            ids, text = await _answer(llm, options, first := Stream())
            start = [first.unsent[0], ChoiceOutput(0, ids[:1]).line()]
            again, text_again = await _answer(llm, options, Stream(saved=start))
        except ObstacleError as obstacle:
            return str(obstacle)
        except Exception:
            log.exception("tailrace's plugin failed in its trial.")
            return self.obstacle
        # Rounding can change a free answer after the cut, but not its length, or a text that is forced.
        is_same = text_again == text if "structured_outputs" in options else len(again) == len(ids)
        return None if is_same and len(ids) > 1 and again[0] == ids[0] else self.obstacle

    async def _options(self, llm: Any) -> dict[str, Any]:
        config = llm.model_config
        is_other_kind = config.is_encoder_decoder or getattr(config, "is_diffusion", False)
        if is_other_kind or "generate" not in await llm.get_supported_tasks():
            raise ObstacleError("no_text")
        return {"max_tokens": _TOKENS, "ignore_eos": True}


class GrammarTrial(Trial):
    """It waits for the first request with a grammar, since an engine's first takes seconds to set up."""

    obstacle = "grammar"

    async def _options(self, llm: Any) -> dict[str, Any]:
        from vllm.sampling_params import StructuredOutputsParams

        # An engine on another machine may lack the plugin, and would start the grammar afresh.
        parallel = llm.vllm_config.parallel_config
        if (
            parallel.data_parallel_size_local < parallel.data_parallel_size
            and not parallel.local_engines_only
        ):
            raise ObstacleError(self.obstacle)
        return {
            "max_tokens": 2 * len(_PATTERN),
            "structured_outputs": StructuredOutputsParams(regex=_PATTERN),
        }


async def _answer(llm: Any, options: dict[str, Any], stream: Stream) -> tuple[list[int], str]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA, **copy.deepcopy(options))
    prompt = {"type": "token", "prompt_token_ids": [1, 2, 3]}
    CURRENT.set(stream)
    results = llm.generate(prompt, params, f"tailrace-{uuid.uuid4().hex}", reasoning_ended=True)
    outputs = [result.outputs[0] async for result in results]
    return [one for output in outputs for one in output.token_ids], "".join(output.text for output in outputs)
