// A picture with a horizontal axis, which can be read and zoomed by mouse, touch and keyboard.

const RIGHT = 14;
const REACH = { mouse: 8, pen: 16, touch: 24 }; // how far from a mark, in pixels, pointing at it still counts

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

function hideTip() {
  byId("tip").hidden = true;
  for (const outline of document.querySelectorAll("svg .chosen")) outline.remove();
}

// The part of a range that is on show. Charts that share one zoom together.
class Zoom {
  constructor(controls, whole, redraw) {
    Object.assign(this, { whole, redraw, chosen: null });
    this.actions = [
      ["+", "+", "Zoom in", (around) => this.scale(0.5, around)],
      ["-", "−", "Zoom out", (around) => this.scale(2, around)],
      ["[", "←", "Earlier", () => this.shift(-0.5)],
      ["]", "→", "Later", () => this.shift(0.5)],
      ["0", "All", "Show all", () => this.to(null)],
    ];
    for (const [, sign, title, act] of this.actions) {
      byId(controls).appendChild(html("button", { "aria-label": title, title }, sign)).onclick = () => act();
    }
  }

  get range() {
    return this.chosen ?? this.whole();
  }

  to(range) {
    const [first, last] = this.whole();
    const span = range && Math.max(range[1] - range[0], 0.001);
    const from = range && Math.max(first, Math.min(range[0], last - span));
    this.chosen = range && span < last - first ? [from, from + span] : null;
    this.redraw();
  }

  scale(factor, around) {
    const [from, to] = this.range;
    const [middle, half] = [around ?? (from + to) / 2, ((to - from) * factor) / 2];
    this.to([middle - half, middle + half]);
  }

  shift(part) {
    const [from, to] = this.range;
    this.to([from, to].map((end) => end + (to - from) * part));
  }
}

// `unit` is "time" (seconds since `start`) or "position". A mark is a box of the picture that has something to say.
class Chart {
  constructor(id, height, { unit, start }, zoom) {
    const [frame, [from, to]] = [byId(id), zoom.range];
    Object.assign(this, { frame, height, unit, start, zoom, from, to: Math.max(to, from + 0.001), marks: [] });
    this.width = Math.max(frame.clientWidth, 240);
    [this.left, this.letters] = this.width < 560 ? [92, 11] : [152, 18];
    hideTip();
    frame.replaceChildren();
    this.root = draw(frame, "svg", { width: this.width, height: height + 20, "aria-hidden": true });
    const box = { x: this.left - 8, y: 0, width: this.width - this.left + 8, height };
    draw(draw(this.root, "clipPath", { id: `${id}-clip` }), "rect", box);
    this.plot = draw(this.root, "g", { "clip-path": `url(#${id}-clip)` });
    this.listen();
  }

  get right() {
    return this.width - RIGHT;
  }

  x(place) {
    const value = typeof place === "number" ? place : place[this.unit];
    return this.left + ((value - this.from) / (this.to - this.from)) * (this.right - this.left);
  }

  valueAt(x) {
    return this.from + Math.min(1, Math.max(0, (x - this.left) / (this.right - this.left))) * (this.to - this.from);
  }

  bar(from, to, y, height, style) {
    const x = this.x(from);
    return draw(this.plot, "rect", { x, y, width: Math.max(1.5, this.x(to) - x), height, class: style });
  }

  rule(place, y1, y2, style) {
    draw(this.plot, "line", { x1: this.x(place), x2: this.x(place), y1, y2, class: style });
  }

  gridLine(y) {
    draw(this.plot, "line", { x1: this.left, x2: this.right, y1: y, y2: y, class: "grid" });
  }

  cross(x, y, tone, r = 4) {
    draw(this.plot, "path", { d: `M${x - r} ${y - r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`, class: `line ${tone}` });
  }

  label(text, y, style = "name") {
    draw(this.root, "text", { x: this.left - 12, y: y + 4, "text-anchor": "end", class: style }, shorten(text, this.letters));
  }

  axis(top = 0) {
    const least = ((this.to - this.from) * (this.width < 560 ? 62 : 100)) / (this.width - this.left);
    const timed = this.unit === "time";
    const onClock = least > 1 && CLOCK_STEPS.find((each) => each >= least);
    const days = least > 86400 && 86400 * roundStep(least / 86400);
    const step = timed ? days || onClock || roundStep(Math.max(least, 0.001)) : roundStep(Math.max(least, 1));
    const origin = timed ? this.start / 1000 : 0;
    const [first, last] = step >= 10800 ? [5, 16] : [11, step < 0.1 ? 23 : step < 1 ? 21 : 19];
    let labelled = -Infinity;
    for (let index = Math.ceil((origin + this.from) / step); index * step - origin <= this.to; index++) {
      const [value, x] = [index * step, this.x(index * step - origin)];
      const clock = () => new Date(Math.round(value * 1000)).toISOString().slice(first, last).replace("T", " ");
      draw(this.plot, "line", { x1: x, x2: x, y1: top, y2: this.height, class: "grid" });
      const label = draw(this.root, "text", { y: this.height + 14, "text-anchor": "middle", class: "tick" }, timed ? clock() : count(value));
      const half = label.getComputedTextLength() / 2;
      const middle = Math.min(x, this.width - half); // the last label moves in, since a phone has room for only two
      label.setAttribute("x", middle);
      if (middle - half < labelled + 8) label.remove();
      else labelled = middle + half;
    }
  }

