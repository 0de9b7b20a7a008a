// What /status says, panel by panel, and what the history says when it is asked.

const LONG_SILENCE_S = 10;

const lookUpButton = id => button("link id", id, "lookUp", { id });
const cancelButton = ({ key, request_id: id, client }) => button("", "Cancel", "cancel", { key, id, client: client ?? "" });
const toneOfEnd = ({ outcome, status }) => outcome === "http_error" && status >= 500 ? "bad" : toneOf(outcome);

function showPills(state, tone, drain = "") {
  patch(byId("state"), state);
  byId("state").className = `pill ${tone}`;
  say("drain-state", drain);
  document.title = `tailrace: ${[drain, state].filter(Boolean).join(", ")}`;
}

function showLastFailure({ last_failure: loss, worker }) {
  say("last-failure", loss && [`Last failure, at ${clock(loss.at)}: `, ...prose(loss.evidence)]);
  say("last-cause", loss?.cause && prose(`${loss.cause} ${loss.fix}`));
  byId("last-cause").className = byId("last-failure").className = ["ready", "idle", "asleep"].includes(worker.state) ? "soft" : "bad";
}

function showState(status) {
  const { worker, draining, gpus, state, notices } = status, isStopping = draining.includes("shutdown");
  const drain = draining.length ? state.name : "";
  const isBlocked = worker.state === "blocked";
  const condition = status.streams_silent_s ? "silent" : worker.state;
  showPills(`worker ${condition}`, toneOf(condition), drain);
  patch(byId("evidence"), isBlocked ? "" : prose(worker.evidence));
  patch(byId("version"), `Version ${status.version}.`);
  patch(byId("zone"), zoneInWords());
  showLastFailure(status);
  say("standby", status.standby.message && prose(status.standby.message));
  byId("standby").className = status.standby.state === "ready" ? "good" : "warn";
  say("probe", status.answer_probe.state === "off" && prose(status.answer_probe.message));
  say("recovery", status.recovery.on && ["Recovery: ", ...prose(status.recovery.message)]);
  byId("drain").disabled = draining.includes("operator") || isStopping;
  byId("resume").disabled = !draining.includes("operator") || isStopping;
  byId("restart").disabled = draining.includes("restart") || isStopping || isBlocked;

  const alert = (tone, title, text, ...more) =>
    make("div", `alert ${tone}`, make("strong", "", title), " ", make("span", "ink", prose(text)), ...more);
  const unblock = Object.assign(button("", "Start it anyway…", "unblock"), { id: "unblock", disabled: isStopping });
  patch(byId("alerts"),
    isBlocked && alert("bad", "The worker is blocked.", worker.evidence, unblock),
    notices.map(({ tone, title, text }) => alert(tone, `${title}.`, text)),
    gpus.filter(gpu => gpu.errors).map(gpu => alert("bad", `GPU ${gpu.index}: ${gpu.errors}.`, "")),
    drain && alert("warn", `tailrace is ${drain} (${draining.join(", ")}):`, state.text));
}

function showWorker({ worker }) {
  const restarts = Object.entries(worker.restarts).filter(([, count]) => count).map(([why, count]) => `${count} ${why}`);
  patch(byId("restarts"), restarts.length ? `restarts: ${restarts.join(", ")}` : "no restarts");
  fill("history", new Map(worker.history.map(({ at, state, evidence }) =>
    [`${at} ${state}`, [clock(at), make("span", toneOf(state), state), prose(evidence)]])), "None.");
}

function showGpus({ gpus, gpu_problem }) {
  const gib = bytes => (bytes / 2 ** 30).toFixed(1);
  const rows = new Map(gpus.map(gpu => [gpu.index, [
    [gpu.index, gpu.name].filter(isGiven).join(": "),
    known(gpu.memory_used_bytes, used => `${gib(used)} of ${gib(gpu.memory_total_bytes)} GiB`),
    known(gpu.utilization_ratio, ratio => `${Math.round(100 * ratio)}%`),
    known(gpu.temperature_celsius, heat => `${heat} °C`),
    known(gpu.power_watts, watts => `${Math.round(watts)} W`),
    make("span", gpu.errors ? "bad" : "soft", gpu.errors || "none seen"),
  ]]));
  const markGone = cells => [...cells].slice(1).forEach((cell, index) => patch(cell, index ? "" : "no reading"));
  fill("gpus", rows, gpu_problem ? make("span", "bad", prose(gpu_problem)) : "No GPU is watched.", markGone);
}

