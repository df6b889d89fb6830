"use strict";
// The curves. Plotly only draws lines here: it reads HTML in labels, so no name is ever given to it.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const hiddenRuns = new Set();
const charts = [];

/** Returns an experiment's colour and dashes. Runs that differ only in their seed are one experiment. */
function styleOf(experiment) {
  const colours = cssValue("--lines").split(" ");
  const round = Math.floor(experiment / colours.length);
  return { color: colours[experiment % colours.length], dash: DASHES[round % DASHES.length] };
}

function addSwatch(parent, experiment) {
  const { color, dash } = styleOf(experiment);
  const borderTopStyle = { solid: "solid", dash: "dashed", dot: "dotted", dashdot: "double" }[dash];
  Object.assign(add(parent, "span", "", "swatch").style, { color, borderTopStyle });
}

function experimentName(members) {
  if (members.length === 1) return nameOf(runs[members[0]]);
  const { label } = runs[members[0]];
  const isEnough = runs.filter((run) => run.label === label).length === members.length;
  return isEnough ? label || "All runs" : members.map((index) => runs[index].name).join(", ");
}

function drawLegend() {
  const legend = Object.assign(byId("legend"), { hidden: !hasSeveralRuns });
  legend.replaceChildren();
  experiments.forEach((members, experiment) => {
    const entry = add(legend, "div", "", "row");
    const name = add(entry, "span");
    addSwatch(name, experiment);
    if (members.length > 1) name.append(experimentName(members));
    for (const index of members) {
      const label = Object.assign(add(entry, "label"), { title: runs[index].name });
      const box = Object.assign(add(label, "input"), { type: "checkbox", id: `shows-${index}`, checked: true });
      label.append(members.length > 1 ? `seed ${runs[index].seed}` : experimentName(members));
      const note = () => (box.checked ? hiddenRuns.delete(index) : hiddenRuns.add(index));
      remember(box);
      note();
      box.onchange = () => {
        note();
        drawAll();
      };
    }
  });
}

// From curves to lines

const isKnown = (value) => value !== null && value !== undefined;
const average = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** At each step, the mean and range over the seeds that have it, and the mean of their standard errors. */
function meanOfSeeds(curves) {
  const byStep = new Map();
  for (const curve of curves) {
    curve.x.forEach((step, index) => {
      if (!byStep.has(step)) byStep.set(step, []);
      if (isKnown(curve.y[index])) byStep.get(step).push({ y: curve.y[index], error: curve.error?.[index] });
    });
  }
  const x = [...byStep.keys()].sort((a, b) => a - b);
  const over = (field, combine) =>
    x.map((step) => {
      const values = byStep.get(step).map((point) => point[field]).filter(isKnown);
      return values.length ? combine(values) : null;
    });
  return {
    x,
    y: over("y", average),
    low: over("y", (values) => Math.min(...values)),
    high: over("y", (values) => Math.max(...values)),
    error: curves.some((curve) => curve.error) ? over("error", average) : undefined,
    seeds: over("y", (values) => values.length),
  };
}

/** Returns for each experiment its shown runs, and the curve that stands for them. */
function linesOf(metric) {
  return experiments.flatMap((members, experiment) => {
    const shown = members.filter((index) => !hiddenRuns.has(index) && runs[index].curves[metric]);
    const curves = shown.map((index) => runs[index].curves[metric]);
    return shown.length ? [{ experiment, shown, curves, main: curves.length > 1 ? meanOfSeeds(curves) : curves[0] }] : [];
  });
}

/** One closed shape for each stretch without a gap. */
function bandOf({ x, low, high }, color) {
  const outline = { x: [], y: [] };
  let start = 0;
  for (let end = 0; end <= x.length; end += 1) {
    if (isKnown(low[end])) continue;
    outline.x.push(...x.slice(start, end), ...x.slice(start, end).reverse(), null);
    outline.y.push(...low.slice(start, end), ...high.slice(start, end).reverse(), null);
    start = end + 1;
  }
  return { ...outline, meta: "band", mode: "lines", line: { width: 0 }, fill: "toself", fillcolor: `${color}28`, hoverinfo: "skip" };
}

function tracesOf({ experiment, curves, main }) {
  const style = styleOf(experiment);
  const traces = main.low ? [bandOf(main, style.color)] : [];
  for (const { x, y } of curves.length > 1 ? curves : []) {
    traces.push({ x, y, meta: "seed", mode: "lines", line: { ...style, width: 1 }, opacity: 0.4, hoverinfo: "skip" });
  }
  const isShort = main.x.length <= 40;
  traces.push({
    x: main.x,
    y: main.y,
    meta: "main",
    mode: isShort ? "lines+markers" : "lines",
    line: { ...style, width: 1.8 },
    marker: { size: 5 },
    error_y: { array: main.error?.map((error) => error ?? 0), visible: Boolean(main.error), thickness: 1, width: 3 },
    hoverinfo: "none",
  });
  // A value between two gaps has no line to show it.
  const alone = [...main.x.keys()].filter((at) => isKnown(main.y[at]) && !isKnown(main.y[at - 1]) && !isKnown(main.y[at + 1]));
  if (alone.length && !isShort) {
    const points = { x: alone.map((at) => main.x[at]), y: alone.map((at) => main.y[at]) };
    traces.push({ ...points, meta: "alone", mode: "markers", marker: { size: 4, color: style.color }, hoverinfo: "skip" });
  }
  return traces;
}

