"use strict";

const { runs, repeats, charts, settings } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b7280"];
const OPTIONS = { responsive: true, displayModeBar: false };
const colour = (index) => COLOURS[index % COLOURS.length];
// Runs that differ only in their seed share a colour, and are drawn faintly behind their mean.
const repeatOf = (index) => repeats.find((repeat) => repeat.members.includes(index));
const leaders = [...runs.keys()].filter((index) => (repeatOf(index)?.members[0] ?? index) === index);
const colourOfRun = (index) => colour(leaders.indexOf(repeatOf(index)?.members[0] ?? index));
// Plotly reads some HTML in labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

function add(parent, tag, text = "", className = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text, className });
  return (typeof parent === "string" ? document.getElementById(parent) : parent).appendChild(element);
}

function traces(run, color, title, isFaint) {
  const curve = run.curves[title];
  if (!curve) return [];
  const line = {
    x: curve.x,
    y: curve.y,
    name: label(run.name),
    mode: curve.x.length < 40 ? "lines+markers" : "lines",
    line: { color, width: 1.6 },
    marker: { size: 4 },
    error_y: { array: curve.error, visible: Boolean(curve.error), thickness: 1, width: 3 },
  };
  if (isFaint) return [{ ...line, mode: "lines", opacity: 0.3, line: { color, width: 1 }, error_y: undefined }];
  if (!curve.low) return [line];
  const edge = { x: curve.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: curve.low }, { ...edge, y: curve.high, fill: "tonexty", fillcolor: color + "30" }, line];
}

function changeMarks(run, color) {
  const steps = new Set(run.changes.map((change) => change.step));
  const line = { color, width: 1, dash: "dash" };
  return [...steps].map((step) => ({ type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line }));
}

function drawChanges() {
  if (!runs.some((run) => run.changes.length)) return;
  document.getElementById("changed").hidden = false;
  const table = add("changes", "table");
  const header = add(table, "tr");
  ["Run", "After step", "What", "Was", "Became"].forEach((name) => add(header, "th", name));
  for (const run of runs) {
    for (const change of run.changes) {
      const row = add(table, "tr");
      [run.name, change.step, change.name, change.was, change.now].forEach((text) => add(row, "td", text));
    }
  }
}

function drawCurves() {
  const cards = charts.map(() => add("charts", "div", "", "card"));
  charts.forEach((title, n) => {
    const metrics = new Set(runs.map((run) => run.curves[title]?.metric).filter(Boolean));
    add(add(cards[n], "h3", title + " "), "small", [...metrics].filter((metric) => metric !== title).join(", "));
    // Plotly would draw a constant 1e-6 as a line at 0, on an axis from -1 to 1.
    const [value, ...others] = new Set(runs.flatMap((run) => run.curves[title]?.y ?? []));
    const range = value > 0 && !others.length ? [0, 2 * value] : undefined;
    const layout = {
      height: 220,
      margin: { l: 50, r: 10, t: 8, b: 26 },
      showlegend: false,
      hovermode: "x unified",
      yaxis: { exponentformat: "e", zeroline: false, range },
      xaxis: { zeroline: false },
      shapes: runs.flatMap((run, index) => changeMarks(run, colourOfRun(index))),
    };
    const lines = [
      ...runs.flatMap((run, index) => traces(run, colourOfRun(index), title, repeatOf(index)?.curves[title])),
      ...repeats.flatMap((repeat) => traces(repeat, colourOfRun(repeat.members[0]), title, false)),
    ];
    Plotly.newPlot(add(cards[n], "div"), lines, layout, OPTIONS);
  });
}

function drawTime() {
  const parts = [...new Set(runs.flatMap((run) => Object.keys(run.seconds)))];
  const bars = parts.map((part, index) => ({
    type: "bar",
    orientation: "h",
    name: label(part),
    y: runs.map((run) => label(run.name)),
    x: runs.map((run) => run.seconds[part] ?? 0),
    marker: { color: colour(index) },
  }));
  const layout = {
    barmode: "stack",
    height: 80 + 36 * runs.length,
    margin: { l: 10, r: 10, t: 30, b: 26 },
    yaxis: { automargin: true, type: "category", autorange: "reversed" },
    legend: { orientation: "h", traceorder: "normal", yanchor: "bottom", y: 1 },
  };
  Plotly.newPlot("time", bars, layout, OPTIONS);
}

function drawGroup(parent, group) {
  if (group.task) add(parent, "div", "Task: " + group.task, "text note");
  add(parent, "div", group.prompt, "text prompt");
  if (group.truth) add(parent, "div", "Ground truth: " + group.truth, "text note");
  const table = add(parent, "table");
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
  for (const sample of group.samples) {
    const isBest = sample.reward === rewards[0] && rewards[0] > rewards.at(-1);
    const row = add(table, "tr", "", isBest ? "best" : "");
    const reward = sample.reward === null ? "unscored" : sample.roles || String(Number(sample.reward.toPrecision(3)));
    add(row, "td", reward, "reward");
    const text = add(add(row, "td"), "div", sample.conversation ? "" : sample.text, "text");
    for (const message of sample.conversation ?? []) {
      const turn = add(text, "div", "", message.trained ? "turn trained" : "turn");
      add(turn, "small", message.trained ? message.role + ", trained on" : message.role);
      add(turn, "div", message.text);
    }
    if (sample.cut) add(text, "small", " [cut off]");
  }
}

function drawSamples(run, position) {
  const card = add("samples", "div", "", "card");
  const choice = add(add(card, "h3", run.name + " "), "select");
  const body = add(card, "div");
  run.samples.forEach((entry) => add(choice, "option", "step " + entry.step));
  choice.onchange = () => {
    body.replaceChildren();
    run.samples[choice.selectedIndex].groups.forEach((group) => drawGroup(body, group));
  };
  choice.selectedIndex = position;
  choice.onchange();
}

function drawSettings() {
  document.getElementById("settings-title").textContent = runs.length > 1 ? "Settings that differ" : "Settings";
  document.getElementById("settings").open = runs.length > 1;
  const table = add("settings", "table");
  const header = add(table, "tr");
  ["", ...runs.map((run) => run.name)].forEach((name) => add(header, "th", name));
  for (const [name, values] of Object.entries(settings)) {
    const row = add(table, "tr");
    [name, ...values].forEach((text) => add(row, "td", text));
  }
}

runs.forEach((run, index) => {
  add("runs", "span", `\u25a0 ${run.name}: ${run.steps.toLocaleString("en")} steps`).style.color = colourOfRun(index);
  if (run.samples.length) [0, run.samples.length - 1].forEach((position) => drawSamples(run, position));
});
drawCurves();
drawChanges();
drawTime();
drawSettings();
