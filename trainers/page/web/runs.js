// The screen "Runs": the curves, and the table that is also their legend.
"use strict";

const PREFERRED_METRICS = ["curve/mean_return", "mean_return"];
const MAX_UNWRAPPED_LETTERS = 48;

/** Say what a metric measures, from the prefix of its name. */
function describeMetric(metric) {
  if (metric.startsWith("curve/")) {
    return "Measured during training, on each run's own fixed evaluation levels.";
  }
  if (metric.startsWith("eval")) {
    return "From each run's own full evaluations.";
  }
  if (metric === "mean_return" || metric === "success_rate") {
    return "A moving average over the latest training episodes, with the game's own rewards.";
  }
  return "Logged at each update of training.";
}

class Curves {
  constructor(hiddenRuns) {
    this.hiddenRuns = hiddenRuns;
    const names = new Set(INDEX.runs.flatMap((run) => Object.keys(run.curves)));
    const metrics = [...names].sort();
    setOptions(byId("metric"), metrics.map((metric) => [metric, metric]));
    // The first choice is one that every run with any curve has.
    const runsWithCurves = INDEX.runs.filter((run) => Object.keys(run.curves).length > 0);
    const isInEveryRun = (metric) => runsWithCurves.every((run) => metric in run.curves);
    byId("metric").value = PREFERRED_METRICS.find(isInEveryRun) ?? metrics[0];
    byId("metric").addEventListener("change", () => this.draw());
    byId("axis").addEventListener("change", () => this.draw());
    this.draw();
  }

  draw() {
    const metric = byId("metric").value;
    const axis = byId("axis").value;
    const shownRuns = INDEX.runs.filter((run) => !this.hiddenRuns.has(run));
    this.lines = shownRuns
      .filter((run) => Object.hasOwn(run.curves, metric))
      .map((run) => ({ run, xs: run.curves[metric][axis], ys: run.curves[metric].values }));

    const xRange = rangeOf([[0], ...this.lines.map((line) => line.xs)]);
    const yRange = rangeOf(this.lines.map((line) => line.ys));
    const xTicks = roundTicks(xRange, 5);
    const yTicks = roundTicks(yRange, 5);
    this.chart = new Chart(xRange, yRange, xTicks, yTicks, `${metric} against ${axis}`);
    for (const line of this.lines) {
      line.path = this.chart.addCurve(line.xs, line.ys, seriesColour(line.run.group));
    }
    this.chart.plot.addEventListener("pointermove", (event) => this.readNearestPoint(event));
    this.chart.plot.addEventListener("pointerleave", () => this.highlight(null));
    byId("curves").replaceChildren(this.chart.root);
    byId("curve-note").textContent = this.describe(metric, shownRuns.length);
  }

  describe(metric, shownCount) {
    const sentences = [describeMetric(metric), "Seeds of the same settings share a colour."];
    if (INDEX.runs.some((run) => run.group >= COLOUR_COUNT)) {
      sentences.push("There are more settings than colours, so point at a curve to identify it.");
    }
    const averaged = Math.max(...this.lines.map((line) => line.run.curves[metric].averaged));
    if (averaged > 1) {
      sentences.push(`In a long run, each point is the mean of up to ${averaged} logged values.`);
    }
    if (this.lines.length < shownCount) {
      sentences.push(`It is missing from ${counted(shownCount - this.lines.length, "run")}.`);
    }
    return sentences.join(" ");
  }

  /** Fade every curve but one run's, and write out one of its points: by default the last. */
  highlight(run, index = -1) {
    const chosen = this.lines.find((line) => line.run === run);
    this.chart.plot.classList.toggle("has-highlight", chosen !== undefined);
    for (const line of this.lines) {
      line.path.classList.toggle("highlighted", line === chosen);
    }
    let text = "";
    if (chosen !== undefined) {
      const position = `${formatShort(chosen.xs.at(index))} ${byId("axis").value}`;
      text = `${run.name}: ${formatNumber(chosen.ys.at(index))} at ${position}`;
    }
    byId("curve-readout").textContent = text;
  }

  readNearestPoint(event) {
    const chart = this.chart;
    const pointer = chart.pointOf(event);
    const aspectRatio = chart.plot.clientWidth / chart.plot.clientHeight;
    let nearest = { run: null, distance: Infinity };
    for (const { run, xs, ys } of this.lines) {
      ys.forEach((y, index) => {
        const across = aspectRatio * (chart.left(xs[index]) - chart.left(pointer.x));
        const distance = Math.hypot(across, chart.top(y) - chart.top(pointer.y));
        if (y !== null && distance < nearest.distance) {
          nearest = { run, index, distance };
        }
      });
    }
    this.highlight(nearest.run, nearest.index);
  }
}