function showCallers({ callers, slots, engine }, chosen) {
  patch(byId("slots"), `${whole(slots.inflight)} of ${whole(slots.max_inflight)} slots, `,
    make("span", slots.queued ? "warn" : "", `${whole(slots.queued)} of ${whole(slots.max_queue)} queued`),
    engine && [`. The engine runs ${whole(engine.running)}, and `, make("span", engine.waiting ? "warn" : "", `has ${whole(engine.waiting)} waiting`)]);
  const name = client => client
    ? withAttributes(button("link", client, "chooseCaller", { client }), { "aria-pressed": client === chosen })
    : make("span", "soft", "unnamed");
  const use = ({ inflight, max_inflight: cap }) => cap === 0 ? "shut out" : whole(inflight) + known(cap, () => ` of ${whole(cap)}`);
  const rows = new Map(callers.map(caller => [caller.client, [
    name(caller.client), whole(caller.live), whole(caller.queued), use(caller), `${caller.priority}${caller.preemptible ? ", preemptible" : ""}`,
  ]]));
  fill("callers", rows, "No request is open.", cells => [...cells].slice(1, 4).forEach(cell => patch(cell, "0")));
}

function showRequests({ live, requests }, chosen) {
  const some = `${whole(requests.length)} of ${whole(live)}`;
  patch(byId("live"), chosen ? `${some}, from ${chosen}` : live > requests.length ? `the oldest ${some}` : whole(live));
  byId("all-callers").hidden = byId("cancel-caller").hidden = !chosen;
  byId("cancel-caller").disabled = !requests.length;
  const rows = new Map(requests.map(({ key, request_id: id, client, silent_s, waiting_for, ...request }) => [key, [
    lookUpButton(id), client, request.model, request.path, span(request.age_s), known(request.events, whole),
    make("span", silent_s > LONG_SILENCE_S ? "warn" : "", known(silent_s, span)),
    make("span", waiting_for === "worker" ? "" : "warn", [waiting_for.replace("_", " "), request.why].filter(Boolean).join(": ")),
    cancelButton({ key, request_id: id, client }),
  ]]));
  fill("requests", rows, "None.", cells => {
    const [silence, waiting, cancel] = [...cells].slice(-3);
    patch(silence);
    patch(waiting, make("strong", "", "ended"));
    // A button that is really disabled would lose the focus.
    cancel.firstChild.setAttribute("aria-disabled", true);
  });
}

// `explanations` are this request's: that of its outcome, if there is one, and those of its findings.
function whatHappened(request, explanations) {
  const outcome = request.verdict, own = explanations.find(({ name }) => name === outcome);
  const error = [request.error_type, request.error_code].filter(isGiven).join(" ");
  const answered = request.outcome === "http_error" && `HTTP ${request.status}`;
  const advice = told => told ? [["Cause", prose(told.cause)], ["Fix", prose(told.fix)]] : [];
  const finding = name => {
    const told = explanations.find(one => one.name === name);
    return [make("p", "", make("strong", "warn", name), " ", told && prose(told.meaning)), facts(advice(told))];
  };
  return make("div", "told",
    make("p", "", make("strong", toneOfEnd(request), outcome), " ", request.message ?? (own && prose(own.meaning))),
    facts([["Error", [answered, error].filter(Boolean).join(", ")], ["Worker", known(request.worker_then, prose)], ...advice(own)]),
    (request.findings ?? []).flatMap(finding));
}

// Groups have a table of their own, so that a flood of refusals never pushes a cut request out of view.
function showFailures({ recent_failures, explanations }) {
  const single = new Map(), groups = new Map();
  for (const failure of recent_failures) {
    const { at, first_at, count, request_id: id, findings } = failure, names = [failure.verdict, ...findings ?? []];
    const caller = failure.client || failure.peer;
    const told = names.filter(name => explanations[name]).map(name => ({ name, ...name === failure.verdict && failure.explanation || explanations[name] }));
    const cells = [
      [make("p", "", clock(at)), count > 1 && make("p", "", make("strong", "", `${whole(count)} times`)),
        count > 1 && make("p", "soft", `since ${clock(first_at)}`)],
      [lookUpButton(id), ...[caller, failure.model].map(name => make("p", "soft", name))],
      whatHappened(failure, told),
    ];
    if (failure.is_group) groups.set(`${first_at} ${failure.reason} ${caller}`, cells);
    else single.set(`${at} ${id}`, cells);
  }
  fill("failures", single, "None.");
  // By their start, or two groups that both grow would keep changing places.
  fill("groups", new Map([...groups].sort(([one], [other]) => parseFloat(other) - parseFloat(one))), "None.");
}

