// Making elements, and writing numbers. All the page's scripts share one global scope.
"use strict";

const NO_VALUE = "–";
const COLOUR_COUNT = 8; // The style sheet defines this many colours for curves.

function byId(id) {
  return document.getElementById(id);
}

/**
 * Make an element. A child that is a string becomes a text node, so users' text is never parsed.
 * A child that is null is left out.
 */
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== null));
  return node;
}

/** Give a <select> these [value, text] options, and keep its choice if that is still among them. */
function setOptions(select, options) {
  const previous = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === previous)) {
    select.value = previous;
  }
}

/** Return the colour with this number, from those that the style sheet defines for curves. */
function seriesColour(number) {
  return `var(--series-${number % COLOUR_COUNT})`;
}

const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** Write a number with four significant digits. */
function formatNumber(value) {
  if (value === null || value === undefined) {
    return NO_VALUE;
  }
  if (value !== 0 && Math.abs(value) < 1e-4) {
    return value.toExponential(3);
  }
  return FOUR_DIGITS.format(value + 0); // Adding 0 turns -0 into 0.
}

/** Write a number in a few characters, such as "2.5M". */
function formatShort(value) {
  if (value === null) {
    return NO_VALUE;
  }
  if (value !== 0 && Math.abs(value) < 1e-3) {
    return value.toExponential(1);
  }
  return COMPACT.format(value + 0);
}

function formatPercent(fraction) {
  return fraction === null ? NO_VALUE : `${(100 * fraction).toFixed(1)}%`;
}

/** Write a count with its noun, as in "1 step" or "2 steps". */
function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
