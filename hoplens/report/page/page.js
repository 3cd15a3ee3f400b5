"use strict";

const PRINT_WIDTH = 680;
const config = { responsive: true, displayModeBar: false, showTips: false };
const shownCharts = () => document.querySelectorAll(".view:not([hidden]) .chart");

function draw(chart, overrides = {}) {
  const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
  // On a touch screen a drag must scroll the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  Plotly.newPlot(chart, data, { ...layout, ...overrides }, config);
}

for (const button of document.querySelectorAll(".choices button")) {
  button.addEventListener("click", () => {
    for (const other of button.parentElement.children) {
      const view = document.getElementById(other.getAttribute("aria-controls"));
      other.setAttribute("aria-pressed", other === button);
      view.hidden = other !== button;
      for (const chart of view.querySelectorAll(".chart")) {
        if (view.hidden) Plotly.purge(chart);
        else draw(chart);
      }
    }
  });
}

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
