"use strict";
// What the scripts of the sections share. The page runs them as one.

const byId = (id) => document.getElementById(id);
const add = (parent, tag) => parent.appendChild(document.createElement(tag));
const unpacked = (text) => Int8Array.from(atob(text), (character) => character.charCodeAt(0));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

const data = JSON.parse(byId("data").textContent);
const NEGATIVE = [74, 144, 217];
const POSITIVE = [232, 118, 58];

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