function showStatus(status, chosenCaller) {
  for (const show of [showState, showCharts, showCallers, showGpus, showRequests, showFailures, showWorker]) {
    show(status, chosenCaller);
  }
}

const part = (className, title, ...content) => make("div", className, make("h3", "", title), ...content);

const stillOpen = ({ so_far }) => make("p", "", make("strong", "calm", "open"), ` When it was looked up: ${so_far}`);

function captureOf({ request, response, curl, problem }) {
  return part("wide capture", "Capture", problem && make("p", "warn", prose(problem)),
    facts([["Request", request], ["Response", response]]), curl && make("pre", "", curl));
}

function account(request) {
  const sampling = Object.entries(request.sampling).map(([name, value]) => [name, JSON.stringify(value)]);
  const changes = request.worker.map(({ at, state, evidence }) =>
    [clock(at), [make("span", toneOf(state), state), " ", ...prose(evidence)]]);
  return make("article", "",
    make("div", "wide", request.live ? [stillOpen(request), cancelButton(request.live)] : whatHappened(request, request.explanations)),
    part("request", "Request", facts([
      ["Id", request.request_id], ["Answer id", request.response_id], ["Caller", request.caller ?? "unnamed"],
      ["User", request.user], ["From", request.peer], ["User agent", request.user_agent], ["Started", clock(request.started_at)],
      ["Route", [request.method, request.path].filter(Boolean).join(" ")], ["Model", request.model],
      ...Object.entries(request.facts),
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
}

function reveal(id) {
  const panel = byId(id);
  panel.hidden = false;
  panel.querySelector(".scroll")?.scrollTo(0, 0);
  panel.focus({ preventScroll: true });
  // The nearest edge of a tall panel above the screen is its end.
  panel.scrollIntoView({ block: "nearest" });
  if (panel.getBoundingClientRect().top < document.querySelector("header").offsetHeight) panel.scrollIntoView();
}

// The range is the one that tailrace took, which may be wider than the one asked for.
function showResult(table, { since, until, error }, rows, remark) {
  const range = `from ${known(since, clock) || "the history's start"} to ${clock(until ?? Date.now() / 1000)}`;
  patch(byId(`${table}-range`), !error && [range, remark].filter(isGiven).join(", "));
  // Rows that are held would outstay the search that found them.
  byId(table).replaceChildren();
  fill(table, new Map(rows.entries()), error ? make("span", "bad", prose(error.message)) : "None.");
}

function showMatches({ requests = [], more, whole_since, ...answer }) {
  const ending = ({ verdict, findings, ...request }) =>
    [make("span", toneOfEnd(request), verdict), ...(findings ?? []).map(name => make("span", "warn", ` ${name}`))];
  const rows = requests.map(request => [
    lookUpButton(request.request_id), clock(request.started_at), request.caller, request.user,
    known(request.live?.age_s ?? request.duration_s, span), known(request.output_tokens, whole),
    request.live ? make("span", "calm", "open") : ending(request), request.live && cancelButton(request.live),
  ]);
  const gone = whole_since > (answer.since ?? 0) ? `, but some from before ${clock(whole_since)} have left the history` : "";
  const count = whole(rows.length);
  showResult("matches", answer, rows, more ? `only the newest ${count}: narrow the search to see the others` : `${count} found${gone}`);
}

function showUsage({ usage = [], ...answer }, hasOtherFilters) {
  showResult("usage", answer, usage.map(({ client, requests, input_tokens, output_tokens, uncounted }) =>
    [client || make("span", "soft", "unnamed"), ...[requests, input_tokens, output_tokens, uncounted].map(whole)]),
    hasOtherFilters && "for all callers, users and outcomes: usage is narrowed only by time");
}