// Axes

const valuesOf = (lines) => lines.flatMap((line) => line.curves.flatMap((curve) => curve.y)).filter(isKnown);

/** Whether some run's curve would lie flat beside another's. A log axis hides zeros, so only `lr` may have any. */
function needsLogAxis(chart, lines) {
  const peaks = lines.map((line) => Math.max(...line.main.y));
  const hidesNothing = chart.metric === "lr" || valuesOf(lines).every((value) => value > 0);
  return hidesNothing && Math.min(...peaks) > 0 && Math.max(...peaks) >= 50 * Math.min(...peaks);
}

function valueAxis(chart, lines) {
  const values = valuesOf(lines);
  if (chart.isLog) return { type: "log", exponentformat: "e", nticks: 6, minorloglabels: "complete" };
  if (chart.is_share) {
    const isRare = chart.is_hidden_at_zero && values.some(Boolean) && values.every((value) => value < 0.5);
    return { tickformat: "~%", ...(isRare ? { rangemode: "tozero" } : { range: [-0.03, 1.03] }) };
  }
  // Plotly would draw a constant 1e-6 as a line at 0, on an axis from -1 to 1.
  const isConstant = values[0] >= 0 && values.every((value) => value === values[0]);
  const top = 2 * values[0] || 1;
  const hasBars = lines.some((line) => line.main.error?.some(Boolean));
  return { exponentformat: "e", range: isConstant && !hasBars ? [-0.03 * top, top] : undefined };
}

/** Returns the x axis. Unless zoomed, all charts span the same steps, so that they can be read against each other. */
function stepAxis(range) {
  const steps = runs.flatMap((run) => Object.values(run.curves).flatMap((curve) => [curve.x[0], curve.x.at(-1)]));
  const [first, last] = range ?? [Math.min(...steps), Math.max(...steps)];
  const margin = range ? 0 : Math.max(0.03 * (last - first), 0.2);
  const ticks = last - first < 8 ? { tickmode: "linear", tick0: 0, dtick: 1 } : { tickmode: "auto" };
  return { range: [first - margin, last + margin], tickformat: ",d", ...ticks };
}

function changeMarks(lines) {
  return lines.flatMap(({ experiment, shown }) => {
    const steps = new Set(shown.flatMap((index) => runs[index].changes.map((change) => change.step)));
    const line = { color: styleOf(experiment).color, width: 1, dash: "dash" };
    return [...steps].map((step) => ({ type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line }));
  });
}

// The tooltip

/** Returns a run's name, its value at a step, and what that value is made of. */
function tooltipRows(chart, step) {
  const rows = [];
  for (const { experiment, shown, curves, main } of linesOf(chart.metric)) {
    const named = shown.map((index, place) => [hasSeveralRuns ? nameOf(runs[index]) : "", curves[place]]);
    if (shown.length > 1) named.unshift([experimentName(experiments[experiment]), main]);
    for (const [name, curve] of named) {
      const at = curve.x.indexOf(step);
      if (at >= 0 && !(curve.seeds && curve.seeds[at] < 2)) rows.push({ experiment, name, curve, at });
    }
  }
  return rows;
}

function showTooltip(chart, step, event) {
  const rows = tooltipRows(chart, step);
  const spellNumber = spellingFor(rows.map(({ curve, at }) => curve.y[at]));
  const spell = (value) => (chart.is_share ? `${Number((100 * value).toPrecision(4))}%` : spellNumber(value));
  const spans = rows.map(({ curve, at }) => curve.span?.[at]).filter(Boolean);
  const spellSpan = ([first, last]) => (first === last ? `step ${whole(first)}` : `steps ${whole(first)} to ${whole(last)}`);
  const widest = spans.length ? [Math.min(...spans.flat()), Math.max(...spans.flat())] : [step, step];

  const tooltip = Object.assign(byId("tooltip"), { hidden: false });
  tooltip.replaceChildren();
  add(tooltip, "strong", `${spans.length ? "Mean of" : "At"} ${spellSpan(widest)}`);
  const table = add(tooltip, "table");
  for (const { experiment, name, curve, at } of rows) {
    const row = add(table, "tr");
    if (hasSeveralRuns) {
      const cell = add(row, "td");
      addSwatch(cell, experiment);
      cell.append(curve.seeds ? `${name}, mean of ${counted(curve.seeds[at], "seed")}` : name);
    }
    const error = isKnown(curve.error?.[at]) ? ` \u00b1 ${spell(Number(curve.error[at].toPrecision(2)))}` : "";
    add(row, "td", isKnown(curve.y[at]) ? spell(curve.y[at]) + error : "no value", "short");
    const facts = [
      isKnown(curve.low?.[at]) && `range ${spell(curve.low[at])} to ${spell(curve.high[at])}`,
      curve.missing?.[at] && "some steps have no value",
      curve.span && spellSpan(curve.span[at]) !== spellSpan(widest) && spellSpan(curve.span[at]),
    ];
    add(row, "td", facts.filter(Boolean).join("; "), "note");
  }

  const { width, height } = tooltip.getBoundingClientRect();
  const { clientWidth, clientHeight } = document.documentElement;
  const left = event.clientX + 16 + width < clientWidth ? event.clientX + 16 : event.clientX - 16 - width;
  tooltip.style.left = `${Math.max(4, left)}px`;
  tooltip.style.top = `${Math.max(4, Math.min(event.clientY - height / 2, clientHeight - height - 4))}px`;
}

