"use strict";
// The eval's prompts before and after, and the search of all samples on the page.

const FOLDED_LENGTH = 900;

/** Shows the pictures whose marks the text has, in their order. */
function addPictures(parent, text) {
  const marks = [...text.matchAll(/<image ([0-9a-f]{16})>/g)].filter(([, key]) => key in content.pictures);
  if (!marks.length) return;
  const line = add(parent, "div", "", "pictures");
  for (const [mark, key] of marks) Object.assign(add(line, "img"), { src: content.pictures[key], alt: mark, title: mark });
}

/** Marks what was searched for. A long text shows its start and its end, where the answer is, until it is unfolded. */
function addText(parent, text, query) {
  if (!text.trim()) return add(parent, "div", text ? "(only white space)" : "(empty)", "note");
  addPictures(parent, text);
  const box = add(parent, "div", "", "text");
  const pieces = query ? text.split(query) : [text];
  if (pieces.length > 1 || text.length <= FOLDED_LENGTH) {
    pieces.forEach((piece, index) => (index % 2 ? add(box, "mark", piece) : box.append(piece)));
    return box;
  }
  const kept = FOLDED_LENGTH / 3;
  box.append(text.slice(0, kept));
  const unfold = add(box, "button", `Show ${counted(text.length - 2 * kept, "more character")}`, "unfold");
  unfold.onclick = () => box.replaceChildren(text);
  box.append(text.slice(-kept));
  return box;
}

function addPrompt(card, group, query) {
  for (const message of group.prompt.filter((each) => each.text)) {
    const box = add(card, "div", "", "prompt");
    add(box, "small", message.role);
    addText(box, message.text, query);
  }
  if (group.truth) {
    const line = add(card, "div", "", "row note");
    add(line, "span", "Ground truth:");
    addText(line, group.truth, query);
  }
}

function addVerdict(line, sample, group, spell) {
  const spellAll = (values) =>
    Object.entries(values).map(([name, value]) => `${name} ${value === null ? "none" : spell(value)}`).join(", ");
  if (sample.reward === null) {
    add(line, "span", "unscored", "tag warn");
  } else {
    if (isRight(sample, group)) add(line, "span", "\u2713 right", "tag right");
    if (isWrong(sample, group)) add(line, "span", "\u2717 wrong", "tag wrong");
    add(line, "strong", `reward ${spell(sample.reward)}`, "reward");
  }
  if (sample.cut) add(line, "span", "cut off", "tag warn");
  if (sample.malformed) add(line, "span", "malformed", "tag warn");
  const facts = [
    Object.keys(sample.roles).length && `roles: ${spellAll(sample.roles)}`,
    Object.keys(sample.terms).length && `terms: ${spellAll(sample.terms)}`,
    sample.tokens !== null && counted(sample.tokens, "token"),
    sample.advantage !== null && `advantage ${sample.advantage > 0 ? "+" : ""}${Number(sample.advantage.toPrecision(3))}`,
    sample.untrained && `not trained on: ${sample.untrained}`,
  ];
  add(line, "small", facts.filter(Boolean).join(" \u00b7 "));
}

function addSamples(parent, samples, group, spell, query) {
  for (const sample of samples) {
    const box = add(parent, "div", "", "sample");
    addVerdict(add(box, "div", "", "row"), sample, group, spell);
    if (!sample.conversation) addText(box, sample.text, query);
    for (const message of sample.conversation ?? []) {
      const turn = add(box, "div", "", "turn");
      turn.classList.toggle("sampled", message.sampled);
      turn.classList.toggle("trained", message.trained);
      add(turn, "small", message.trained ? `${message.role}, trained on` : message.role);
      addText(turn, message.text, query);
    }
    if (sample.ending) add(box, "div", sample.ending, "note ending");
    if (sample.failure) {
      addText(add(box, "div", "", "failure"), `Failure${sample.blame ? ` of the ${sample.blame}` : ""}: ${sample.failure}`, query);
    }
  }
}

