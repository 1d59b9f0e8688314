"use strict";
// Elements, numbers and axes. Every string reaches the page as a text node, never as markup.

const LEFT = 152;
const RIGHT = 14;
const byId = (id) => document.getElementById(id);
const tips = new WeakMap();

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "tip") tips.set(node, value);
    else node.setAttribute(name, value);
  }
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

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${Number((value / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function legend(id, entries) {
  const item = ([tone, mark, text]) => html("span", {}, html("i", { class: tone }, mark), text);
  byId(id).replaceChildren(...entries.map(item));
}

// A column is [title, class]. A row is {cells, class}.
function table(id, columns, rows, whenEmpty) {
  const cell = (tag, content, index) => html(tag, { class: columns[index][1] ?? "" }, ...[content ?? ""].flat());
  const head = html("thead", {}, html("tr", {}, ...columns.map(([title], index) => cell("th", title, index))));
  const line = (row) => html("tr", { class: row.class ?? "" }, ...row.cells.map((each, index) => cell("td", each, index)));
  const whole = html("table", {}, head, html("tbody", {}, ...rows.map(line)));
  byId(id).replaceChildren(rows.length ? whole : html("p", { class: "quiet" }, whenEmpty));
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

// A picture whose horizontal axis runs over `range`, in `unit`: "time" (seconds since `start`) or "position".
class Chart {
  constructor(id, title, height, { unit, range, start }) {
    Object.assign(this, { height, unit, start, from: range[0], to: Math.max(range[1], range[0] + 0.001) });
    this.width = Math.max(byId(id).clientWidth, 320);
    byId(id).replaceChildren();
    this.root = draw(byId(id), "svg", { width: this.width, height: height + 20, role: "img", "aria-label": title });
    const box = { x: LEFT - 8, y: 0, width: this.width - LEFT + 8, height };
    draw(draw(this.root, "clipPath", { id: `${id}-clip` }), "rect", box);
    this.plot = draw(this.root, "g", { "clip-path": `url(#${id}-clip)` });
  }

  x(place) {
    const value = typeof place === "number" ? place : place[this.unit];
    return LEFT + ((value - this.from) / (this.to - this.from)) * (this.width - LEFT - RIGHT);
  }

  valueAt(event) {
    const part = (event.clientX - this.root.getBoundingClientRect().left - LEFT) / (this.width - LEFT - RIGHT);
    return this.from + Math.min(1, Math.max(0, part)) * (this.to - this.from);
  }

  bar(from, to, y, height, attributes) {
    const x = this.x(from);
    return draw(this.plot, "rect", { x, y, width: Math.max(1.5, this.x(to) - x), height, ...attributes });
  }

  rule(place, y1, y2, attributes) {
    draw(this.plot, "line", { x1: this.x(place), x2: this.x(place), y1, y2, ...attributes });
  }

  cross(place, y, attributes, r = 4) {
    const d = `M${this.x(place) - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`;
    draw(this.plot, "path", { d, class: `line ${attributes.class}` });
    draw(this.plot, "circle", { cx: this.x(place), cy: y, r: r + 3, class: "target", tip: attributes.tip });
  }

  label(text, y, attributes = { class: "name", tip: text }) {
    draw(this.root, "text", { x: LEFT - 12, y: y + 4, "text-anchor": "end", ...attributes }, shorten(text, 18));
  }

  axis(top = 0) {
    const least = ((this.to - this.from) * 110) / (this.width - LEFT);
    const timed = this.unit === "time";
    const onClock = least > 1 && CLOCK_STEPS.find((each) => each >= least);
    const days = least > 86400 && 86400 * roundStep(least / 86400);
    const step = timed ? days || onClock || roundStep(Math.max(least, 0.001)) : roundStep(Math.max(least, 1));
    const origin = timed ? this.start / 1000 : 0;
    const [first, last] = step >= 10800 ? [5, 16] : [11, step < 0.1 ? 23 : step < 1 ? 21 : 19];
    for (let index = Math.ceil((origin + this.from) / step); index * step - origin <= this.to; index++) {
      const [value, x] = [index * step, this.x(index * step - origin)];
      const clock = () => new Date(Math.round(value * 1000)).toISOString().slice(first, last).replace("T", " ");
      draw(this.plot, "line", { x1: x, x2: x, y1: top, y2: this.height, class: "grid" });
      const anchor = x > this.width - 40 ? "end" : "middle";
      draw(this.root, "text", { x, y: this.height + 14, "text-anchor": anchor }, timed ? clock() : count(value));
    }
  }

  onDrag(chosen) {
    this.root.addEventListener("pointerdown", (down) => {
      const first = this.valueAt(down);
      const span = (event) => [first, this.valueAt(event)].sort((a, b) => a - b);
      let shade;
      this.root.onpointermove = (move) => {
        this.root.setPointerCapture(down.pointerId);
        shade?.remove();
        shade = this.bar(...span(move), 0, this.height, { class: "wash call" });
      };
      this.root.onpointerup = this.root.onpointercancel = (up) => {
        shade?.remove();
        this.root.onpointermove = this.root.onpointerup = this.root.onpointercancel = null;
        const [from, to] = span(up);
        if (up.type === "pointerup" && this.x(to) - this.x(from) > 8) chosen([from, to]);
      };
    });
  }
}

document.addEventListener("pointermove", (event) => {
  const [tip, text] = [byId("tip"), tips.get(event.target)];
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = typeof text === "function" ? text(event) : text;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 440))}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
});
