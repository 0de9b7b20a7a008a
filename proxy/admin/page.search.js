// What /requests says about one id.

const LABEL = /^["'`‘“]?(x-request-id|request_id|response_id|id)["'`’”]?\s*[:=]/i;

// An id as it is copied from a header, a log line or a chat. `tailrace show` takes the same forms.
const bareId = pasted => pasted.replace(LABEL, "").replace(/^[\s"'`‘’“”]+|[\s"'`‘’“”]*,?$/g, "");

const part = (className, title, ...content) => make("div", className, make("h3", "", title), ...content);

function stillOpen({ waiting_for, events, silent_s }) {
  const progress = known(silent_s, silent => ` It had ${whole(events)} events, the last of them ${span(silent)} before.`);
  return make("p", "", make("strong", "calm", "open"), ` When it was looked up, it waited for: ${waiting_for.replace("_", " ")}.${progress}`);
}

function captureOf({ request, response, curl, problem }) {
  return part("wide capture", "Capture", problem && make("p", "warn", prose(problem)),
    facts([["Request", request], ["Response", response]]), curl && make("pre", "", curl));
}

function account(request) {
  const sampling = Object.entries(request.sampling).map(([name, value]) => [name, JSON.stringify(value)]);
  const tokens = [known(request.input_tokens, count => `${whole(count)} in`), known(request.output_tokens, count => `${whole(count)} out`)];
  const changes = request.worker.map(({ at, state, evidence }) =>
    [clock(at), [make("span", toneOf(state), state), " ", ...prose(evidence)]]);
  return make("article", "",
    make("div", "wide", request.live ? stillOpen(request.live) : whatHappened(request, request.explanations)),
    part("request", "Request", facts([
      ["Id", request.request_id], ["Answer id", request.response_id], ["Caller", request.caller ?? "unnamed"],
      ["From", request.peer], ["User agent", request.user_agent], ["Started", clock(request.started_at)],
      ["Route", [request.method, request.path].filter(Boolean).join(" ")], ["Model", request.model], ["Status", request.status],
      ["Tokens", tokens.filter(Boolean).join(", ")], ["Finish", request.finish_reasons?.filter(Boolean).join(", ")],
      ["Trace id", request.trace_id],
    ])),
    part("timeline", "Timeline", facts(request.timeline.map(({ after_s, what }) => [`+ ${span(after_s)}`, what]))),
    part("sampling", "Sampling parameters", sampling.length ? facts(sampling) : make("p", "soft", "None were recorded.")),
    part("worker", "The worker meanwhile", changes.length ? facts(changes) : make("p", "soft", "Nothing was recorded.")),
    request.capture && captureOf(request.capture));
}

function showFound(id, { requests = [], more, error }) {
  const shared = `${more ? "More than " : ""}${requests.length} requests have this id. Open ones come first, then the newest.`;
  patch(byId("found-at"), `for ${id}, at ${clock(Date.now() / 1000)}`);
  byId("accounts").replaceChildren(make("p", "", error?.message, requests.length > 1 && shared), ...requests.map(account));
  byId("found").hidden = false;
  byId("found").focus({ preventScroll: true });
  byId("found").scrollIntoView({ block: "nearest" });
}
