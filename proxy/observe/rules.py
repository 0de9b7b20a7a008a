"""Every rule. The checks that fire them are in the readers."""

from proxy.observe.findings import Rule

BAD_EVENT = Rule(
    "bad_event",
    "Framing",
    meaning="An event or body is not UTF-8 JSON of the dialect's shape, the stream ends inside an event, "
    "or a plain 200 is empty or no answer.",
    cause="The server, or something between it and tailrace, cuts, joins or re-encodes events.",
    fix="Save the stream with curl and look at the event that `tailrace check` points to.",
)
INBAND_ERROR = Rule(
    "inband_error",
    "Ending",
    meaning="The worker reported an error inside a 200.",
    cause="vLLM sends its head before any work, so a bad parameter or a dead engine arrives this way.",
    fix="Read `error_type` and `error_code` in the log line, and the worker's output at that time.",
)
FINISH_MISSING = Rule(
    "finish_missing",
    "Ending",
    meaning="The answer ended cleanly, but with a choice unfinished or without its terminal event.",
    cause="The engine died and the server closed the stream as if it were done.",
    fix="Look for the crash in the worker's output. "
    "If the server never sends a finish reason, add this to TAILRACE_IGNORE_FINDINGS.",
    needs_every_event=True,
    truncates=True,
)
USAGE_INCONSISTENT = Rule(
    "usage_inconsistent",
    "Content",
    meaning="The last usage contradicts itself or the text, or counts output and no input.",
    cause="The server or a gateway miscounts, often around cached tokens.",
    fix="Do not bill from these counts, and report it to the server's makers.",
    needs_every_event=True,
)
EVENT_ORDER = Rule(
    "event_order",
    "Responses and Messages",
    meaning="There is no opening event or a second one, a delta has no open item or block of its type, "
    "a sequence number does not rise, or a new part's index is not the next.",
    cause="The server translates from chat chunks and mishandles a switch between text, reasoning and tools.",
    fix="SDK stream helpers fail on this. Upgrade the server, or use chat completions.",
    needs_every_event=True,
)
TOOL_HEADER_MISSING = Rule(
    "tool_header_missing",
    "Tools",
    meaning="A tool call ended without an id or without a name, or a chat delta's call has no index.",
    cause="The tool parser lost the call's first delta, or the server sends whole calls as deltas.",
    fix="Check that vLLM's --tool-call-parser matches the model, or upgrade the server.",
    needs_every_event=True,
)
TOOL_INDEX_REUSED = Rule(
    "tool_index_reused",
    "Tools",
    meaning="A second id arrived at one tool index, so clients join two calls into one.",
    cause="The server gives every parallel call the same index.",
    fix="Upgrade the server, or send `parallel_tool_calls: false`.",
)
TOOL_ARGS_INVALID = Rule(
    "tool_args_invalid",
    "Tools",
    meaning="A finished tool call's arguments are not a string that holds a JSON object.",
    cause="The model wrote bad JSON, or the streaming tool parser dropped or repeated a piece.",
    fix="Try the request without streaming. If that works, blame the parser; if not, use `strict` tools.",
    needs_every_event=True,
)
ENGINE_ABORT = Rule(
    "engine_abort",
    "Ending",
    meaning="A choice finished with `abort` or `error`, a Messages answer ended with no stop reason, "
    "or a Responses answer ended `cancelled`.",
    cause="The engine gave the request up: it was shutting down or pausing, or could not load its KV cache.",
    fix="Read the worker's output at that time, and retry the request.",
)
FINISH_DUPLICATE = Rule(
    "finish_duplicate",
    "Ending",
    meaning="A finished choice got more output, or a different finish reason.",
    cause="The server or a gateway mixes up its choices, or finishes one early.",
    fix="Clients that stop at the first reason lose text. Try `n: 1`, and upgrade the server.",
)
FINISH_UNKNOWN = Rule(
    "finish_unknown",
    "Ending",
    meaning="A finish reason is not one that OpenAI's API or vLLM defines.",
    cause="The server passes on its backend's own word, such as `eos`.",
    fix="See `finish_reasons` in the log. If clients accept it, add this to TAILRACE_IGNORE_FINDINGS.",
)
ROLE_MISSING = Rule(
    "role_missing",
    "Content",
    meaning="A chat choice finished, and none of its deltas had a role.",
    cause="The server leaves out the opening delta, or sends it for the first choice only.",
    fix="SDK helpers that assemble a message fail on this. Upgrade the server.",
    needs_every_event=True,
)
EMPTY_OUTPUT = Rule(
    "empty_output",
    "Content",
    meaning="A choice finished with `stop` and had no text, reasoning, refusal, audio or tool call.",
    cause="The first token was end-of-text, often from a wrong chat template; or a parser ate it all.",
    fix="Check the chat template, and the reasoning and tool parsers.",
    needs_request=True,
    needs_every_event=True,
)
ECHO_MISSING = Rule(
    "echo_missing",
    "Content",
    meaning="`echo` was asked for, and a choice's text does not start with its prompt.",
    cause="The server ignores `echo`, as llama.cpp and Ollama do, and vLLM with `return_token_ids`.",
    fix="Evaluation scores that rest on echoed logprobs are wrong. Use a server that echoes.",
    needs_request=True,
    needs_every_event=True,
)
STOP_LEAKED = Rule(
    "stop_leaked",
    "Content",
    meaning="A choice's generated text contains one of the request's stop strings.",
    cause="The server matches stop strings token by token, or sends text before it has checked it.",
    fix="Upgrade the server, or trim the text in the client.",
    needs_request=True,
    needs_every_event=True,
)
TOOL_FINISH_MISMATCH = Rule(
    "tool_finish_mismatch",
    "Tools",
    meaning="The reason is `tool_calls` or `tool_use` and there was no call, "
    "or calls were made and the reason is `stop` or `end_turn`.",
    cause="The tool parser and the server disagree about whether a call was made.",
    fix="Agents that branch on the reason go wrong. Check --tool-call-parser, or branch on the calls.",
    needs_every_event=True,
)
TOOL_MARKUP_LEAKED = Rule(
    "tool_markup_leaked",
    "Tools",
    meaning="The request has tools, no call was streamed or cut by `length`, "
    "and the text or reasoning holds a tool parser's markup.",
    cause="The worker's tool parser is off, or is for another model family.",
    fix="Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser.",
    needs_request=True,
    needs_every_event=True,
)
CHOICE_MISSING = Rule(
    "choice_missing",
    "Ending",
    meaning="Some of the `n` x prompts choices never appeared.",
    cause="The server ignores `n`, as Ollama does, or ends every choice when the first one stops.",
    fix="Send separate requests, or use a server that supports `n`.",
    needs_request=True,
    needs_every_event=True,
    truncates=True,
)
DONE_MISSING = Rule(
    "done_missing",
    "Ending",
    meaning="Every choice finished, and the stream ended cleanly without `[DONE]`.",
    cause="Some servers never send it, `transformers serve` among them.",
    fix="Harmless unless a client waits for it; otherwise add this to TAILRACE_IGNORE_FINDINGS.",
)
CHOICE_INDEX = Rule(
    "choice_index",
    "Content",
    meaning="A choice's index is not a whole number from 0 up, or is not below `n` x prompts.",
    cause="The server numbers events, or its own slots, in place of choices.",
    fix="Clients that gather text by index scatter it. Upgrade the server.",
)
ID_CHANGED = Rule(
    "id_changed",
    "Content",
    meaning="A chunk's id differs from the first one's.",
    cause="A gateway makes an id for each chunk, or joined two answers after a retry.",
    fix="Turn off retries in mid-stream in whatever stands between tailrace and the engine.",
)
USAGE_MISSING = Rule(
    "usage_missing",
    "Content",
    meaning="`include_usage` was set, and no usage came.",
    cause="The server ignores `stream_options`, or a gateway drops the event that has no choices.",
    fix="Token counts are too low until it is sent. Upgrade the server.",
    needs_request=True,
    needs_every_event=True,
)
LOGPROBS_MISSING = Rule(
    "logprobs_missing",
    "Content",
    meaning="Logprobs were asked for and text was generated, but no chunk had any.",
    cause="The server ignores `logprobs` on this route.",
    fix="Use a server or route that supports them.",
    needs_request=True,
    needs_every_event=True,
)
FINAL_MISMATCH = Rule(
    "final_mismatch",
    "Responses and Messages",
    meaning="A text `.done` event differs from the deltas before it, or a call's `call_id` changed.",
    cause="The server builds the final items afresh, and not from what it streamed.",
    fix="A tool result sent with the streamed id may be refused. Use the final items, or upgrade the server.",
    needs_every_event=True,
)
DATA_PREFIX_MISSING = Rule(
    "data_prefix_missing",
    "Framing",
    meaning="A line of the event stream is bare JSON, which clients drop without a word.",
    cause="The server writes JSON lines or a raw error under an SSE content type.",
    fix="Have it send `data: ` before each JSON value and a blank line after it.",
)
EMPTY_DATA = Rule(
    "empty_data",
    "Framing",
    meaning="An event has empty data, or a field but no data. Both crash openai-python.",
    cause="A server or gateway sends keep-alives or annotations as events.",
    fix="Send them as comments: lines that start with a colon.",
)
EVENT_TOO_LARGE = Rule(
    "event_too_large",
    "Framing",
    meaning="An event is over 16 MiB. It was relayed but not read.",
    cause="Prompt logprobs for a long prompt, or a server that never ends its line.",
    fix="Ask for fewer logprobs, or check that each event ends with a blank line.",
)
BURST_DELIVERY = Rule(
    "burst_delivery",
    "Timing",
    meaning="After a wait of over a second, 20 or more output events arrived all at once.",
    cause="Something buffered the stream: a proxy, a gzip middleware, or a server that blocks its loop.",
    fix="Turn off buffering and gzip for event streams between here and the engine.",
)
LONG_SILENCE = Rule(
    "long_silence",
    "Timing",
    meaning="Over 30 s passed between two output events.",
    cause="The engine preempted the request for lack of KV cache, long prefills held it up, or it waited "
    "for a recovery.",
    fix="Check `vllm:num_preemptions_total`. Lower TAILRACE_MAX_INFLIGHT, or give the cache more memory.",
)
DATA_AFTER_END = Rule(
    "data_after_end",
    "Framing",
    meaning="An event follows the terminal one, where clients have stopped reading.",
    cause="A gateway appends usage or a second `[DONE]`, or ends the stream when one choice stops.",
    fix="Have it send the terminal event last, and once.",
)
STREAM_MODE_MISMATCH = Rule(
    "stream_mode_mismatch",
    "Framing",
    meaning="A stream was asked for and the answer is not `text/event-stream`, or the reverse.",
    cause="vLLM ignores `?stream=true` in the URL; or something in between collects the stream.",
    fix='Put `"stream": true` in the JSON body.',
    needs_request=True,
)
COMPRESSED_STREAM = Rule(
    "compressed_stream",
    "Framing",
    meaning="The event stream has a Content-Encoding. tailrace relays it without reading it.",
    cause="A gzip middleware or proxy compresses event streams, which also delivers them in lumps.",
    fix="Exclude `text/event-stream` from compression.",
)
HTTP10_HOP = Rule(
    "http10_hop",
    "Timing",
    meaning="A stream was served to an HTTP/1.0 peer, where a cut can pass for an end.",
    cause="nginx speaks HTTP/1.0 to its upstreams by default.",
    fix="Add `proxy_http_version 1.1;` to nginx's location.",
)
OBSERVER_FAILED = Rule(
    "observer_failed",
    "Timing",
    meaning="The observer raised and was detached. The relay went on, and HTTP framing gave the outcome.",
    cause="A bug in tailrace.",
    fix="Save the answer, confirm it with `tailrace check`, and report it.",
)
OUTPUT_LOOP = Rule(
    "output_loop",
    "Output",
    meaning="The answer did not stop by itself, and its text or reasoning ends in a loop: "
    "a unit of at most 256 characters, at least 8 times and over at least 256 characters.",
    cause="Greedy sampling or a wrong chat template. If many answers loop, the KV cache may hold NaNs.",
    fix="Raise the temperature or a repetition penalty, or restart the worker. "
    "TAILRACE_STOP_LOOPS ends them early.",
    needs_every_event=True,
)
TEXT_GARBLED = Rule(
    "text_garbled",
    "Output",
    meaning="The text has three or more U+FFFD, or three or more `\u0120` between letters.",
    cause="The tokenizer does not fit the model, tokens are decoded one by one, or the worker computes NaNs.",
    fix="Check vLLM's --tokenizer and --tokenizer-mode. If it began in mid-run, restart the worker.",
    needs_request=True,
)
REASONING_ONLY = Rule(
    "reasoning_only",
    "Output",
    meaning="The answer stopped by itself with reasoning, and no text or call.",
    cause="The model never closed its reasoning, or the reasoning parser took the whole answer for it.",
    fix="Check that vLLM's --reasoning-parser fits the model and its chat template.",
    needs_request=True,
    needs_every_event=True,
)
REASONING_LEAKED = Rule(
    "reasoning_leaked",
    "Output",
    meaning="The text has `</think>` with no `<think>` before it.",
    cause="The chat template opens the reasoning, and no parser separates it from the answer.",
    fix="Start vLLM with the model's --reasoning-parser.",
    needs_request=True,
    needs_every_event=True,
)
JSON_INVALID = Rule(
    "json_invalid",
    "Output",
    meaning="JSON was asked for, the answer stopped by itself, and its text is not JSON.",
    cause="The server ignores the format, or its grammar never began, for lack of an end of reasoning.",
    fix="Check the server's support for structured output, and vLLM's --reasoning-parser.",
    needs_request=True,
    needs_every_event=True,
)
VECTOR_INVALID = Rule(
    "vector_invalid",
    "Output",
    meaning="An embedding starts with null or NaN.",
    cause="The model overflows in float16, or the input has no tokens to pool.",
    fix="Do not store these vectors. Use --dtype bfloat16 or float32, and leave out empty inputs.",
)
TOOL_UNKNOWN = Rule(
    "tool_unknown",
    "Tools",
    meaning="A call's name is none of the request's tools.",
    cause="The model made the name up, or the tool parser left markup in it.",
    fix="Check --tool-call-parser. Have the client answer such a call with an error.",
    needs_request=True,
    needs_every_event=True,
)
TOOL_CHOICE_IGNORED = Rule(
    "tool_choice_ignored",
    "Tools",
    meaning="A call was required, and the answer stopped by itself without one.",
    cause="The server does not enforce `tool_choice`, or its parser dropped the call.",
    fix="Check --tool-call-parser and --reasoning-parser, or upgrade the server.",
    needs_request=True,
    needs_every_event=True,
)
TOOL_ID_DUPLICATE = Rule(
    "tool_id_duplicate",
    "Tools",
    meaning="Two calls in one answer have the same id, so their results cannot be told apart.",
    cause="The tool parser takes the ids from the model's text, or makes one id for the whole answer.",
    fix="Upgrade the server, or send `parallel_tool_calls: false`.",
)
SCHEMA_MISMATCH = Rule(
    "schema_mismatch",
    "Output",
    meaning="A finished call's arguments, or JSON text, break a `type`, `required` or `enum` "
    "of the schema that the request gave for them.",
    cause="Nothing held the model to the schema, or the tool parser gave a value the wrong type, "
    "such as a string for a list.",
    fix="Use `strict` tools, and check --tool-call-parser. Have the client answer such a call with an error.",
    needs_request=True,
    needs_every_event=True,
)
TEMPLATE_TOKEN_LEAKED = Rule(
    "template_token_leaked",
    "Output",
    meaning="In the text, an end-of-turn token is followed by a start-of-turn token and a role: "
    "the model writes further turns.",
    cause="The chat template is for another model, or its end-of-turn token does not stop the generation.",
    fix="Check vLLM's --chat-template, and `eos_token_id` in the model's generation_config.json.",
    needs_request=True,
)
FIELD_MISSING = Rule(
    "field_missing",
    "Responses and Messages",
    meaning="The message that opens a Messages stream lacks its `type`, `role` or `usage`.",
    cause="The server leaves out the fields that have their default value.",
    fix="Anthropic's SDK or Claude Code fails on this. Upgrade the server.",
)
PROXY_ERROR_PAGE = Rule(
    "proxy_error_page",
    "Framing",
    meaning="A 502, 503 or 504 is a proxy's own HTML page, and not the server's answer.",
    cause="The proxy could not reach the server, or gave up waiting. The fault lies between the two.",
    fix="Read that proxy's error log. For a 504, ask for a stream, "
    "or raise its timeout: `proxy_read_timeout` in nginx.",
)

RULES: dict[str, Rule] = {rule.name: rule for rule in list(globals().values()) if isinstance(rule, Rule)}
"""All of the above. That puts each in the docs, the metrics and IGNORE_FINDINGS."""
