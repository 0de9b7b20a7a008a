// What /status says, panel by panel.

const DRAIN_CAUSES = { operator: "at an operator's request", restart: "for a restart of the worker", shutdown: "for a shutdown" };
const LONG_SILENCE_S = 10;

const lookUpButton = id => button("link id", id, "lookUp", { id });
const outcomeOf = ({ outcome, reason }) => [outcome, reason].filter(Boolean).join("/");

function showPills(state, tone, drain = "") {
  patch(byId("state"), state);
  byId("state").className = `pill ${tone}`;
  say("drain-state", drain);
  document.title = `tailrace: ${[drain, state].filter(Boolean).join(", ")}`;
}

function gpuErrors(gpu) {
  const xids = Object.entries(gpu.xids).map(([xid, count]) => `Xid ${xid}${count > 1 ? ` (${count} times)` : ""}`);
  return [gpu.lost && "lost", gpu.ecc_uncorrected && `${gpu.ecc_uncorrected} ECC`, ...xids].filter(Boolean).join(", ");
}

function drainInWords({ draining, drain_phase: phase, live }) {
  const causes = draining.map(cause => DRAIN_CAUSES[cause] ?? cause).join(" and ");
  if (phase === "drained") return [`Drained ${causes}.`, "No request is at the worker, and new ones do not reach it."];
  const gate = phase === "announced" ? "/readyz fails, but new requests are still taken." : "New requests do not reach the worker.";
  return [`Draining ${causes}.`, `${gate} Still open: ${whole(live)}.`];
}

// A new worker takes minutes to start, and its state says nothing of why the last one went.
function showLastFailure({ state, evidence, history }) {
  const loss = history.find(change => change.state === "stopping" && ![null, "operator", "idle"].includes(change.reason));
  const isUntold = loss && !evidence.includes(loss.worker_error ?? loss.evidence);
  say("last-failure", isUntold && [`Last failure, at ${clock(loss.at)}: `, ...prose(loss.evidence)]);
  byId("last-failure").className = ["ready", "idle"].includes(state) ? "soft" : "bad";
}

function showState(status) {
  const { worker, draining, gpus, gpu_problem } = status, isStopping = draining.includes("shutdown");
  const drain = draining.length ? status.drain_phase === "drained" ? "drained" : "draining" : "";
  const isBlocked = worker.state === "blocked";
  showPills(`worker ${worker.state}`, toneOf(worker.state), drain);
  patch(byId("evidence"), isBlocked ? "" : prose(worker.evidence));
  patch(byId("version"), `Version ${status.version}.`);
  patch(byId("zone"), zoneInWords());
  showLastFailure(worker);
  byId("drain").disabled = draining.includes("operator") || isStopping;
  byId("resume").disabled = !draining.includes("operator") || isStopping;
  byId("restart").disabled = draining.includes("restart") || isStopping || isBlocked;

  const alert = (tone, title, text, ...more) =>
    make("div", `alert ${tone}`, make("strong", "", title), " ", make("span", "ink", prose(text)), ...more);
  const unblock = Object.assign(button("", "Start it anyway…", "unblock"), { id: "unblock", disabled: isStopping });
  patch(byId("alerts"),
    isBlocked && alert("bad", "The worker is blocked.", worker.evidence, unblock),
    worker.restart_problem && alert("bad", "The last restart failed.", worker.restart_problem),
    worker.fallback && alert("warn", "The changed worker command failed, so the last good one is used.", worker.fallback.evidence),
    gpu_problem && alert("bad", "The GPUs cannot be read.", gpu_problem),
    gpus.filter(gpuErrors).map(gpu => alert("bad", `GPU ${gpu.index}: ${gpuErrors(gpu)}.`, gpu.fault ?? "")),
    drain && alert("warn", ...drainInWords(status)));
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
    make("span", gpuErrors(gpu) ? "bad" : "soft", gpuErrors(gpu) || "none seen"),
  ]]));
  const markGone = cells => [...cells].slice(1).forEach((cell, index) => patch(cell, index ? "" : "no reading"));
  fill("gpus", rows, gpu_problem ? make("span", "bad", prose(gpu_problem)) : "No GPU is watched.", markGone);
}

function showCallers({ callers, slots }, chosen) {
  patch(byId("slots"), `${whole(slots.inflight)} of ${whole(slots.max_inflight)} slots, `,
    make("span", slots.queued ? "warn" : "", `${whole(slots.queued)} of ${whole(slots.max_queue)} queued`));
  const queued = new Map(Object.entries(slots.queued_by_caller));
  const name = client => client
    ? withAttributes(button("link", client, "chooseCaller", { client }), { "aria-pressed": client === chosen })
    : make("span", "soft", "unnamed");
  const rows = new Map(callers.map(({ client, live }) => [client, [name(client), whole(live), whole(queued.get(client ?? "") ?? 0)]]));
  fill("callers", rows, "No request is open.", cells => [...cells].slice(1).forEach(cell => patch(cell, "0")));
}

function showRequests({ live, requests }, chosen) {
  const some = `${whole(requests.length)} of ${whole(live)}`;
  patch(byId("live"), chosen ? `${some}, from ${chosen}` : live > requests.length ? `the oldest ${some}` : whole(live));
  byId("all-callers").hidden = !chosen;
  const rows = new Map(requests.map(({ key, request_id: id, client, silent_s, waiting_for, ...request }) => [key, [
    lookUpButton(id), client, request.model, request.path, span(request.age_s), known(request.events, whole),
    make("span", silent_s > LONG_SILENCE_S ? "warn" : "", known(silent_s, span)),
    make("span", waiting_for === "worker" ? "" : "warn", waiting_for.replace("_", " ")),
    button("", "Cancel", "cancel", { key, id, client: client ?? "" }),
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
  const outcome = outcomeOf(request), own = explanations.find(({ name }) => name === outcome);
  const error = [request.error_type, request.error_code].filter(isGiven).join(" ");
  const answered = request.outcome === "http_error" && `HTTP ${request.status}`;
  const advice = told => told ? [["Cause", prose(told.cause)], ["Fix", prose(told.fix)]] : [];
  const finding = name => {
    const told = explanations.find(one => one.name === name);
    return [make("p", "", make("strong", "warn", name), " ", told && prose(told.meaning)), facts(advice(told))];
  };
  return make("div", "told",
    make("p", "", make("strong", toneOf(request.outcome), outcome), " ", request.message ?? (own && prose(own.meaning))),
    facts([["Error", [answered, error].filter(Boolean).join(", ")], ["Worker", known(request.worker_then, prose)], ...advice(own)]),
    (request.findings ?? []).flatMap(finding));
}

// Groups have a table of their own, so that a flood of refusals never pushes a cut request out of view.
function showFailures({ recent_failures, explanations }) {
  const single = new Map(), groups = new Map();
  for (const failure of recent_failures) {
    const { at, first_at, count, request_id: id, findings } = failure, names = [outcomeOf(failure), ...findings ?? []];
    const told = names.filter(name => explanations[name]).map(name => ({ name, ...explanations[name] }));
    const cells = [
      [make("p", "", clock(at)), count > 1 && make("p", "", make("strong", "", `${whole(count)} times`)),
        count > 1 && make("p", "soft", `since ${clock(first_at)}`)],
      [lookUpButton(id), ...[failure.client ?? failure.peer, failure.model].map(name => make("p", "soft", name))],
      whatHappened(failure, told),
    ];
    const isGroup = count > 1 || failure.outcome === "rejected" || failure.reason === "client_closed";
    if (isGroup) groups.set(`${first_at} ${failure.reason}`, cells);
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
