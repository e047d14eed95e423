// Colours the steps by one unit of a gate or state, and draws all its units.

const [layerMenu, valueMenu, unitMenu, canvas] = ["layer", "value", "unit", "units"].map(byId);

const spans = data.activations.items.flatMap(([number, tokens]) => {
  const line = add(byId("texts"), "p");
  line.dir = "auto";
  line.dataset.item = number;
  return tokens.map((token) => {
    const span = add(line, "span");
    span.textContent = token === "\n" ? "↵" : token;
    if (token === "\n") add(line, "br");
    return span;
  });
});

let units = []; // for each unit of the chosen value, its value at every token

const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;

function variance(values) {
  const centre = mean(values);
  return mean(values.map((value) => (value - centre) ** 2));
}

function showLayer() {
  fill(valueMenu, data.activations.layers[layerMenu.selectedIndex].values.map((value) => value.name));
  showValue();
}

function showValue() {
  const { scales, levels } = data.activations.layers[layerMenu.selectedIndex].values[valueMenu.selectedIndex];
  const bytes = unpacked(levels);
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
  byId("lowest").textContent = (-scale).toFixed(2);
  byId("highest").textContent = scale.toFixed(2);
}

layerMenu.onchange = showLayer;
valueMenu.onchange = showValue;
unitMenu.onchange = showUnit;
canvas.onclick = (event) => {
  const row = Math.floor((event.offsetY / canvas.clientHeight) * canvas.height);
  unitMenu.selectedIndex = Math.max(0, Math.min(row, canvas.height - 1));
  showUnit();
};
fill(layerMenu, data.activations.layers.map((layer) => layer.name));
showLayer();
