// A panel shows one policy's episode at one step.
//
// An episode of T actions has the steps 0 to T. Step t shows the state after t actions, what the
// policy computed from it, the action that it then took, and the rewards for that action. Step T
// has only the last state. Each part of a panel has a `root` element and a method `show`.
"use strict";

const PROBABILITY_SCALE = 65535; // Probabilities are stored as whole multiples of one over this.

/** A line for each action, with a bar for its probability or its Q-value, if it has one. */
class ActionBars {
  constructor(episode, label) {
    this.episode = episode;
    this.qRange = episode.qValues && rangeOf([[0], episode.qValues.values]);
    const hasNumbers = episode.probabilities !== null || episode.qValues !== null;
    this.lines = episode.actionNames.map((name) => {
      const bar = element("div", { class: "bar" });
      const track = hasNumbers ? element("div", { class: "track" }, bar) : null;
      const number = element("span", { class: "number" });
      const root = element("div", { class: "action" }, element("span", {}, name), track, number);
      return { root, bar, number };
    });
    const roots = this.lines.map((line) => line.root);
    this.root = element("div", { class: "actions" }, element("h3", {}, label), ...roots);
  }

  show(step) {
    this.lines.forEach(({ root, bar, number }, action) => {
      const { fraction, text } = this.measure(step, action);
      const isTaken = action === this.episode.actions[step];
      bar.style.width = `${100 * fraction}%`;
      number.textContent = text;
      root.classList.toggle("taken", isTaken);
      root.setAttribute("aria-current", isTaken);
    });
  }

  /** Return how much of an action's bar to fill, and the text beside it. */
  measure(step, action) {
    const { actions, probabilities, qValues } = this.episode;
    if (step < actions.length && probabilities !== null) {
      const probability = entryAt(probabilities, step)[action] / PROBABILITY_SCALE;
      return { fraction: probability, text: formatPercent(probability) };
    }
    if (step < actions.length && qValues !== null) {
      const value = entryAt(qValues, step)[action];
      const [low, high] = this.qRange;
      if (Number.isFinite(value)) { // It is NaN for an action that the game does not allow now.
        return { fraction: (value - low) / (high - low), text: formatNumber(value) };
      }
    }
    return { fraction: 0, text: "" };
  }
}

/** The plot of one number over the episode, such as the value. Clicking or dragging on it seeks. */
class SeriesPlot {
  constructor(series, colour, hasStepLabels, seek) {
    this.values = series.values;
    const xRange = [0, series.values.length];
    const yRange = rangeOf([series.values]);
    const xTicks = hasStepLabels ? roundTicks(xRange, 6).filter(Number.isInteger) : [];
    this.chart = new Chart(xRange, yRange, xTicks, yRange, `${series.name} at each step`);
    this.chart.addCurve([...series.values.keys()], series.values, colour);
    this.cursor = this.chart.plot.appendChild(element("div", { class: "cursor" }));
    for (const type of ["pointerdown", "pointermove"]) {
      this.chart.plot.addEventListener(type, (event) => {
        if (event.buttons === 1) {
          seek(Math.round(this.chart.pointOf(event).x));
        }
      });
    }

    this.number = element("output", { "aria-live": "off" });
    const title = element("h3", {}, element("strong", {}, series.name), ` ${series.label}`);
    const heading = element("div", { class: "spread" }, title, this.number);
    const attributes = { class: "series", "data-name": series.name };
    this.root = element("div", attributes, heading, this.chart.root);
  }

  show(step) {
    this.number.textContent = formatNumber(this.values[step]);
    this.cursor.style.left = `${this.chart.left(step)}%`;
  }
}

/** A language model's prompt and answer. */
class Exchange {
  constructor(exchanges) {
    this.exchanges = exchanges;
    this.prompt = element("pre", { class: "prompt", tabindex: 0 });
    this.answer = element("pre", { class: "answer", tabindex: 0 });
    this.answerTitle = element("h3");
    this.root = element(
      "div",
      { class: "exchange" },
      element("div", {}, element("h3", {}, "Prompt"), this.prompt),
      element("div", {}, this.answerTitle, this.answer),
    );
  }

  show(step) {
    const exchange = this.exchanges[step] ?? { prompt: "", answer: "", readable: true };
    this.prompt.textContent = exchange.prompt;
    this.prompt.scrollTop = this.prompt.scrollHeight; // The latest observation is at its end.
    this.answer.textContent = exchange.answer ?? "";
    let title = "Answer";
    if (exchange.answer === null) {
      title = "The call failed, so the default action was taken";
    } else if (!exchange.readable) {
      title = "Answer: unreadable, so the default action was taken";
    }
    this.answerTitle.textContent = title;
    this.answerTitle.classList.toggle("failed", !exchange.readable);
  }
}

function makePanelHeader(policy, summary) {
  const length = counted(summary.length, "step");
  const scores = ` · ${length} · return ${formatNumber(summary.total_reward)}`;
  const outcome = element("span", { class: summary.outcome }, summary.outcome);
  const result = element("span", { class: "result" }, outcome, scores);
  return element("header", { class: "spread" }, element("h2", {}, policy.name), result);
}

class Panel {
  /** `seek` is called with a step that the user points at. */
  constructor(policy, summary, episode, seek) {
    this.episode = episode;
    this.mission = element("p", { class: "mission" });
    this.pictures = [];
    if (episode.boards !== null) {
      this.pictures = [
        new Picture(episode.boards, "board", "Board"),
        new Picture(episode.observations, "observation", "Observation"),
      ];
    }
    const actionBars = new ActionBars(episode, policy.action_label);
    const exchanges = episode.exchanges === null ? [] : [new Exchange(episode.exchanges)];
    const plots = episode.series.map((series, index) => {
      const isLast = index === episode.series.length - 1;
      return new SeriesPlot(series, seriesColour(index), isLast, seek);
    });
    this.parts = [actionBars, ...exchanges, ...plots];

    const rootsOf = (parts) => parts.map((part) => part.root);
    const notes = [`Level ${summary.level_id} of ${summary.task}.`, episode.note, ...policy.notes];
    this.root = element(
      "article",
      { class: "card panel" },
      makePanelHeader(policy, summary),
      this.mission,
      element("div", { class: "views" }, ...rootsOf([...this.pictures, actionBars])),
      ...rootsOf([...exchanges, ...plots]),
      element("p", { class: "fine" }, notes.join(" ")),
    );
  }

  resize() {
    this.pictures.forEach((picture) => picture.resize());
  }

  /** Show a step. Beside a longer episode, this one stays at its end. */
  show(requestedStep) {
    const { actions, frameOfStep, missions } = this.episode;
    const step = Math.min(requestedStep, actions.length);
    if (this.pictures.length > 0) {
      const frame = frameOfStep[step];
      this.mission.textContent = missions[frame];
      this.pictures.forEach((picture) => picture.show(frame));
    }
    this.parts.forEach((part) => part.show(step));
  }
}
