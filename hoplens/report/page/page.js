"use strict";

const PRINT_WIDTH = 680;
const LEAST_SPAN_MS = 10;
const MOST_SPAN_MS = 1e12;
const LEAST_PINCH = 0.03;
/** For each key: the new span over the old, and the move of the middle as a share of the old. */
const MOVES = { "+": [0.5, 0], "=": [0.5, 0], "-": [2, 0], ArrowLeft: [1, -0.25], ArrowRight: [1, 0.25] };
const touchScreen = matchMedia("(pointer: coarse)").matches;
// Plotly takes a pinch's two fingers for a double click, which would undo the zoom.
const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: !touchScreen && "reset" };
const shownCharts = () => document.querySelectorAll(".view:not([hidden]) .chart");

function draw(chart, overrides = {}) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  // On a touch screen a drag must scroll the page.
  if (touchScreen) layout.dragmode = false;
  Plotly.newPlot(chart, data, { ...layout, ...overrides }, config);
}

function show(view) {
  const section = view.closest("section");
  for (const button of section.querySelectorAll(".choices button")) {
    button.setAttribute("aria-pressed", button.getAttribute("aria-controls") === view.id);
  }
  for (const other of section.querySelectorAll(".view")) {
    other.hidden = other !== view;
    for (const chart of other.querySelectorAll(".chart")) {
      if (other.hidden) Plotly.purge(chart);
      else draw(chart);
    }
  }
}

/** Bring a view or an incident onto the screen. `range` is the part of the time axis to show. */
function reveal(id, range) {
  const target = document.getElementById(id);
  if (target?.matches("details")) target.open = true;
  else if (target?.matches(".view")) show(target);
  else return;
  const chart = target.querySelector(".chart");
  if (chart && range) Plotly.relayout(chart, { "xaxis.range": range });
  target.scrollIntoView();
}

// Plotly's times are text without a zone.
const toNumber = (value) =>
  typeof value === "string" ? Date.parse(`${value.replace(" ", "T").padEnd(16, "T00:00")}Z`) : value;
const toTime = (ms) => new Date(ms).toISOString().slice(0, -1).replace("T", " ");
const rangeOf = (axis) => axis.range.map(toNumber);

function setRange(chart, [from, to]) {
  const timed = chart.layout.xaxis.type === "date";
  if (timed && (to - from < LEAST_SPAN_MS || to - from > MOST_SPAN_MS)) return;
  Plotly.relayout(chart, { "xaxis.range": timed ? [toTime(from), toTime(to)] : [from, to] });
}

function press(chart, key) {
  if (key === "0") return draw(chart);
  const [scale, shift] = MOVES[key];
  const [from, to] = rangeOf(chart.layout.xaxis);
  const middle = (from + to) / 2 + shift * (to - from);
  const half = (scale * (to - from)) / 2;
  setRange(chart, [middle - half, middle + half]);
}

/** Two fingers keep the points under them, which zooms and pans at once. One finger scrolls the page. */
function followPinch(chart) {
  let held = null;
  const places = (event) => {
    const box = chart.querySelector(".nsewdrag").getBoundingClientRect();
    return [...event.touches].map((touch) => (touch.clientX - box.left) / box.width).sort((a, b) => a - b);
  };
  const begin = (event) => {
    if (event.touches.length !== 2) return (held = null);
    const [from, to] = rangeOf(chart.layout.xaxis);
    held = places(event).map((place) => from + place * (to - from));
  };
  const move = (event) => {
    if (!held || event.touches.length !== 2) return;
    if (event.cancelable) event.preventDefault();
    const [left, right] = places(event);
    if (right - left < LEAST_PINCH || held[0] === held[1]) return;
    const span = (held[1] - held[0]) / (right - left);
    setRange(chart, [held[0] - left * span, held[0] + (1 - left) * span]);
  };
  chart.addEventListener("touchstart", begin, { capture: true, passive: true });
  chart.addEventListener("touchmove", move, { capture: true, passive: false });
}

for (const chart of document.querySelectorAll(".chart")) {
  followPinch(chart);
  chart.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in MOVES || event.key === "0")) return;
    event.preventDefault();
    press(chart, event.key);
  });
}

addEventListener("click", ({ target }) => {
  if (target.matches(".choices button")) show(document.getElementById(target.getAttribute("aria-controls")));
  if (target.matches(".zoom button")) press(target.closest(".view").querySelector(".chart"), target.dataset.key);
  if (target.matches(".ways a")) {
    const { from, to } = target.dataset;
    followed = target.hash;
    reveal(target.hash.slice(1), from && [from, to]);
  }
});

// Back, forward, and an address that names a view. A link that was just followed has its zoom already.
let followed = null;
addEventListener("hashchange", () => {
  if (location.hash !== followed) reveal(location.hash.slice(1));
  followed = null;
});

let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details:not([open])")];
  for (const details of folded) details.open = true;
  for (const chart of shownCharts()) draw(chart, { width: PRINT_WIDTH });
});
addEventListener("afterprint", () => {
  for (const details of folded) details.open = false;
  for (const chart of shownCharts()) draw(chart);
});

for (const chart of shownCharts()) draw(chart);
reveal(location.hash.slice(1));
