// The player: the slider and its buttons, which move one or two panels through their steps.
"use strict";

const MILLISECONDS_PER_STEP = 125;

class Player {
  constructor() {
    this.panels = [];
    this.step = 0;
    this.lastStep = 0;
    this.timer = null;
    this.latestRequest = null;
    byId("slider").addEventListener("input", (event) => this.seek(event.target.valueAsNumber));
    byId("back").addEventListener("click", () => this.seek(this.step - 1));
    byId("forward").addEventListener("click", () => this.seek(this.step + 1));
    byId("play").addEventListener("click", () => this.togglePlaying());
    addEventListener("resize", () => this.resize());
  }

  /**
   * Show episodes side by side at a step. Each of `choices` has a `policy`, and the `summary` of
   * its episode, which is undefined if that policy has none on the level.
   */
  async open(choices, agentIndex, step) {
    this.pause();
    this.step = step; // Keys that are pressed during the decoding go on from here.
    this.lastStep = Math.max(0, ...choices.map(({ summary }) => summary?.length ?? 0));
    this.latestRequest = choices;
    byId("player").setAttribute("aria-busy", true);
    const loading = choices.map(({ summary }) => summary && loadEpisode(summary, agentIndex));
    const episodes = await Promise.all(loading);
    if (this.latestRequest !== choices) {
      return; // The user has chosen something else in the meantime.
    }

    this.panels = [];
    const roots = choices.map(({ policy, summary }, index) => {
      if (summary === undefined) {
        const text = `${policy.name} has no episode on this level.`;
        return element("p", { class: "card muted" }, text);
      }
      const seek = (target) => this.seek(target);
      this.panels.push(new Panel(policy, summary, episodes[index], seek));
      return this.panels.at(-1).root;
    });
    byId("panels").replaceChildren(...roots);
    byId("player").hidden = choices.length === 0;
    byId("slider").max = this.lastStep;
    this.resize();
    byId("player").setAttribute("aria-busy", false);
  }

  resize() {
    this.panels.forEach((panel) => panel.resize());
    this.show(this.step);
  }

  show(step) {
    this.step = Math.max(0, Math.min(step, this.lastStep));
    byId("slider").value = this.step;
    byId("step").textContent = `step ${this.step} of ${this.lastStep}`;
    this.panels.forEach((panel) => panel.show(this.step));
  }

  seek(step) {
    this.pause();
    this.show(step);
  }

  pause() {
    clearInterval(this.timer);
    this.timer = null;
    byId("play").textContent = "Play";
  }

  togglePlaying() {
    if (this.timer !== null) {
      this.pause();
      return;
    }
    if (this.step === this.lastStep) {
      this.show(0);
    }
    byId("play").textContent = "Pause";
    this.timer = setInterval(() => {
      this.show(this.step + 1);
      if (this.step === this.lastStep) {
        this.pause();
      }
    }, MILLISECONDS_PER_STEP);
  }
}
