// Words, numbers and elements. Clients choose much of what is shown, so all of it goes in as text nodes.

const TONES = {
  ready: "good", completed: "good", cancelled: "soft", stopped: "soft", starting: "calm", idle: "calm", asleep: "calm",
  suspect: "warn", silent: "warn", backoff: "warn", stopping: "warn", rejected: "warn", http_error: "warn",
};
const byId = id => document.getElementById(id);
const toneOf = name => TONES[name] ?? "bad";
const isGiven = value => value !== null && value !== undefined && value !== false && value !== "";
const known = (value, format) => isGiven(value) ? format(value) : "";
const whole = number => Math.round(number).toLocaleString("en");
const figure = number => number >= 100 ? whole(number) : String(Number(number.toPrecision(2)));

function span(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const TIME = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const DAY_AND_YEAR = new Intl.DateTimeFormat("en", { dateStyle: "medium" });

// The log, the commands and tailrace's own sentences give times in UTC.
function zoneInWords() {
  const offset = new Intl.DateTimeFormat("en", { timeZoneName: "shortOffset" }).formatToParts().at(-1).value;
  return `Times are in ${offset.replace(/^GMT(\+0$)?/, "UTC")}.`;
}

function clock(at) {
  const date = new Date(at * 1000), now = new Date();
  if (date.toDateString() === now.toDateString()) return TIME.format(date);
  return `${(date.getFullYear() === now.getFullYear() ? DAY : DAY_AND_YEAR).format(date)} ${TIME.format(date)}`;
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.flat().filter(isGiven));
  return element;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// `action` is one of ACTIONS, which is called with `values`.
function button(className, label, action, values = {}) {
  const element = make("button", className, label);
  Object.assign(element.dataset, { action, ...values });
  return element;
}

// For tailrace's own sentences, in which backticks mark code.
const prose = text => text.split(/`([^`]+)`/).map((part, index) => index % 2 ? make("code", "", part) : part);

function facts(pairs) {
  const given = pairs.filter(([, value]) => isGiven(value));
  return make("dl", "", given.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]));
}

// Changes only what differs, so that focus, selected text and a click in progress survive a refresh.
function patch(parent, ...children) {
  const wanted = children.flat().filter(isGiven).map(child => child instanceof Node ? child : new Text(child));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
}

function say(id, text) {
  patch(byId(id), text);
  byId(id).hidden = !text;
}
