// Drawing boards and observations. A picture is a grid of indices into the atlas, which is one
// image with every tile that torchgrid's renderer drew. So nothing here knows any game.
"use strict";

const BLANK_TILE = 0; // It pads a picture that is smaller than the others of its episode.
const MAX_PICTURE_HEIGHT = 400; // CSS pixels

const cutTiles = new Map();

/** Return a tile as a canvas of its own. Scaled within the atlas, it would blur into others. */
function cutTile(index) {
  if (!cutTiles.has(index)) {
    const { tile_size: size, columns } = INDEX.atlas;
    const canvas = element("canvas", { width: size, height: size });
    const left = (index % columns) * size;
    const top = Math.floor(index / columns) * size;
    canvas.getContext("2d").drawImage(byId("atlas"), left, top, size, size, 0, 0, size, size);
    cutTiles.set(index, canvas);
  }
  return cutTiles.get(index);
}

class Picture {
  /** `frames` is an unpacked array [frames, rows, columns] of tile indices. */
  constructor(frames, className, caption) {
    this.frames = frames;
    this.canvas = element("canvas", { class: className, role: "img", "aria-label": caption });
    this.root = element("figure", {}, element("figcaption", {}, caption), this.canvas);
    this.cellSize = 0;
    this.drawnTiles = [];
  }

  /** Fit the canvas to its place, with a whole number of the screen's pixels for each cell. */
  resize() {
    const [, rows, columns] = this.frames.shape;
    const cssSize = Math.min(this.root.clientWidth / columns, MAX_PICTURE_HEIGHT / rows, 80);
    this.cellSize = Math.max(1, Math.floor(cssSize * devicePixelRatio));
    this.canvas.width = columns * this.cellSize;
    this.canvas.height = rows * this.cellSize;
    this.canvas.style.width = `${this.canvas.width / devicePixelRatio}px`;
    this.drawnTiles = [];
  }

  /** Draw the cells in which a frame differs from the one on the canvas. */
  show(frame) {
    const columns = this.frames.shape[2];
    const size = this.cellSize;
    const context = this.canvas.getContext("2d");
    context.imageSmoothingQuality = "high";
    const tiles = entryAt(this.frames, frame);
    tiles.forEach((tile, cell) => {
      if (tile === this.drawnTiles[cell]) {
        return;
      }
      const left = (cell % columns) * size;
      const top = Math.floor(cell / columns) * size;
      if (tile === BLANK_TILE) {
        context.clearRect(left, top, size, size);
      } else {
        context.drawImage(cutTile(tile), left, top, size, size);
      }
    });
    this.drawnTiles = tiles;
  }
}
