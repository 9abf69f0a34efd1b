// A line chart, for both the runs' curves and the plots of an episode.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Return the lowest and the highest finite value in some lists, as a range that is not empty. */
function rangeOf(lists) {
  let low = Infinity;
  let high = -Infinity;
  for (const values of lists) {
    for (const value of values) {
      if (Number.isFinite(value)) {
        low = Math.min(low, value);
        high = Math.max(high, value);
      }
    }
  }
  if (low < high) {
    return [low, high];
  }
  if (low === high && low !== 0) {
    return [Math.min(low, 0), Math.max(high, 0)];
  }
  return [0, 1];
}

/** Return about `count` round numbers within a range. */
function roundTicks([low, high], count) {
  const roughGap = (high - low) / count;
  const powerOfTen = 10 ** Math.floor(Math.log10(roughGap));
  const gap = powerOfTen * [1, 2, 5, 10].find((factor) => factor * powerOfTen >= 0.8 * roughGap);
  const ticks = [];
  for (let multiple = Math.ceil(low / gap); multiple * gap <= high + gap / 1e6; multiple++) {
    ticks.push(multiple * gap);
  }
  return ticks;
}

/** Inside a chart, a position is a percentage of the plot's width or height, from the top left. */
class Chart {
  constructor(xRange, yRange, xTicks, yTicks, description) {
    this.xRange = xRange;
    this.yRange = yRange;
    this.svg = document.createElementNS(SVG_NAMESPACE, "svg");
    this.svg.setAttribute("viewBox", "0 0 100 100");
    this.svg.setAttribute("preserveAspectRatio", "none");
    this.plot = element("div", { class: "plot" }, this.svg);
    const attributes = { class: "chart", role: "img", "aria-label": description };
    this.root = element("div", attributes, this.plot);

    for (const tick of yTicks) {
      this.addPath("grid", `M0,${this.top(tick)}H100`);
      this.addLabel("y-label", tick).style.top = `${this.top(tick)}%`;
    }
    for (const tick of xTicks) {
      this.addLabel("x-label", tick).style.left = `${this.left(tick)}%`;
    }
  }

  left(x) {
    const [low, high] = this.xRange;
    return (100 * (x - low)) / (high - low);
  }

  top(y) {
    const [low, high] = this.yRange;
    return (100 * (high - y)) / (high - low);
  }

  /** Return the point of the data's coordinates that a pointer event is at. */
  pointOf(event) {
    const box = this.plot.getBoundingClientRect();
    const across = (event.clientX - box.left) / box.width;
    const down = (event.clientY - box.top) / box.height;
    return {
      x: this.xRange[0] + across * (this.xRange[1] - this.xRange[0]),
      y: this.yRange[1] - down * (this.yRange[1] - this.yRange[0]),
    };
  }

  /** Draw a line through the points, with a gap at each that is not finite. Return its element. */
  addCurve(xs, ys, colour) {
    const commands = [];
    let isJoined = false;
    for (let index = 0; index < ys.length; index++) {
      const isFinite = Number.isFinite(xs[index]) && Number.isFinite(ys[index]);
      if (isFinite) {
        const point = `${this.left(xs[index]).toFixed(3)},${this.top(ys[index]).toFixed(2)}`;
        commands.push(isJoined ? `L${point}` : `M${point}h0`); // "h0" makes a lone point show.
      }
      isJoined = isFinite;
    }
    const path = this.addPath("curve", commands.join(""));
    path.classList.toggle("single-point", commands.length === 1);
    path.style.stroke = colour;
    return path;
  }

  addPath(className, commands) {
    const path = document.createElementNS(SVG_NAMESPACE, "path");
    path.setAttribute("class", className);
    path.setAttribute("d", commands);
    return this.svg.appendChild(path);
  }

  addLabel(className, value) {
    return this.plot.appendChild(element("span", { class: className }, formatShort(value)));
  }
}
