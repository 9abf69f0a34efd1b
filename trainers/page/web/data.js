// Reading the data that the page holds. `contents.py` describes every field.
"use strict";

const INDEX = JSON.parse(byId("index").textContent);

const ARRAY_TYPES = { uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };

/** Undo base64 and zlib's compression. */
function inflate(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

/** Undo the packing of `packing.py`. An array becomes its `shape` and flat `values`. */
async function unpack(packed) {
  if (packed === null) {
    return null;
  }
  const buffer = await inflate(packed.data);
  if (packed.type === "json") {
    return JSON.parse(new TextDecoder().decode(buffer));
  }
  return { shape: packed.shape, values: new ARRAY_TYPES[packed.type](buffer) };
}

/** Return the flat values at one index of an unpacked array's first dimension. */
function entryAt(array, index) {
  const size = array.values.length / array.shape[0];
  return array.values.subarray(index * size, (index + 1) * size);
}

/** Decode the steps of an episode, as one of its agents had them. */
async function loadEpisode(summary, agentIndex) {
  const stored = JSON.parse(byId(`episode-${summary.block}`).textContent);
  const agent = stored.agents[agentIndex];
  const series = [];
  for (const { name, label, values } of agent.series) {
    series.push({ name, label, values: (await unpack(values)).values });
  }
  return {
    actionNames: stored.action_names,
    note: stored.note,
    frameOfStep: (await unpack(stored.frame_of_step))?.values,
    missions: await unpack(stored.missions),
    exchanges: await unpack(stored.exchanges),
    boards: await unpack(agent.boards),
    observations: await unpack(agent.observations),
    actions: (await unpack(agent.actions)).values,
    probabilities: await unpack(agent.probabilities),
    qValues: await unpack(agent.q_values),
    series,
  };
}
