"use strict";
// The page's text. samples.js and charts.js use what is defined here. Text enters the page only as `textContent`.

const content = JSON.parse(document.getElementById("data").textContent);
const { runs, experiments } = content;
const hasSeveralRuns = runs.length > 1;

const byId = (id) => document.getElementById(id);
const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const whole = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addTable(parent, headings, rows) {
  const table = add(add(parent, "div", "", "scrolls"), "table");
  if (headings.length) {
    const header = add(table, "tr");
    headings.forEach((text) => add(header, "th", text));
  }
  for (const cells of rows) {
    const row = add(table, "tr");
    cells.forEach((text) => add(row, "td", text, String(text).length > 40 ? "long" : "short"));
  }
  return table;
}

/** Returns a function that spells numbers with enough digits to tell these apart, also from whole numbers. */
function spellingFor(numbers) {
  const known = numbers.filter((number) => number !== null && number !== undefined);
  const distinct = (digits) => new Set([...known, ...known.map(Math.round)].map((each) => each.toPrecision(digits))).size;
  let digits = 5;
  while (distinct(digits) < distinct(12)) digits += 1;
  return (number) => {
    const rounded = Number(number.toPrecision(Math.abs(number) >= 1e4 ? Math.max(digits, 10) : digits));
    return rounded && Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
  };
}

/** Keeps a control's choice when the page is loaded again, as a live run's often is. */
function remember(control) {
  const key = `${location.pathname} ${control.id}`;
  const field = control.type === "checkbox" ? "checked" : "value";
  try {
    const stored = JSON.parse(sessionStorage.getItem(key));
    const isOffered = !control.options || [...control.options].some((option) => option.value === stored);
    if (stored !== null && isOffered) control[field] = stored;
    control.addEventListener("input", () => sessionStorage.setItem(key, JSON.stringify(control[field])));
  } catch {
    // A page within a notebook or a viewer may have no storage.
  }
}

function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

/** Names a run by what sets it apart. */
function nameOf(run) {
  const hasOtherSeeds = runs.some((other) => other.seed !== run.seed);
  const describe = (each) => [each.label, hasOtherSeeds && `seed ${each.seed}`].filter(Boolean).join(", ");
  const isEnough = runs.filter((other) => describe(other) === describe(run)).length === 1;
  return isEnough && describe(run) ? describe(run) : [run.name, describe(run)].filter(Boolean).join(": ");
}

// The state

const STATES = {
  finished: ["Finished", "right"],
  running: ["Running", ""],
  silent: ["No news", "warn"],
  stopped: ["Stopped", "warn"],
  failed: ["Failed", "wrong"],
  unfinished: ["Not finished, and not running", "warn"],
  unknown: ["State unknown", ""],
};

/** Whether a "running" run may have been killed: a live one would have written its page again by now. */
function isSilent(run) {
  return run.state === "running" && Date.now() / 1000 - content.written > 900 + 3 * run.longest_step;
}

function addState(parent, run) {
  const [name, kind] = STATES[isSilent(run) ? "silent" : run.state];
  add(parent, "span", name, `tag ${kind}`);
  const steps = run.planned_steps ? `${whole(run.steps)} of ${counted(run.planned_steps, "step")}` : counted(run.steps, "step");
  add(parent, "span", ` ${steps}`);
}

function drawState() {
  if (!hasSeveralRuns) {
    addState(byId("state"), runs[0]);
    add(byId("state"), "span", " \u00b7 ");
  }
  const time = new Date(content.written * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });
  add(byId("state"), "span", `Page written ${time}`);
}

function drawWarnings() {
  for (const run of runs) {
    const warnings = run.warnings.map(({ step, text }) => [step === null ? "Warning" : `Warning at step ${whole(step)}`, text]);
    if (isSilent(run)) {
      warnings.unshift(["No news", "It was running when this page was written, some time ago. It may have died since."]);
    }
    for (const [heading, text] of warnings) {
      const box = add(byId("warnings"), "p", "", "warning");
      add(box, "strong", hasSeveralRuns ? `${run.name}. ${heading}: ` : `${heading}: `);
      addSentence(box, text);
    }
  }
}

// The summary

/** Names between backticks are set as code. Backticks within a quotation are the model's, and stay. */
function addSentence(parent, sentence) {
  sentence.split(/(\u201c.*?\u201d|`[^`]+`)/).forEach((piece, index) => {
    if (index % 2 && piece.startsWith("`")) add(parent, "code", piece.slice(1, -1));
    else parent.append(piece);
  });
}