// A column has a `title` and a function for a run's `value`. A column of numbers has a `format`.
const SCORE_COLUMNS = [
  { title: "run", value: (run) => run.name },
  { title: "success", value: (run) => run.success_rate, format: formatPercent },
  { title: "return", value: (run) => run.mean_return, format: formatNumber },
  { title: "steps", value: (run) => run.steps, format: formatShort },
  { title: "seed", value: (run) => run.seed },
];
const SETTING_COLUMNS = INDEX.differing_settings.map((name) => ({
  title: name,
  value: (run) => run.settings[name] ?? null,
}));
// Each of these moves above the table if it is the same in every run.
const TEXT_COLUMNS = [
  { title: "task", value: (run) => run.task },
  { title: "recipe", value: (run) => run.recipe },
  { title: "bonuses", value: (run) => run.bonuses },
  { title: "priors", value: (run) => run.priors },
  { title: "scored on", value: (run) => run.scored_on },
];

function isSameInEveryRun(column) {
  return new Set(INDEX.runs.map(column.value)).size === 1;
}

const NATURAL_ORDER = new Intl.Collator("en", { numeric: true });

/** Compare two cells as numbers if both are numbers, as a setting's text may be. */
function compareCells(first, second) {
  const difference = Number(first ?? NaN) - Number(second ?? NaN);
  return Number.isNaN(difference) ? NATURAL_ORDER.compare(first ?? "", second ?? "") : difference;
}

class RunsScreen {
  /** `watch` is called with an index of `INDEX.policies`, to open that policy's episodes. */
  constructor(watch) {
    this.watch = watch;
    this.hiddenRuns = new Set();
    this.curves = new Curves(this.hiddenRuns);
    const differingColumns = TEXT_COLUMNS.filter((column) => !isSameInEveryRun(column));
    // Scores mean little without their task, so it comes before the many settings.
    const task = differingColumns.filter((column) => column.title === "task");
    const others = differingColumns.filter((column) => column.title !== "task");
    this.columns = [...SCORE_COLUMNS, ...task, ...SETTING_COLUMNS, ...others];
    for (const column of TEXT_COLUMNS.filter(isSameInEveryRun)) {
      const value = element("dd", {}, column.value(INDEX.runs[0]) ?? NO_VALUE);
      byId("shared").append(element("div", {}, element("dt", {}, column.title), value));
    }
    this.rows = new Map(INDEX.runs.map((run, index) => [run, this.makeRow(run, index)]));
    this.header = element("tr", {}, ...this.columns.map((column) => this.makeHeading(column)));
    this.header.firstChild.after(element("td"));
    this.body = element("tbody", {}, ...this.rows.values());
    byId("runs").append(element("thead", {}, this.header), this.body);

    let note = "The scores are those that each run logged, on its own levels.";
    if (INDEX.differing_settings.length > 0) {
      note += " The columns after the seed are what the runs differ in.";
      note += ` A setting is ${NO_VALUE} where it follows from the recipe, or had no effect.`;
    }
    byId("table-note").textContent = note;
  }

  makeHeading(column) {
    const button = element("button", { type: "button", title: "Sort" }, column.title);
    const heading = element("th", { scope: "col", class: column.format ? "number" : "" }, button);
    button.addEventListener("click", () => this.sortBy(column, heading));
    return heading;
  }

  makeRow(run, runIndex) {
    const cells = this.columns.slice(1).map((column) => {
      if (column.format) {
        return element("td", { class: "number" }, column.format(column.value(run)));
      }
      const text = column.value(run) ?? NO_VALUE;
      return element("td", { class: text.length > MAX_UNWRAPPED_LETTERS ? "long" : "" }, text);
    });
    const row = element("tr", {}, this.makeNameCell(run), this.makeWatchCell(runIndex), ...cells);
    for (const type of ["pointerenter", "focusin"]) {
      row.addEventListener(type, () => this.curves.highlight(run));
    }
    for (const type of ["pointerleave", "focusout"]) {
      row.addEventListener(type, () => this.curves.highlight(null));
    }
    return row;
  }

  /** The checkbox has the colour of the run's curve, and shows or hides that curve. */
  makeNameCell(run) {
    const checkbox = element("input", { type: "checkbox", checked: "", title: "Show its curve" });
    checkbox.style.accentColor = seriesColour(run.group);
    checkbox.addEventListener("change", () => {
      if (checkbox.checked) {
        this.hiddenRuns.delete(run);
      } else {
        this.hiddenRuns.add(run);
      }
      this.curves.draw();
    });
    const label = element("label", {}, checkbox, run.name);
    if (run.status !== "finished") {
      label.append(element("em", { class: run.status }, run.status));
    }
    return element("td", {}, label);
  }

  makeWatchCell(runIndex) {
    const policyIndex = INDEX.policies.findLastIndex((policy) => policy.run === runIndex);
    if (policyIndex < 0) {
      return element("td");
    }
    const button = element("button", { type: "button" }, "Watch");
    button.addEventListener("click", () => this.watch(policyIndex));
    return element("td", {}, button);
  }

  sortBy(column, heading) {
    const isAscending = heading.getAttribute("aria-sort") !== "ascending";
    for (const other of this.header.children) {
      other.removeAttribute("aria-sort");
    }
    heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
    const sign = isAscending ? 1 : -1;
    const runs = [...INDEX.runs];
    runs.sort((first, second) => sign * compareCells(column.value(first), column.value(second)));
    this.body.replaceChildren(...runs.map((run) => this.rows.get(run)));
  }
}
