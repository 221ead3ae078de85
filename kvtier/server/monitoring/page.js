"use strict";
// Session ids are anyone's text, so all text enters the page as text nodes, never as markup.

const PERIOD_MS = 2000;
const TIMEOUT_MS = 8000;
const WIDE_COLUMNS = 5;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const byId = (id) => document.getElementById(id);

let token = "";
let shownAt = null;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function makeSvg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function bar({ fill, text }) {
  const level = make("span");
  level.style.width = `${100 * fill}%`;
  return make("div", "bar", make("span", "track", level), make("span", "", text));
}

function panel({ title, columns, aligns, rows }) {
  const row = (tag, cells) =>
    make("tr", "", ...cells.map((value, at) => {
      const isText = typeof value === "string";
      const cell = make(tag, aligns[at] === ">" ? "figure" : "", isText ? value : bar(value));
      if (isText && value.length > 24) cell.title = value;
      return cell;
    }));
  const head = make("thead", "", row("th", columns));
  const body = rows.length
    ? make("table", "", head, make("tbody", "", ...rows.map((cells) => row("td", cells))))
    : make("p", "empty", "None lately.");
  return make("section", columns.length > WIDE_COLUMNS ? "wide" : "", make("h2", "", title), body);
}

// The least of 1, 2, 5, 10, 20... that holds the value.
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return [1, 2, 5, 10].map((step) => step * power).find((top) => top >= value);
}

function chart({ title, ages, lines }) {
  const top = ceiling(Math.max(0, ...Object.values(lines).flat()));
  const minutes = Math.max(1, Math.ceil((ages[0] ?? 0) / 60));
  const heading = make("h2", "", title);
  const plot = makeSvg("svg", {
    viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img", "aria-label": title,
  });
  Object.entries(lines).forEach(([name, values], number) => {
    const points = values.map((value, at) => `${1 - ages[at] / (60 * minutes)},${1 - value / top}`);
    plot.append(makeSvg("polyline", { class: `line${number}`, points: points.join(" ") }));
    heading.append(make("span", `key line${number}`, name));
  });
  const times = make("div", "axis", make("span", "", `${minutes} min ago`), make("span", "", "now"));
  return make("section", "", heading, make("div", "axis", compact.format(top)), plot, times);
}

function show(data) {
  document.title = `kvtier ${data.host}`;
  byId("host").textContent = data.host;
  byId("summary").textContent = data.summary;
  byId("problems").replaceChildren(...data.problems.map((text) => make("p", "problem", text)));
  byId("figures").replaceChildren(...Object.entries(data.figures).map(
    ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value))));
  byId("charts").replaceChildren(...data.charts.map(chart));
  const scrolled = [...byId("panels").children].map((one) => one.scrollLeft);
  byId("panels").replaceChildren(...data.panels.map(panel));
  scrolled.forEach((left, at) => byId("panels").children[at]?.scrollTo(left, 0));
  shownAt = new Date();
}

function setState(state, trouble = "") {
  const isLocked = state === "locked";
  if (isLocked) shownAt = null;
  byId("state").textContent = state;
  byId("state").classList.toggle("live", state === "live");
  byId("trouble").textContent = trouble;
  byId("trouble").hidden = !trouble;
  byId("login").hidden = !isLocked;
  byId("board").hidden = !shownAt;
  byId("board").classList.toggle("stale", state === "offline");
  if (isLocked) byId("token").focus();
}

// Says whether to go on. Once a token is refused, only a new one is worth sending.
async function refresh() {
  try {
    const response = await fetch("page.json", {
      headers: token ? { Authorization: `Bearer ${token}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    if (response.status === 401) {
      setState("locked", token && "The daemon does not know this token.");
      return false;
    }
    if (response.status === 403) {
      setState("locked", `Refused: ${await response.text()}`);
      return false;
    }
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    const data = await response.json();
    // Redrawing would take away what someone is about to copy.
    const isSelecting = shownAt && !getSelection().isCollapsed;
    if (!isSelecting) show(data);
    setState(isSelecting ? "paused while text is selected" : "live");
  } catch (error) {
    const age = shownAt ? ` These figures are from ${shownAt.toLocaleTimeString()}.` : "";
    setState("offline", `The daemon does not answer (${error.message}).${age}`);
  }
  return true;
}

async function follow() {
  while ((document.hidden && shownAt) || (await refresh())) {
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token = byId("token").value.trim();
  byId("token").value = "";
  // No header can carry anything else.
  if (/^[!-~]+$/.test(token)) {
    setState("connecting");
    follow();
  } else {
    setState("locked", "A token has only ASCII letters, digits and signs.");
  }
});
follow();