function drawOverview() {
  byId("overview").hidden = byId("run-choice").hidden = !hasSeveralRuns;
  offer(byId("run"), runs.map((run, index) => [index, nameOf(run)]));
  remember(byId("run"));
  if (!hasSeveralRuns) return;
  const table = add(byId("overview"), "table");
  const header = add(table, "tr");
  ["Run", "Result"].forEach((text) => add(header, "th", text));
  for (const run of runs) {
    const row = add(table, "tr");
    const cell = add(row, "td");
    cell.style.width = "38%";
    add(cell, "h4", nameOf(run));
    addState(add(cell, "small", nameOf(run).startsWith(run.name) ? "" : `${run.name} `), run);
    addSentence(add(row, "td"), run.summary.sentences[0]);
  }
}

function drawSummary() {
  const { sentences, notes, parts, steps, kind_of_part: kind } = runs[byId("run").value].summary;
  const card = byId("summary");
  card.replaceChildren();
  sentences.forEach((sentence) => addSentence(add(card, "p", "", "sentence"), sentence));
  if (parts.length) {
    const hasTwo = steps.length === 2;
    const headings = [kind[0].toUpperCase() + kind.slice(1), "Prompts", "Measure", ...steps.map((step) => `Step ${whole(step)}`)];
    const rows = parts.map((part) => [
      part.name,
      whole(part.prompts),
      part.measure,
      ...(hasTwo ? [part.before, part.after, part.change, part.interval] : [part.after]),
    ]);
    addTable(card, hasTwo ? [...headings, "Change", "95% interval"] : headings, rows);
  }
  if (notes.length) add(card, "p", notes.join(" "), "note");
}

// The sections below the curves

function drawChanges() {
  const rows = runs.flatMap((run) =>
    run.changes.map((change) => [...(hasSeveralRuns ? [run.name] : []), whole(change.step), change.name, change.was, change.now]),
  );
  byId("changed").hidden = !rows.length;
  addTable(byId("changes"), [...(hasSeveralRuns ? ["Run"] : []), "After step", "What", "Was", "Became"], rows);
}

function drawTime() {
  const timed = runs.filter((run) => Object.keys(run.seconds).length);
  byId("timing").hidden = !timed.length;
  const total = (run) => Object.values(run.seconds).reduce((sum, seconds) => sum + seconds, 0);
  const longest = Math.max(...timed.map(total));
  const spell = (seconds) => `${Number(seconds.toPrecision(3))} s`;
  const summed = (part) => timed.reduce((sum, run) => sum + (run.seconds[part] ?? 0), 0);
  const parts = [...new Set(timed.flatMap((run) => Object.keys(run.seconds)))].sort((a, b) => summed(b) - summed(a));
  const colours = cssValue("--times").split(" ");
  for (const run of timed) {
    const block = add(byId("time"), "div");
    add(block, "h4", `${hasSeveralRuns ? `${nameOf(run)}: ` : ""}${spell(total(run))} a step`);
    const bar = add(block, "div", "", "bar");
    bar.style.width = `${(100 * total(run)) / longest}%`;
    const key = add(block, "div", "", "row note");
    parts.forEach((part, index) => {
      const seconds = run.seconds[part];
      if (!seconds) return;
      const text = `${part} ${spell(seconds)}`;
      const background = colours[index % colours.length];
      const piece = Object.assign(add(bar, "div"), { title: text });
      Object.assign(piece.style, { background, width: `${(100 * seconds) / total(run)}%` });
      const entry = add(key, "span");
      add(entry, "span", "", "key").style.background = background;
      entry.append(text);
    });
  }
}

function drawSettings() {
  const groups = Object.entries(content.settings);
  byId("configuration").hidden = !groups.length;
  groups.forEach(([heading, settings], index) => {
    const rows = Object.entries(settings).map(([name, values]) => [name, ...values]);
    const details = Object.assign(add(byId("settings"), "details", "", "card"), { open: index === 0 });
    add(add(details, "summary", `${heading} `), "small", whole(rows.length));
    addTable(details, rows[0].length > 2 ? ["", ...runs.map((run) => run.name)] : [], rows);
  });
}

function drawContents() {
  byId("contents").replaceChildren();
  for (const section of document.querySelectorAll("section:not([hidden])")) {
    add(byId("contents"), "a", section.querySelector("h2").textContent).href = `#${section.id}`;
  }
}

drawState();
drawWarnings();
drawOverview();
drawSummary();
drawChanges();
drawTime();
drawSettings();
byId("run").addEventListener("input", drawSummary);