  mark(x1, x2, y1, y2, tip, onTop = false) {
    if (x2 >= this.left - 1 && x1 <= this.right + 1) {
      this.marks.push({ x1: Math.max(x1, this.left - 8), x2: Math.min(x2, this.width), y1, y2, tip, onTop });
    }
  }

  // Of marks that are equally near, one that is on top, else the narrowest, so that a wide one hides none.
  nearest([x, y], reach) {
    const gap = (mark) => Math.hypot(Math.max(mark.x1 - x, 0, x - mark.x2), Math.max(mark.y1 - y, 0, y - mark.y2));
    const near = this.marks.filter((mark) => gap(mark) <= reach);
    return near.sort((a, b) => gap(a) - gap(b) || b.onTop - a.onTop || a.x2 - a.x1 - (b.x2 - b.x1))[0];
  }

  choose(mark) {
    hideTip();
    this.chosen = mark;
    if (!mark) return;
    const { x1, x2, y1, y2 } = mark;
    const outline = draw(this.root, "rect", { x: x1 - 1, y: y1 - 1, width: x2 - x1 + 2, height: y2 - y1 + 2, class: "chosen" });
    const [tip, box] = [byId("tip"), outline.getBoundingClientRect()];
    Object.assign(tip, { textContent: mark.tip, hidden: false }).style.left = "0";
    const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
    const below = box.bottom + tip.offsetHeight + 8 < innerHeight;
    tip.style.left = `${scrollX + Math.max(4, Math.min(box.left, room))}px`;
    tip.style.top = `${scrollY + (below ? box.bottom + 6 : box.top - tip.offsetHeight - 6)}px`;
    return outline;
  }

  // Left and right go through every mark, a row at a time. Up and down go to the nearest mark of another row.
  step(key) {
    const middle = (mark) => (mark.y1 + mark.y2) / 2;
    const marks = this.marks.sort((a, b) => middle(a) - middle(b) || a.x1 - b.x1);
    const { chosen } = this;
    if (!chosen || key === "Home" || key === "End") return marks.at(key === "End" ? -1 : 0);
    const sign = key === "ArrowRight" || key === "ArrowDown" ? 1 : -1;
    if (key === "ArrowRight" || key === "ArrowLeft") return marks[marks.indexOf(chosen) + sign] ?? chosen;
    const rise = (mark) => sign * (middle(mark) - middle(chosen));
    const aside = (mark) => Math.abs(mark.x1 - chosen.x1);
    return marks.filter((mark) => rise(mark) > 0).sort((a, b) => rise(a) - rise(b) || aside(a) - aside(b))[0] ?? chosen;
  }

  listen() {
    const { frame, root } = this;
    const spot = (event) => {
      const box = root.getBoundingClientRect();
      return [event.clientX - box.left, event.clientY - box.top];
    };
    const point = (event) => this.choose(this.nearest(spot(event), REACH[event.pointerType] ?? REACH.mouse));
    const dragged = (event) => [pressed, spot(event)[0]].sort((a, b) => a - b).map((x) => this.valueAt(x));
    let pressed = null;
    let shade;
    root.onpointerdown = (event) => {
      [pressed] = spot(event);
      root.setPointerCapture(event.pointerId);
    };
    root.onpointermove = (event) => {
      if (pressed === null) return point(event);
      shade?.remove();
      shade = this.bar(...dragged(event), 0, this.height, "wash call");
    };
    root.onpointerup = root.onpointercancel = (event) => {
      shade?.remove();
      if (event.type === "pointerup" && pressed !== null) {
        if (Math.abs(spot(event)[0] - pressed) > 10) this.zoom.to(dragged(event));
        else point(event);
      }
      pressed = null;
    };
    root.onpointerleave = (event) => event.pointerType === "mouse" && hideTip();
    frame.onblur = hideTip;
    frame.onkeydown = (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const act = this.zoom.actions.find(([key]) => key === (event.key === "=" ? "+" : event.key))?.[3];
      if (act) act(this.chosen && this.valueAt((this.chosen.x1 + this.chosen.x2) / 2));
      else if (/^(Arrow|Home$|End$)/.test(event.key)) this.choose(this.step(event.key))?.scrollIntoView({ block: "nearest" });
      else if (event.key === "Escape") hideTip();
      else return;
      event.preventDefault();
    };
  }
}
