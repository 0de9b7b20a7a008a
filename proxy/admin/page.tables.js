// Tables whose rows stay where they are while someone points at them, touches them or has the focus in them.

const TOUCH_HOLD_MS = 5000, MAX_ROWS = 1000;
const touch = { box: null, until: 0, isLatest: false };

for (const name of ["pointerdown", "pointermove"]) {
  addEventListener(name, event => { touch.isLatest = event.pointerType === "touch"; });
}
// A finger cannot hover, so its table is held for a while after it lifts.
addEventListener("touchstart", ({ target }) => {
  Object.assign(touch, { box: target.closest(".scroll"), until: Infinity });
  // On the target itself, which still gets these if it has left the document.
  for (const name of ["touchend", "touchcancel"]) target.addEventListener(name, liftFinger, { once: true });
}, { passive: true });

function liftFinger() {
  touch.until = performance.now() + TOUCH_HOLD_MS;
}

// The strongest claim first. After a tap, :hover sticks; after a click, so does :focus.
const CLAIMS = [
  box => touch.isLatest ? box === touch.box && performance.now() < touch.until : box.matches(":hover"),
  box => box.matches(":focus-visible, :has(:focus-visible)"),
  box => !getSelection().isCollapsed && box.contains(getSelection().anchorNode),
  box => box.heldAt && byId("dialog").open,
];

function setBadge(section, text) {
  patch(section.querySelector(".badge") ?? section.appendChild(make("span", "badge")), text);
}

// Whatever `change` does to the panels around it, the table in use keeps its place on the screen.
function steadily(change) {
  const inView = [...document.querySelectorAll(".scroll")].filter(box => {
    const { top, bottom } = box.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  });
  const anchor = CLAIMS.map(claim => inView.find(claim)).find(Boolean);
  const top = anchor?.getBoundingClientRect().top, body = document.body, spacer = byId("spacer");
  body.classList.toggle("anchored", Boolean(anchor));
  change();
  if (!anchor?.isConnected) {
    spacer.style.height = body.style.minHeight = "";
    return;
  }
  const moved = anchor.getBoundingClientRect().top - top;
  if (Math.abs(moved) < 0.5) return;
  // The spacer makes up for what scrolling cannot, at the top of the page, and the body's height at its end.
  const wanted = scrollY + moved - spacer.getBoundingClientRect().height, scroll = Math.max(0, Math.ceil(wanted));
  spacer.style.height = `${scroll - wanted}px`;
  body.style.minHeight = `${scroll + innerHeight}px`;
  scrollTo(scrollX, scroll);
}

function writeRow(line, cells, labels) {
  cells.forEach((content, index) => {
    patch(line.cells[index] ?? withAttributes(line.insertCell(), { "data-label": labels[index] }), content);
  });
  return line;
}

const newRow = key => Object.assign(make("tr"), { key });

// `rows` maps a key to its cells. In a held table, a row that has gone stays, and new ones wait, unless there
// is `markGone`: then the rows are current things, whose cells go on changing and to which new ones are added.
function fill(id, rows, empty, markGone = null) {
  const body = byId(id), box = body.closest(".scroll"), head = body.previousElementSibling;
  const labels = [...head.rows[0].cells].map(cell => cell.textContent);
  const lines = new Map([...body.rows].filter(line => "key" in line).map(line => [line.key, line]));
  box.heldAt = lines.size && CLAIMS.some(claim => claim(box)) ? box.heldAt ?? Date.now() / 1000 : null;
  if (box.heldAt) {
    const waiting = fillHeld(body, lines, rows, labels, markGone);
    setBadge(box.parentNode, `Rows held since ${clock(box.heldAt)}${waiting ? `, ${whole(waiting)} more to show` : ""}`);
    return;
  }
  setBadge(box.parentNode, "");
  head.hidden = !rows.size;
  if (!rows.size) {
    patch(body, make("tr", "empty", make("td", "", empty)));
    return;
  }
  for (const line of [...body.rows]) if (!rows.has(line.key)) line.remove();
  let next = body.firstChild;
  for (const [key, cells] of rows) {
    const line = writeRow(lines.get(key) ?? newRow(key), cells, labels);
    line.style.height = line.className = "";
    if (line === next) next = next.nextSibling;
    else body.insertBefore(line, next);
  }
}

// Returns how many rows are not shown.
function fillHeld(body, lines, rows, labels, markGone) {
  const loose = [...lines.values()].filter(line => !line.style.height);
  const heights = loose.map(line => line.getBoundingClientRect().height);
  loose.forEach((line, index) => { line.style.height = `${heights[index]}px`; });
  const added = [...rows.keys()].filter(key => !lines.has(key));
  if (!markGone) return added.length;
  for (const [key, line] of lines) {
    line.classList.toggle("gone", !rows.has(key));
    if (rows.has(key)) writeRow(line, rows.get(key), labels);
    else markGone(line.cells);
  }
  const fitting = added.slice(0, Math.max(0, MAX_ROWS - lines.size));
  body.append(...fitting.map(key => writeRow(newRow(key), rows.get(key), labels)));
  return added.length - fitting.length;
}
