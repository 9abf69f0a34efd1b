// Starting the page, and switching between its two screens.
"use strict";

const MAX_OPEN_NOTES = 3; // With more notes than this, their box starts closed.

function showNotes() {
  byId("notes").hidden = INDEX.notes.length === 0;
  byId("notes").open = INDEX.notes.length <= MAX_OPEN_NOTES;
  byId("note-count").textContent = counted(INDEX.notes.length, "note");
  byId("note-list").replaceChildren(...INDEX.notes.map((note) => element("li", {}, note)));
}

function start() {
  showNotes();
  const episodesScreen = INDEX.policies.length > 0 ? new EpisodesScreen() : null;

  function showScreen(shownName) {
    for (const name of ["runs", "episodes"]) {
      byId(`${name}-screen`).hidden = name !== shownName;
      byId(`show-${name}`).setAttribute("aria-current", name === shownName);
    }
    episodesScreen?.player.pause();
    episodesScreen?.player.resize(); // A hidden picture had no size to fit.
  }

  if (INDEX.runs.length > 0) {
    new RunsScreen((policyIndex) => {
      episodesScreen.watch(policyIndex);
      showScreen("episodes");
    });
  }
  byId("show-runs").hidden = INDEX.runs.length === 0;
  byId("show-episodes").hidden = episodesScreen === null;
  byId("show-runs").addEventListener("click", () => showScreen("runs"));
  byId("show-episodes").addEventListener("click", () => showScreen("episodes"));
  if (episodesScreen !== null && INDEX.runs.length <= 1) {
    showScreen("episodes");
  } else if (INDEX.runs.length > 0) {
    showScreen("runs");
  }
}

addEventListener("load", start); // By then the atlas can be drawn from.