const isRight = (sample, group) => group.judged && sample.correct === true;
const isWrong = (sample, group) => group.judged && sample.correct === false && sample.reward !== null;
const spellingOfRewards = (...groups) => spellingFor(groups.flatMap((group) => group.samples.map((each) => each.reward)));
const taskOf = (group) => (group.task === "default" ? "" : `task ${group.task}`);

/** Draws the first few items, and a button for more. Long conversations would fill many screens, so they get fewer. */
function drawSome(parent, items, draw, count = JSON.stringify(items.slice(0, 3)).length > 8000 ? 1 : 3) {
  items.slice(0, count).forEach((item) => draw(add(parent, "div", "", "card"), item));
  if (items.length <= count) return;
  const more = add(parent, "button", `Show more (${counted(items.length - count, "prompt")} left)`, "more");
  more.onclick = () => {
    more.remove();
    drawSome(parent, items.slice(count), draw, 20);
  };
}

// Before and after

const PAIR_OUTCOMES = { better: ["Better", "right"], worse: ["Worse", "wrong"], same: ["The same", ""] };

function drawPair(card, { outcome, before, after }) {
  const heading = add(card, "div", "", "row");
  add(heading, "span", PAIR_OUTCOMES[outcome][0], `tag outcome ${PAIR_OUTCOMES[outcome][1]}`);
  add(heading, "small", taskOf(after));
  addPrompt(card, after);
  const sides = add(card, "div", "", "sides");
  for (const [name, group] of Object.entries({ Before: before, After: after })) {
    const side = add(sides, "div", "", "side");
    const facts = [
      `step ${whole(group.step)}`,
      group.count > 1 && group.judged && `${group.right} of ${group.count} right`,
      group.count > group.samples.length && `${group.samples.length} of ${group.count} shown`,
    ];
    add(add(side, "h4", `${name} `), "small", facts.filter(Boolean).join(", "));
    addSamples(side, group.samples, group, spellingOfRewards(before, after));
  }
}

function offerPairs() {
  const { prompts, outcomes } = runs[byId("run").value].summary;
  byId("before-and-after").hidden = !prompts[0]?.before;
  if (!prompts[0]?.before) return;
  const count = (outcome) => outcomes[outcome] ?? 0;
  const total = count("better") + count("worse") + count("same");
  byId("pairs-note").textContent =
    `Of the eval's ${counted(total, "prompt")}, ${whole(count("better"))} got better, ${whole(count("worse"))} got worse ` +
    `and ${whole(count("same"))} stayed the same. ${prompts.length < total ? `This page holds ${whole(prompts.length)}. ` : ""}` +
    "Some of each kind come first.";
  const held = Object.keys(PAIR_OUTCOMES).filter((outcome) => prompts.some((prompt) => prompt.outcome === outcome));
  offer(byId("pair-outcome"), [["", "All"], ...held.map((outcome) => [outcome, PAIR_OUTCOMES[outcome][0]])]);
}

function drawPairs() {
  const chosen = byId("pair-outcome").value;
  const { prompts } = runs[byId("run").value].summary;
  const shown = prompts.filter((prompt) => prompt.before && (!chosen || prompt.outcome === chosen));
  byId("pairs").replaceChildren();
  drawSome(byId("pairs"), shown, drawPair);
}

// The search

const OUTCOMES = {
  Right: isRight,
  Wrong: isWrong,
  "Cut off": (sample) => sample.cut,
  Malformed: (sample) => sample.malformed,
  "Any failure": (sample) => sample.failure,
  "The model's failure": (sample) => sample.blame === "model",
  "The machinery's failure": (sample) => sample.blame === "machinery",
  Unscored: (sample) => sample.reward === null,
  "Not trained on": (sample) => sample.untrained,
};

