// The screen "Episodes": choosing a policy, a rival to show beside it, an agent and an episode.
"use strict";

const OUTCOME_ORDER = ["failed", "unfinished", "ended", "succeeded"];

/** Put failures first, and within an outcome the lowest returns first. */
function compareEpisodes(first, second) {
  const byOutcome = OUTCOME_ORDER.indexOf(first.outcome) - OUTCOME_ORDER.indexOf(second.outcome);
  return byOutcome || first.total_reward - second.total_reward;
}

/** Return a policy's episode on the same level as another episode, if it has one. */
function episodeOnLevel(policy, summary) {
  return policy?.episodes.find((other) => other.level === summary?.level);
}

class EpisodesScreen {
  constructor() {
    this.player = new Player();
    this.listed = []; // the episodes that pass the filters, in order
    this.current = undefined;
    setOptions(byId("policy"), INDEX.policies.map((policy, index) => [index, policy.name]));
    const firstRun = INDEX.policies[0].run; // Its last checkpoint is shown first.
    byId("policy").value = INDEX.policies.findLastIndex((policy) => policy.run === firstRun);

    byId("policy").addEventListener("change", () => {
      this.showPolicy(episodeOnLevel(this.policy, this.current)); // This stays on the same level.
    });
    byId("rival").addEventListener("change", () => this.showPolicy(this.current));
    byId("agent").addEventListener("change", () => this.open(this.current, this.player.step));
    byId("outcome").addEventListener("change", () => this.showList(this.current));
    byId("search").addEventListener("input", () => this.showList(this.current));
    addEventListener("keydown", (event) => this.handleKey(event));
    this.showPolicy();
  }

  get policy() {
    return INDEX.policies[byId("policy").value];
  }

  /** The policy that is shown beside the first, or undefined. */
  get rival() {
    return INDEX.policies[byId("rival").value];
  }

  /** Show a policy's first failure. */
  watch(policyIndex) {
    byId("policy").value = policyIndex;
    this.showPolicy();
  }

  /** Fill the controls for the chosen policy, and open the `preferred` or the first episode. */
  showPolicy(preferred) {
    const policy = this.policy;
    const levels = new Set(policy.episodes.map((summary) => summary.level));
    const rivalOptions = [["none", "nothing"]];
    INDEX.policies.forEach((other, index) => {
      if (other !== policy && other.episodes.some((summary) => levels.has(summary.level))) {
        rivalOptions.push([index, other.name]);
      }
    });
    setOptions(byId("rival"), rivalOptions);
    byId("rival-control").hidden = rivalOptions.length === 1;

    setOptions(byId("agent"), policy.agent_names.map((name, index) => [index, name]));
    byId("agent-control").hidden = policy.agent_names.length === 1;

    const outcomes = OUTCOME_ORDER.filter((outcome) =>
      policy.episodes.some((summary) => summary.outcome === outcome),
    );
    const outcomeOptions = [["all", "all outcomes"], ...outcomes.map((name) => [name, name])];
    if (this.rival !== undefined) {
      outcomeOptions.push(["differ", "the two outcomes differ"]);
    }
    setOptions(byId("outcome"), outcomeOptions);
    byId("selection").textContent = policy.selection;
    this.showList(preferred);
  }

  passesFilters(summary) {
    const text = `${summary.mission} ${summary.task} ${summary.level_id}`.toLowerCase();
    if (!text.includes(byId("search").value.trim().toLowerCase())) {
      return false;
    }
    const outcome = byId("outcome").value;
    if (outcome === "differ") {
      const beside = episodeOnLevel(this.rival, summary);
      return beside !== undefined && beside.outcome !== summary.outcome;
    }
    return outcome === "all" || outcome === summary.outcome;
  }

  showList(preferred) {
    const episodes = this.policy.episodes;
    this.listed = episodes.filter((summary) => this.passesFilters(summary)).sort(compareEpisodes);
    byId("episode-list").replaceChildren(...this.listed.map((summary) => this.makeItem(summary)));
    const total = counted(episodes.length, "episode");
    byId("episode-count").textContent = `${this.listed.length} of ${total}`;
    const summary = this.listed.includes(preferred) ? preferred : this.listed[0];
    this.open(summary, summary === this.current ? this.player.step : 0);
  }

  makeItem(summary) {
    const outcome = element("span", { class: summary.outcome }, summary.outcome);
    const length = element("span", { class: "muted" }, counted(summary.length, "step"));
    const beside = episodeOnLevel(this.rival, summary);
    const details = [
      `return ${formatShort(summary.total_reward)}`,
      beside === undefined ? summary.mission : `beside: ${beside.outcome}`,
    ];
    const title = `${summary.mission}\nlevel ${summary.level_id} of ${summary.task}`;
    const button = element(
      "button",
      { type: "button", title },
      element("span", { class: "spread" }, outcome, length),
      element("span", { class: "fine" }, details.filter(Boolean).join(" · ")),
    );
    button.addEventListener("click", () => this.open(summary, 0));
    return element("li", {}, button);
  }

  open(summary, step) {
    this.current = summary;
    byId("episode-list").querySelectorAll("button").forEach((button, index) => {
      button.setAttribute("aria-current", this.listed[index] === summary);
    });
    const choices = [];
    if (summary !== undefined) {
      choices.push({ policy: this.policy, summary });
      if (this.rival !== undefined) {
        choices.push({ policy: this.rival, summary: episodeOnLevel(this.rival, summary) });
      }
    }
    this.player.open(choices, Number(byId("agent").value), step);
  }

  openNeighbour(offset) {
    const index = this.listed.indexOf(this.current) + offset;
    if (this.listed[index] !== undefined) {
      this.open(this.listed[index], 0);
      byId("episode-list").children[index].firstChild.focus();
    }
  }

  handleKey(event) {
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (byId("episodes-screen").hidden || hasModifier || event.target === byId("search")) {
      return;
    }
    const player = this.player;
    const stride = event.shiftKey ? 10 : 1;
    const actions = new Map([
      ["arrowleft", () => player.seek(player.step - stride)],
      ["arrowright", () => player.seek(player.step + stride)],
    ]);
    // A menu keeps its own keys, apart from the two above. Up and down still choose in it.
    if (!event.target.matches("select")) {
      actions.set("home", () => player.seek(0));
      actions.set("end", () => player.seek(player.lastStep));
      actions.set("j", () => this.openNeighbour(1));
      actions.set("k", () => this.openNeighbour(-1));
    }
    // Space presses the control that has the focus, unless that would change nothing.
    if (!event.target.matches("select, summary, button:not([aria-current='true'])")) {
      actions.set(" ", () => player.togglePlaying());
    }
    const action = actions.get(event.key.toLowerCase());
    if (action !== undefined) {
      event.preventDefault();
      action();
    }
  }
}
