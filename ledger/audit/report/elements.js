"use strict";
// Elements and numbers. Every string reaches the page as a text node, never as markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

function draw(parent, tag, attributes = {}, ...children) {
  return parent.appendChild(filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children));
}

const count = (value) => value.toLocaleString("en-US");
const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
const greatest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const shorten = (text, most) => ([...text].length > most ? `${[...text].slice(0, most - 1).join("")}…` : text);

const note = (id, ...sentences) => (byId(id).textContent = sentences.filter(Boolean).join(" "));

// Long names tend to differ in only a few letters, such as a rank. Each label keeps those, in at most `most` letters.
function toldApart(names, most) {
  const spelled = names.map((name) => [...name]);
  const shared = (letterAt) => {
    let length = 0;
    while (spelled.every((name) => length < name.length - 1 && letterAt(name, length) === letterAt(spelled[0], length))) length++;
    return names.length > 1 ? length : 0;
  };
  if (spelled.every((name) => name.length <= most)) return names;
  const [head, tail] = [shared((name, at) => name[at]), shared((name, at) => name.at(-1 - at))];
  const labels = spelled.map((name) => {
    if (name.length <= most) return name.join("");
    const to = tail > 3 ? Math.max(head + 1, name.length - tail) : name.length;
    const room = most - 1 - (to < name.length);
    const from = Math.max(0, Math.min(head, to - room));
    const half = Math.floor(room / 2);
    const kept = to - from <= room ? name.slice(from, to) : [...name.slice(from, from + half - 1), "…", ...name.slice(to - half, to)];
    return `${from ? "…" : ""}${kept.join("")}${to < name.length ? "…" : ""}`;
  });
  return new Set(labels).size === labels.length ? labels : labels.map((label, index) => shorten(`${index + 1}: ${label}`, most));
}

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${Number((value / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function legend(id, entries) {
  const item = ([tone, mark, text]) => html("span", {}, html("i", { class: tone }, mark), text);
  byId(id).replaceChildren(...entries.map(item));
}

// A column is [title, class]. A row is {cells, class}. On a narrow screen each cell shows its column's title.
function table(id, columns, rows, whenEmpty) {
  const cell = (tag, content, index) => {
    const [title, style = ""] = columns[index];
    return html(tag, { class: style, "data-title": title }, ...[content ?? ""].flat().filter((part) => part !== ""));
  };
  const head = html("thead", {}, html("tr", {}, ...columns.map(([title], index) => cell("th", title, index))));
  const line = (row) => html("tr", { class: row.class ?? "" }, ...row.cells.map((each, index) => cell("td", each, index)));
  const whole = html("table", {}, head, html("tbody", {}, ...rows.map(line)));
  byId(id).replaceChildren(rows.length ? whole : html("p", { class: "quiet" }, whenEmpty));
}
