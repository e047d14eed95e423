// Draws each attention map as a table, for one layer and head or for the mean of several.

const attentionMenus = ["attention-layer", "attention-head"].map(byId);

const maps = data.attention.map((item, number) => {
  const table = byId("maps").querySelectorAll("table")[number];
  const top = table.insertRow();
  const tag = item.source.some((label) => label.length > 1) ? "span" : "div"; // a span is turned on its side
  for (const label of ["", ...item.source]) add(add(top, "th"), tag).textContent = label;
  const cells = item.target.flatMap((token) => {
    const row = table.insertRow();
    add(row, "th").textContent = token;
    return item.source.map(() => row.insertCell());
  });
  return { cells, layers: item.layers.map((heads) => heads.map(unpacked)) };
});

// The first option of a menu is the mean of the others.
const picked = (all, menu) => (menu.selectedIndex ? [all[menu.selectedIndex - 1]] : all);

function showAttention() {
  for (const { cells, layers } of maps) {
    const heads = picked(layers, attentionMenus[0]).flatMap((layer) => picked(layer, attentionMenus[1]));
    const weights = cells.map((_, at) => mean(heads.map((head) => head[at])) / data.levels);
    const scale = Math.max(...weights) || 1;
    cells.forEach((cell, at) => {
      cell.style.backgroundColor = `rgb(${colour(weights[at] / scale)})`;
      cell.title = weights[at].toFixed(2);
    });
  }
}

[maps[0].layers, maps[0].layers[0]].forEach((all, at) => {
  fill(attentionMenus[at], ["mean", ...all.map((_, number) => String(number + 1))]);
  attentionMenus[at].onchange = showAttention;
});
showAttention();
