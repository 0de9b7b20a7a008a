"""Every scenario by name. Each fills in a report with its figures and verdicts."""

from functools import partial

from tests.bench import comparisons, floods, options, plugin_cost, protocols, shapes, strains

SCENARIOS = {
    "chat": comparisons.chat,
    "tools": partial(comparisons.other_shape, shapes.tool_calls),
    "logprobs": partial(comparisons.other_shape, shapes.logprobs),
    "n4": partial(comparisons.other_shape, shapes.four_choices),
    "responses": partial(comparisons.other_shape, shapes.responses),
    "messages": partial(comparisons.other_shape, shapes.messages),
    "steps": comparisons.steps,
    "short": comparisons.short,
    "saturated": comparisons.saturated,
    "recover": options.recover,
    "count": options.count_tokens,
    "both": options.recover_and_count,
    "ids": options.recover_with_ids,
    "both-ids": options.count_with_ids,
    "plugin": plugin_cost.in_api_process,
    "image": comparisons.image,
    "grpc": protocols.grpc_beside_http,
    "open": strains.open_streams,
    "stalled": strains.stalled,
    "floods": floods.floods,
    "tenfold": strains.tenfold,
    "start": strains.start,
}
