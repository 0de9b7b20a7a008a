// Talks to tailrace: the polling, the token, what happens when there is no answer, and the buttons.

const PERIOD_MS = 1000, HIDDEN_PERIOD_MS = 10000, STALE_MS = 3000, TIMEOUT_MS = 10000, NOTICE_MS = 15000;
// What was asked before the token was refused must not bring data back, so a refusal replaces this object.
let view = newView();

function newView() {
  return { status: null, answeredAt: null, caller: "", asked: 0, shown: 0, searches: {}, noticeUntil: 0, isStopping: false, isWatched: false };
}

function lock(message) {
  view = newView();
  touch.box = null;
  steadily(() => byId("data").replaceChildren());
  showPills("locked", "bad");
  byId("trouble").className = "alert bad";
  say("trouble", message);
}

// The answer's document, or null if it is not for this view. Throws if tailrace does not answer.
async function ask(path, query = {}, method = "GET") {
  const token = sessionStorage.getItem("token"), asker = view, search = String(new URLSearchParams(query));
  // A header's characters are bytes, and fetch throws on any other.
  const headers = token ? { Authorization: String.fromCharCode(...new TextEncoder().encode(`Bearer ${token}`)) } : {};
  const answer = await fetch(search ? `${path}?${search}` : path, { method, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  // A proxy in front may refuse the token with a page of its own.
  const body = answer.status === 401 ? null : await answer.json();
  if (asker !== view || token !== sessionStorage.getItem("token")) return null;
  byId("login").hidden = answer.status !== 401;
  if (answer.status === 401) lock(token ? "That token was refused." : "This page needs TAILRACE_ADMIN_TOKEN.");
  else if (answer.status === 403) lock(body.error.message);
  else if (answer.status >= 500) throw new Error(`HTTP ${answer.status}`, { cause: body });
  return asker === view ? body : null;
}

// A reload may close the connection once.
const read = (path, query) => ask(path, query).catch(() => ask(path, query));

function showStale() {
  const since = view.answeredAt && clock(view.answeredAt);
  steadily(() => {
    const [state, tone, why] = view.isStopping ? ["stopped", "soft", "was told to stop, and "] : ["no answer", "bad", ""];
    showPills(state, tone);
    byId("trouble").className = `alert ${tone}`;
    say("trouble", since ? `tailrace ${why}has not answered since ${since}. What is shown is from then.` : "tailrace does not answer.");
    byId("dialog")?.close();
    byId("data").disabled = true;
    for (const section of document.querySelectorAll("section")) setBadge(section, `Stale since ${since}`);
  });
}

// A stop with nothing to drain is over between two polls, and would look like a crash. Each answer takes a second.
async function watchForStop(watched) {
  watched.isWatched = true;
  while (watched === view && !view.isStopping) {
    const answer = await read("stopping").catch(() => null);
    if (answer?.stopping === false) continue;
    // A status that is still on its way is from before the stop.
    if (answer?.stopping) Object.assign(view, { isStopping: true, shown: ++view.asked });
    break;
  }
  watched.isWatched = false;
}

function showFresh(status) {
  Object.assign(view, { status, answeredAt: Date.now() / 1000, isStopping: status.draining.includes("shutdown") });
  if (!view.isWatched) watchForStop(view);
  steadily(() => {
    const data = byId("data");
    if (!data.firstChild) data.append(byId("panels").content.cloneNode(true));
    if (data.disabled) for (const section of document.querySelectorAll("section")) setBadge(section, "");
    data.disabled = false;
    say("trouble", "");
    if (Date.now() > view.noticeUntil) say("notice", "");
    showStatus(status, view.caller);
  });
}

async function refresh() {
  const asker = view, number = ++view.asked, caller = view.caller;
  const isNews = () => asker === view && number >= view.shown && caller === view.caller;
  // A frozen tailrace neither answers nor refuses. The request stays open, in case it is only slow.
  const patience = setTimeout(() => isNews() && showStale(), STALE_MS);
  try {
    const status = await read("status", caller ? { client: caller } : {});
    if (!status || !isNews()) return;
    view.shown = number;
    showFresh(status);
  } catch (error) {
    console.debug(error);
    if (isNews()) showStale();
  } finally {
    clearTimeout(patience);
  }
}

async function poll() {
  await refresh();
  setTimeout(pollWhenDue, PERIOD_MS);
}

// A hidden tab still shows the state in its title.
function pollWhenDue() {
  if (document.hidden && Date.now() - 1000 * view.answeredAt < HIDDEN_PERIOD_MS) setTimeout(pollWhenDue, PERIOD_MS);
  else poll();
}

async function act(path, query) {
  const asker = view, unanswered = { error: { message: `tailrace did not answer. The ${path} may still take effect.` } };
  const message = (await ask(path, query, "POST").catch(() => unanswered))?.error?.message ?? "";
  if (asker !== view) return;
  view.noticeUntil = Date.now() + NOTICE_MS;
  steadily(() => say("notice", message));
  if (message) byId("notice").scrollIntoView({ block: "nearest" });
  await refresh();
  if (path === "cancel") for (const panel of ["found", "matches-panel"]) if (byId(panel)?.hidden === false) view.searches[panel]?.();
}

// The question is kept, to be asked again after a cancel. Only a panel's latest one is answered.
async function search(panel, path, query, show) {
  const asker = view, unanswered = { error: { message: "tailrace did not answer. Try again." } };
  const run = view.searches[panel] = async () => {
    const answer = await read(path, query).catch(error => error.cause?.error ? error.cause : unanswered);
    const isWanted = answer && asker === view && view.searches[panel] === run;
    if (isWanted) show(answer);
    return isWanted;
  };
  if (await run()) reveal(panel);
}

function searchHistory(form, isUsage) {
  // A time with no day gets one in the form, where it can be seen and changed. A day with no time is taken whole.
  const today = new Date(Date.now() - 60000 * new Date().getTimezoneOffset()).toISOString().slice(0, 10);
  if (form.sinceTime.value) form.sinceDay.value ||= form.untilDay.value || today;
  if (form.untilTime.value) form.untilDay.value ||= form.sinceDay.value || today;
  const { sinceDay, sinceTime, untilDay, untilTime, ...others } = Object.fromEntries([...new FormData(form)].map(([name, text]) => [name, text.trim()]));
  // The range takes in the whole of its last minute, so that 14:02 through 14:02 finds something.
  const range = {
    since: sinceDay && new Date(`${sinceDay}T${sinceTime || "00:00"}`) / 1000,
    until: untilDay && new Date(`${untilDay}T${untilTime || "23:59"}:59.999`) / 1000,
  };
  const given = fields => Object.entries(fields).filter(([, value]) => isGiven(value));
  if (isUsage) search("usage-panel", "usage", given(range), answer => showUsage(answer, given(others).length > 0));
  else search("matches-panel", "requests", given({ ...range, ...others }), showMatches);
}

// Not `confirm`, which would stop the page, and leave it looking live.
function confirmThen(question, label, path, query) {
  patch(byId("question"), question);
  patch(byId("yes"), label);
  byId("yes").onclick = () => {
    byId("dialog").close();
    act(path, query);
  };
  byId("dialog").showModal();
}

const RESTARTS = {
  off: "Drain, then restart the worker?",
  beside: "Start a new worker, which takes over once it is proved? The old one serves meanwhile.",
  asleep: "Drain, then start a new worker? The old one sleeps meanwhile, and wakes if the new one fails.",
};

function drainQuestion({ settings }) {
  const [delay, timeout] = [settings.TAILRACE_DRAIN_DELAY, settings.TAILRACE_DRAIN_TIMEOUT].map(text => text.replace(/^[\d.]+$/, "$& s"));
  const when = /[1-9]/.test(delay) ? `after ${delay} (DRAIN_DELAY)` : "at once";
  return `Drain tailrace? New and queued requests are refused ${when}. Those at the worker then have ${timeout} (DRAIN_TIMEOUT) to finish, and are cut after that.`;
}

const ACTIONS = {
  drain: () => confirmThen(drainQuestion(view.status), "Drain", "drain"),
  resume: () => act("resume", { unblock: 0 }),
  restart: () => confirmThen(`${RESTARTS[view.status.standby.problem ? "off" : view.status.standby.mode]} Loading the model can take minutes.`, "Restart", "restart"),
  unblock() {
    const { worker, draining } = view.status;
    const question = `Start it although that may not be mended?${draining.includes("operator") ? " This also ends the drain." : ""}`;
    confirmThen(["The worker is blocked:", make("blockquote", "", prose(worker.evidence)), question], "Start it", "resume", { unblock: 1 });
  },
  cancel({ key, id, client }) {
    const question = ["Cancel the request ", make("bdi", "", id), ...client ? [" from ", make("bdi", "", client)] : [], "?"];
    confirmThen(question, "End it", "cancel", { key });
  },
  cancelCaller() {
    const question = ["Cancel every open request from ", make("bdi", "", view.caller), ", queued ones too? It can still send new ones."];
    confirmThen(question, "End them", "cancel", { client: view.caller });
  },
  dismiss: () => byId("dialog").close(),
  async chooseCaller({ client = "" }) {
    view.caller = client === view.caller ? "" : client;
    // The other callers' rows have not ended, so they must not be held and marked.
    steadily(() => byId("requests").replaceChildren());
    await refresh();
    // On a phone, the charts lie between the callers and the table that has changed.
    const rows = byId("requests");
    if (view.caller && rows.getBoundingClientRect().top > innerHeight - 40) rows.closest("section").scrollIntoView({ block: "nearest" });
  },
  lookUp({ id }) {
    byId("wanted").value = id;
    search("found", "requests", { id }, found => showFound(id, found));
  },
  close({ panel }) {
    byId(panel).hidden = true;
  },
};

addEventListener("click", event => {
  const pressed = event.target.closest("button[data-action]:enabled:not([aria-disabled])");
  if (pressed) ACTIONS[pressed.dataset.action](pressed.dataset);
});
addEventListener("submit", event => {
  event.preventDefault();
  if (event.target.id === "search") {
    ACTIONS.lookUp({ id: byId("wanted").value.trim() });
    return;
  }
  if (event.target.id === "filters") {
    searchHistory(event.target, event.submitter?.id === "add-up");
    return;
  }
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("token").value = "";
  refresh();
});
addEventListener("visibilitychange", () => document.hidden || refresh());
poll();