const allGroups = runs.flatMap((run, index) => {
  const ofEvals = ["after", "before"].flatMap((side) => run.summary.prompts.map((prompt) => prompt[side]));
  return [...run.groups, ...ofEvals.filter(Boolean)].map((group) => ({ ...group, run: index }));
});
const stepOf = (group) => `${group.is_eval ? "Eval" : "Training"}, step ${whole(group.step)}`;

function search() {
  const value = (name) => byId(`find-${name}`).value;
  const query = value("text") ? new RegExp(`(${value("text").replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  const has = (text) => !query || query.test(text ?? "");
  const isHighEnough = (sample) => value("least") === "" || (sample.reward !== null && sample.reward >= Number(value("least")));
  const isLowEnough = (sample) => value("most") === "" || (sample.reward !== null && sample.reward <= Number(value("most")));
  const hasOutcome = OUTCOMES[value("outcome")] ?? (() => true);

  const found = [];
  for (const group of allGroups) {
    const own = { run: String(group.run), task: group.task, step: stepOf(group) };
    if (Object.entries(own).some(([name, text]) => value(name) && value(name) !== text)) continue;
    const isInPrompt = has(group.truth) || group.prompt.some((message) => has(message.text));
    const hasText = (sample) => has(sample.text) || has(sample.failure) || sample.conversation?.some((turn) => has(turn.text));
    const matches = (sample) =>
      isHighEnough(sample) && isLowEnough(sample) && hasOutcome(sample, group) && (isInPrompt || hasText(sample));
    const places = [...group.samples.keys()].filter((place) => matches(group.samples[place]));
    if (places.length) found.push({ group, places });
  }

  const matching = found.reduce((sum, { places }) => sum + places.length, 0);
  const held = allGroups.reduce((sum, group) => sum + group.samples.length, 0);
  byId("found").textContent = `${whole(matching)} of ${counted(held, "sample")} on this page`;
  byId("groups").replaceChildren();
  drawSome(byId("groups"), found, (card, { group, places }) => {
    const samples = places.map((place) => group.samples[place]);
    const facts = [
      hasSeveralRuns && nameOf(runs[group.run]),
      taskOf(group),
      samples.length < group.samples.length && `${samples.length} of its ${group.samples.length} samples match`,
    ];
    add(add(card, "h4", `${stepOf(group)} `), "small", facts.filter(Boolean).join(" \u00b7 "));
    addPrompt(card, group, query);
    addSamples(card, samples, group, spellingOfRewards(group), query);
  });
}

function offerSearch() {
  byId("samples").hidden = !allGroups.length;
  const inOrder = [...allGroups].sort((a, b) => Boolean(a.is_eval) - Boolean(b.is_eval) || a.step - b.step);
  const named = (names) => [...new Set(names)].map((name) => [name, name]);
  const choices = {
    run: runs.map((run, index) => [index, nameOf(run)]),
    task: named(allGroups.map((group) => group.task)),
    step: named(inOrder.map(stepOf)),
    outcome: named(Object.keys(OUTCOMES)),
  };
  for (const [name, options] of Object.entries(choices)) {
    offer(byId(`find-${name}`), [["", "All"], ...options]);
    byId(`find-${name}`).parentElement.hidden = options.length < 2;
  }
  const controls = byId("search").querySelectorAll("input, select");
  controls.forEach(remember);
  byId("search").oninput = search;
  byId("search").onsubmit = (event) => event.preventDefault();
  byId("find-all").onclick = () => {
    for (const control of controls) Object.assign(control, { value: "" }).dispatchEvent(new Event("input"));
    search();
  };
}

offerPairs();
remember(byId("pair-outcome"));
drawPairs();
byId("pair-outcome").addEventListener("input", drawPairs);
byId("run").addEventListener("input", () => {
  offerPairs();
  drawPairs();
  drawContents();
});
offerSearch();
search();
drawContents();
performance.mark("text drawn"); // For the benchmark.
