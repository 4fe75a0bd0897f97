"use strict";
// Elements and formats. Data enters the page only as text nodes and numbers, never as markup.

const byId = id => document.getElementById(id);
const colour = name => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const standing = row => (row.final ? "final" : "provisional");

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function showTable(id, heads, rows, whenEmpty) {
  const cell = value => html("td", { title: value ?? "" }, value ?? "");
  const body = rows.map(row => html("tr", { class: row.standing ?? "" }, ...(row.cells ?? row).map(cell)));
  const head = html("tr", {}, ...(rows.length ? heads : [whenEmpty]).map(text => html("th", {}, text)));
  byId(id).replaceChildren(head, ...body);
}

function showFacts(id, facts) {
  const known = Object.entries(facts).filter(([, value]) => value != null);
  byId(id).replaceChildren(...known.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

const count = number => number.toLocaleString("en");
const moment = time => (time ? new Date(time).toISOString().slice(0, 19).replace("T", " ") : null);
const metres = length => (length < 1000 ? `${Math.round(length)} m` : `${count(+(length / 1000).toFixed(1))} km`);

function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
  const [unit, size] = units.find(([, size]) => Math.abs(seconds) >= size) ?? units.at(-1);
  return `${+(seconds / size).toFixed(1)}${unit}`;
}

/** The greatest of 1, 2 or 5 times a power of ten that is not above a number. */
function roundDown(number) {
  const power = 10 ** Math.floor(Math.log10(number));
  return power * [5, 2, 1].find(step => step * power <= number || step === 1);
}