// The charts

function drawChart(chart) {
  const lines = linesOf(chart.metric);
  const values = valuesOf(lines);
  chart.logButton.hidden = chart.is_share || values.some((value) => value < 0) || !values.some(Boolean);
  chart.isLog = !chart.logButton.hidden && (chart.wantsLog ?? needsLogAxis(chart, lines));
  chart.logButton.setAttribute("aria-pressed", chart.isLog);
  chart.resetButton.hidden = true;

  const grid = { gridcolor: cssValue("--rule"), zeroline: false, showspikes: false };
  const layout = {
    margin: { l: 52, r: 10, t: 8, b: 24 },
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11, color: cssValue("--quiet") },
    xaxis: { ...grid, ...stepAxis(), showgrid: false, ticks: "outside", ticklen: 3, tickcolor: grid.gridcolor },
    yaxis: { ...grid, ...valueAxis(chart, lines) },
    shapes: changeMarks(lines),
  };
  const options = { responsive: true, displayModeBar: false, showTips: false, doubleClick: false };
  Plotly.newPlot(chart.plot, lines.flatMap(tracesOf), layout, options);

  chart.plot.on("plotly_hover", ({ points, xvals, event }) => {
    const [nearest] = points.map((point) => point.x).sort((a, b) => Math.abs(a - xvals[0]) - Math.abs(b - xvals[0]));
    showTooltip(chart, nearest, event);
  });
  chart.plot.on("plotly_unhover", () => (byId("tooltip").hidden = true));
  chart.plot.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((name) => name.includes(".range["))) return;
    chart.resetButton.hidden = false;
    const { tickmode, dtick } = stepAxis(chart.plot.layout.xaxis.range);
    Plotly.relayout(chart.plot, { "xaxis.tickmode": tickmode, "xaxis.dtick": dtick ?? null, "xaxis.tick0": dtick ? 0 : null });
  });
}

function addChart(grid, description) {
  const card = add(grid, "div", "", "card chart");
  card.dataset.metric = description.metric;
  const top = add(card, "div", "", "top");
  const names = add(top, "div");
  add(names, "h4", description.title);
  const source = runs.map((run) => run.curves[description.metric]?.metric).find(Boolean);
  add(names, "small", source === description.title ? "\u00a0" : source);
  const chart = {
    ...description,
    resetButton: Object.assign(add(top, "button", "Reset zoom"), { hidden: true }),
    logButton: Object.assign(add(top, "button", "Log"), { title: "Logarithmic axis" }),
    plot: add(card, "div", "", "plot"),
  };
  chart.resetButton.onclick = () => drawChart(chart);
  chart.logButton.onclick = () => {
    chart.wantsLog = !chart.isLog;
    drawChart(chart);
  };
  charts.push(chart);
}

/** On a page with very many charts, the browser gets its turn between the later ones. */
async function drawAll() {
  const started = performance.now();
  for (const chart of charts) {
    drawChart(chart);
    if (performance.now() - started > 1500) await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "all";
}

function layOutCharts() {
  for (const [heading, descriptions] of Object.entries(content.charts)) {
    add(byId("charts"), "h3", heading);
    const grid = add(byId("charts"), "div", "", descriptions.length <= 2 ? "grid few" : "grid");
    descriptions.forEach((description) => addChart(grid, description));
  }
  const curves = runs.flatMap((run) => Object.values(run.curves));
  const notes = [
    "By step. Drag to zoom.",
    curves.some((curve) => curve.error) && "An error bar is one standard error over the eval's prompts.",
    curves.some((curve) => curve.span) && "A long curve is averaged over spans of steps, and its band is their range.",
    experiments.some((members) => members.length > 1) &&
      "Seeds are thin lines. The thick one is the mean of those that have the step, and its band is their range.",
  ];
  byId("curves-note").textContent = charts.length ? notes.filter(Boolean).join(" ") : "No metric has been logged yet.";
}

layOutCharts();
drawLegend();
drawAll();
matchMedia("(prefers-color-scheme: dark)").onchange = () => {
  drawLegend();
  drawAll();
};
