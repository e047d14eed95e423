"use strict";
// Colours the text by one unit of a gate or state, and draws all its units.

const data = JSON.parse(document.getElementById("data").textContent);
const [layerMenu, valueMenu, unitMenu, canvas, texts] = ["layer", "value", "unit", "units", "texts"].map((id) =>
  document.getElementById(id),
);
const NEGATIVE = [74, 144, 217];
const POSITIVE = [232, 118, 58];

const spans = data.items.flatMap((tokens) => {
  const line = texts.appendChild(document.createElement("p"));
  line.dir = "auto";
  return tokens.map((token) => {
    const span = line.appendChild(document.createElement("span"));
    span.textContent = token === "\n" ? "↵" : token;
    if (token === "\n") line.appendChild(document.createElement("br"));
    return span;
  });
});

let units = []; // for each unit of the chosen value, its value at every token

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;

function variance(values) {
  const centre = mean(values);
  return mean(values.map((value) => (value - centre) ** 2));
}

// White at 0, and a full colour at -1 and 1.
function colour(share) {
  return (share < 0 ? NEGATIVE : POSITIVE).map((full) => Math.round(255 + (full - 255) * Math.abs(share)));
}

// Replaces a menu's options, keeping the choice if it is still there.
function fill(menu, names) {
  const chosen = menu.value;
  menu.replaceChildren(...names.map((name) => new Option(name)));
  if (names.includes(chosen)) menu.value = chosen;
}

function showLayer() {
  fill(valueMenu, data.layers[layerMenu.selectedIndex].values.map((value) => value.name));
  showValue();
}

function showValue() {
  const { scales, levels } = data.layers[layerMenu.selectedIndex].values[valueMenu.selectedIndex];
  const bytes = Int8Array.from(atob(levels), (character) => character.charCodeAt(0));
  units = scales.map((scale, unit) => spans.map((_, at) => (bytes[at * scales.length + unit] * scale) / data.levels));
  const variances = units.map(variance);
  const order = [...units.keys()].sort((one, other) => variances[other] - variances[one]);
  fill(unitMenu, [...order.map(String), "mean"]);
  drawUnits(order);
  showUnit();
}

function drawUnits(order) {
  [canvas.width, canvas.height] = [spans.length, order.length];
  const image = new ImageData(canvas.width, canvas.height);
  order.forEach((unit, row) => {
    const scale = Math.max(largest(units[unit]), 1);
    units[unit].forEach((value, at) => image.data.set([...colour(value / scale), 255], 4 * (row * spans.length + at)));
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
}

function showUnit() {
  const values = units[unitMenu.value] ?? spans.map((_, at) => mean(units.map((unit) => unit[at])));
  const scale = largest(values);
  spans.forEach((span, at) => {
    span.style.backgroundColor = `rgb(${colour(values[at] / scale)})`;
    span.title = values[at].toFixed(2);
  });
  document.getElementById("lowest").textContent = (-scale).toFixed(2);
  document.getElementById("highest").textContent = scale.toFixed(2);
}

layerMenu.onchange = showLayer;
valueMenu.onchange = showValue;
unitMenu.onchange = showUnit;
canvas.onclick = (event) => {
  const row = Math.floor((event.offsetY / canvas.clientHeight) * canvas.height);
  unitMenu.selectedIndex = Math.max(0, Math.min(row, canvas.height - 1));
  showUnit();
};
fill(layerMenu, data.layers.map((layer) => layer.name));
showLayer();
