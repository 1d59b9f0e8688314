// The page's parts, from the summary that report.py makes.

const run = JSON.parse(byId("data").textContent);
const { series, counts, totals } = run;
const start = Date.parse(run.start);
const slices = series.position.map((position, index) => ({ position, time: series.time[index], index }));
const end = slices.at(-1);
// A run that was written in a few batches has too few distinct times to draw.
const view = { unit: end.time > 1 && new Set(series.time).size > 8 ? "time" : "position", zoom: null };

const clock = (place) => new Date(start + place.time * 1000).toISOString();
const where = (place) => `position ${place.position}, ${clock(place)}`;
const wholeRun = () => ({ unit: view.unit, range: view.zoom ?? [0, end[view.unit]], start });

function crashName(crash) {
  if (crash.shard !== null) return `${crash.shard} rejoins`;
  return `launch ${crash.launch}, from ${crash.checkpoint === null ? "scratch" : `checkpoint ${crash.checkpoint}`}`;
}

function crashTip(crash) {
  const tokens = `${count(crash.kept)} tokens kept, ${count(crash.recovered)} recovered, ${count(crash.restarted)} restarted, ${count(crash.lost)} lost`;
  return `${crashName(crash)}\n${tokens}\n${where(crash)}`;
}

function zoomTo(range) {
  view.zoom = range;
  drawCharts();
}

function showHeader() {
  const shards = run.lanes.reduce((sum, lane) => sum + lane.shards.length, 0);
  const standing = run.finished ? "finished" : "not finished";
  const began = `${run.start.slice(0, 19).replace("T", " ")} UTC`;
  const facts = [plural(end.position, "event"), plural(shards, "shard"), `${duration(end.time)} from ${began}`, standing];
  byId("about").textContent = facts.join(" · ");
  const figures = [
    [counts.admit ?? 0, "rollouts admitted"],
    [counts.commit ?? 0, "checkpoints"],
    [totals.count, totals.count === 1 ? "crash" : "crashes"],
    [totals.reused, "tokens reused", "recovered"],
    [totals.lost, "tokens lost", totals.lost ? "crash" : ""],
    [counts.refused ?? 0, "refusals"],
  ];
  const figure = ([value, name, tone]) => html("div", { class: tone ?? "" }, html("b", {}, count(value)), name);
  byId("figures").append(...figures.map(figure));
}

function drawLaunches(chart) {
  run.launches.forEach((launch, index) => {
    const next = run.launches[index + 1] ?? end;
    const tip = `launch ${launch.launch}\n${where(launch)}`;
    chart.bar(launch, next, 0, chart.height, { class: launch.launch % 2 ? "target" : "band", tip });
    const left = Math.max(chart.x(launch), LEFT);
    const room = chart.x(next) - left;
    if (room > 18) draw(chart.plot, "text", { x: left + 6, y: 13 }, `${room > 66 ? "launch " : ""}${launch.launch}`);
  });
}

function drawRestores(chart, top = 0) {
  for (const crash of run.crashes.filter((each) => each.shard === null)) {
    chart.rule(crash, top, chart.height, { class: "line crash" });
    chart.bar(crash, crash, top, chart.height, { class: "target", stroke: "transparent", "stroke-width": 7, tip: crashTip(crash) });
  }
}

function checkpointTip(each) {
  const label = each.label === null ? "" : ` (${each.label})`;
  const facts = [each.state, each.pinned && "pinned", each.abandoned && "on an abandoned branch"].filter(Boolean);
  const moments = ["prepared", "committed", "ended"].filter((name) => each[name]).map((name) => `${name} at ${where(each[name])}`);
  const parent = `weights ${each.weights}, parent ${each.parent ?? "none"}`;
  return [`checkpoint ${each.checkpoint}${label}: ${facts.join(", ")}`, parent, ...moments].join("\n");
}

const isAside = (checkpoint) => checkpoint.abandoned || checkpoint.state === "aborted";

function drawCheckpoints(chart, top) {
  const spot = (each) => [chart.x(each.committed ?? each.prepared), top + (isAside(each) ? 24 : 0)];
  const byNumber = new Map(run.checkpoints.map((each) => [each.checkpoint, each]));
  const tone = (each) => (isAside(each) ? "gone" : "checkpoint");
  chart.label("checkpoints", top);
  if (run.checkpoints.some(isAside)) chart.label("left behind", top + 24, {});
  for (const each of run.checkpoints.filter((child) => byNumber.has(child.parent))) {
    const [[x1, y1], [x2, y2]] = [spot(byNumber.get(each.parent)), spot(each)];
    const bend = Math.min(x2, x1 + 24);
    draw(chart.plot, "path", { d: `M${x1} ${y1}C${bend} ${y1} ${x1} ${y2} ${bend} ${y2}H${x2}`, class: `line ${tone(each)}` });
  }
  const labelled = new Map();
  for (const each of run.checkpoints) {
    const [[cx, cy], tip] = [spot(each), checkpointTip(each)];
    if (each.state === "aborted") chart.cross(each.prepared, cy, { class: "gone", tip });
    else draw(chart.plot, "circle", { cx, cy, r: 4.5, class: `${each.state === "committed" ? "fill" : "hollow"} ${tone(each)}`, tip });
    if (cx - (labelled.get(cy) ?? -Infinity) > 8 + 7 * `${each.checkpoint}`.length) {
      labelled.set(cy, cx);
      draw(chart.plot, "text", { x: cx, y: cy - 8, "text-anchor": "middle", class: tone(each) }, `${each.checkpoint}`);
    }
  }
}

// Sums slices into columns of a few pixels, so that a bar's height is a rate whatever the slices' widths.
function columnsOf(chart, values) {
  const columns = new Map();
  const columnOf = (slice) => Math.floor(chart.x(slice) / 4);
  for (const slice of slices.filter((each) => values[each.index])) {
    const before = slices[slice.index - 1];
    const last = columnOf(slice);
    const first = slice.position - before.position > 1 ? Math.min(last, columnOf(before) + 1) : last;
    for (let column = Math.max(first, 0); column <= Math.min(last, chart.width / 4); column++) {
      const sum = columns.get(column) ?? { value: 0, slice };
      sum.value += values[slice.index] / (last - first + 1);
      columns.set(column, sum);
    }
  }
  return [...columns];
}

function drawLane(chart, { name, columns, tone, what }, bottom, height, most) {
  chart.label(name, bottom - height / 2);
  draw(chart.plot, "line", { x1: LEFT, x2: chart.width - RIGHT, y1: bottom, y2: bottom, class: "grid" });
  for (const [column, { value, slice }] of columns) {
    const tall = Math.max(2, (value / most) * (height - 4));
    const tip = () => `${name}: about ${count(Math.ceil(value))} ${what}\nnear ${where(slice)}`;
    draw(chart.plot, "rect", { x: column * 4, y: bottom - tall, width: 3, height: tall, class: `fill ${tone}`, tip });
  }
}

function drawHolds(chart, bottom, height) {
  run.holds.forEach((hold, index) => {
    if (!hold.held) return;
    const lifted = run.holds.slice(index + 1).find((later) => later.name === hold.name) ?? end;
    const tip = `hold ${hold.name}${hold.reason ? `: ${hold.reason}` : ""}\n${where(hold)}`;
    chart.bar(hold, lifted, bottom - height + 2, height - 2, { class: "wash collectable", tip });
    chart.rule(hold, bottom - height + 2, bottom, { class: "line collectable", tip });
  });
}

function drawTimeline() {
  const top = run.checkpoints.some(isAside) ? 76 : 52;
  const height = run.lanes.length > 8 ? 17 : 32;
  const chart = new Chart("timeline", "Shards, launches and checkpoints", top + run.lanes.length * height + 44, wholeRun());
  drawLaunches(chart);
  chart.axis(20);
  const peak = (lanes) => greatest(lanes.flatMap((lane) => lane.columns.map(([, sum]) => sum.value)));
  const lanes = run.lanes.map(({ shards, tokens }) => {
    const name = shards.length > 1 ? `${shorten(shards[0], 12)} +${shards.length - 1}` : shards[0];
    return { name, columns: columnsOf(chart, tokens), tone: "call", what: "tokens recorded" };
  });
  const most = peak(lanes);
  lanes.forEach((lane, index) => drawLane(chart, lane, top + (index + 1) * height, height, most));
  drawHolds(chart, chart.height - 22, 22);
  const collector = { name: "collector", columns: columnsOf(chart, series.deleted), tone: "gone", what: "keys deleted" };
  const refused = { name: "refusals", columns: columnsOf(chart, series.refusals), tone: "crash", what: "refused" };
  drawLane(chart, collector, chart.height - 22, 22, peak([collector]));
  drawLane(chart, refused, chart.height - 1, 21, peak([refused]));
  drawRestores(chart);
  drawCheckpoints(chart, 38);
  for (const crash of run.crashes.filter((each) => each.shard !== null)) {
    const y = top + (run.lanes.findIndex((lane) => lane.shards.includes(crash.shard)) + 0.5) * height;
    draw(chart.plot, "circle", { cx: chart.x(crash), cy: y, r: 8, class: "hollow crash" });
    chart.cross(crash, y, { class: "crash", tip: crashTip(crash) }, 3.5);
  }
  chart.onDrag(zoomTo);
}

function drawStorage() {
  const sized = series.protected_bytes.some(Boolean);
  const [held, free] = ["protected", "collectable"].map((name) => series[`${name}_${sized ? "bytes" : "keys"}`]);
  const show = sized ? bytes : count;
  byId("storage-title").textContent = sized ? "Bytes in the store" : "Keys in the store";
  const chart = new Chart("storage", "Protected and collectable data", 110, wholeRun());
  const peak = Math.max(2, greatest(held.map((value, index) => value + free[index])));
  const unit = sized ? 1024 ** Math.floor(Math.log2(peak) / 10) : 1;
  const step = Math.max(1, unit * roundStep(peak / unit / 3));
  const y = (value) => chart.height - (value / peak) * (chart.height - 8);
  chart.axis();
  for (let value = 0; value <= peak; value += step) {
    draw(chart.plot, "line", { x1: LEFT, x2: chart.width - RIGHT, y1: y(value), y2: y(value), class: "grid" });
    chart.label(show(value), Math.min(y(value), chart.height - 4), {});
  }
  const outline = (top) => slices.map((slice) => `H${chart.x(slice).toFixed(1)}V${y(top(slice.index)).toFixed(1)}`).join("");
  const floor = `M${chart.x(slices[0])} ${y(0)}`;
  draw(chart.plot, "path", { d: `${floor}${outline((i) => held[i] + free[i])}V${y(0)}Z`, class: "fill collectable" });
  draw(chart.plot, "path", { d: `${floor}${outline((i) => held[i])}V${y(0)}Z`, class: "fill call" });
  const tip = (event) => {
    const slice = slices.findLast((each) => each[view.unit] <= chart.valueAt(event));
    return `${show(held[slice.index])} protected, ${show(free[slice.index])} collectable\n${where(slice)}`;
  };
  chart.bar(chart.from, chart.to, 0, chart.height, { class: "target", tip });
  drawRestores(chart);
  chart.onDrag(zoomTo);
}

function showCrashes() {
  const parts = [["recovered", "recovered"], ["restarted", "collectable"], ["lost", "crash"]];
  const most = greatest(run.crashes.map((crash) => crash.recovered + crash.restarted + crash.lost));
  const bars = (crash) => parts.filter(([name]) => crash[name]).map(([name, tone]) => {
    const bar = html("span", { class: tone, tip: crashTip(crash) });
    bar.style.width = `${(100 * crash[name]) / most}%`;
    return bar;
  });
  const cells = (crash) => [crash.position, crashName(crash), html("div", {}, ...bars(crash)), count(crash.kept), ...parts.map(([name]) => count(crash[name]))];
  const columns = [["Position"], ["Recovery", "short"], ["", "bars"], ["Kept", "number"], ["Recovered", "number"], ["Restarted", "number"], ["Lost", "number"]];
  table("crashes", columns, run.crashes.map((crash) => ({ cells: cells(crash) })), "No restore and no rejoin.");
  legend("crashes-legend", parts.map(([name, tone]) => [tone, "■", name]));
}

function showRefusals() {
  const cells = (group) => [
    [`${group.code} (${Object.keys(group.ops).join(", ")})`, html("div", {}, group.example)],
    count(group.count),
    group.first,
    group.last,
  ];
  const columns = [["Cause, and its first message", "prose"], ["Count", "number"], ["First", "number"], ["Last", "number"]];
  table("refusals", columns, run.refusals.map((group) => ({ cells: cells(group) })), "No command was refused.");
}

function standing(phase) {
  if (phase.state !== "protected") return `${phase.state} (${phase.ground})`;
  const holders = [phase.held_by_call && "its call", ...phase.checkpoints.map((number) => `checkpoint ${number}`)];
  return `protected by ${holders.filter(Boolean).join(", ")}`;
}

function drawLife(chart, life, y) {
  const extent = life.kind === "chunk" ? `${life.start}–${life.end}` : "sealed";
  const title = `${life.kind} ${life.key}\ncall ${life.call}, tokens ${life.start} to ${life.end}`;
  draw(chart.root, "text", { x: LEFT - 12, y: y + 10, "text-anchor": "end", class: "name", tip: title }, `${shorten(life.call, 17 - extent.length)} ${extent}`);
  life.phases.forEach((phase, index) => {
    const next = life.phases[index + 1] ?? end;
    const tip = `${standing(phase)}\nfrom ${where(phase)}\n${title}`;
    if (phase.state === "deleted") return chart.cross(phase, y + 6, { class: "ink", tip }, 3.5);
    const tone = { protected: phase.held_by_call ? "call" : "checkpoint", collectable: "collectable", condemned: "gone" }[phase.state];
    chart.bar(phase, next, y, 12, { class: `fill ${tone}`, tip });
    if (phase.held_by_call && phase.checkpoints.length) chart.bar(phase, next, y + 7, 5, { class: "fill checkpoint", tip });
    const text = { checkpoint: `checkpoint ${phase.checkpoints.join(", ")}`, collectable: phase.ground }[tone];
    const room = Math.min(chart.x(next), chart.width) - chart.x(phase);
    if (text && room > 6 * text.length + 8) draw(chart.plot, "text", { x: chart.x(phase) + 4, y: y + 9.5, class: `inside on-${tone}` }, text);
  });
}

function drawLives() {
  const rollout = run.rollouts[byId("rollout").selectedIndex];
  if (!rollout?.keys.length) return byId("lives").replaceChildren();
  const over = (life) => (life.phases.at(-1).state === "deleted" ? life.phases.at(-1) : end);
  const [from, to] = [rollout.keys[0].phases[0][view.unit], greatest(rollout.keys.map((life) => over(life)[view.unit]))];
  const chart = new Chart("lives", "The life of each key", rollout.keys.length * 15 + 4, { unit: view.unit, range: [from, to], start });
  chart.axis();
  rollout.keys.forEach((life, index) => drawLife(chart, life, index * 15 + 2));
  drawRestores(chart);
}

function showRollout() {
  const rollout = run.rollouts[byId("rollout").selectedIndex];
  const steps = rollout?.steps ?? [];
  const columns = [["Position"], ["Time"], ["Launch"], ["Attempt"], ["Branch"], ["Event"], ["Call", "prose"], ["What", "prose"]];
  const row = (step) => ({
    class: step.abandoned ? "abandoned" : step.type === "refused" ? "refused" : "",
    cells: [step.position, clock(step).slice(11, 23), step.launch, step.attempt, step.abandoned ? "abandoned" : "", step.type, step.call, step.what],
  });
  table("steps", columns, steps.map(row), "No rollout was admitted.");
  const { sampled } = run;
  const shortened = rollout && (rollout.step_count > steps.length || rollout.key_count > rollout.keys.length);
  byId("rollout-note").textContent = [
    sampled && `This page has ${plural(run.rollouts.length, "rollout")}, favouring interrupted ones. Add another with --rollout NAME.`,
    shortened && `Only the latest of its ${count(rollout.step_count)} events and ${count(rollout.key_count)} keys are shown.`,
  ].filter(Boolean).join(" ");
  drawLives();
}

function drawCharts() {
  byId("reset").hidden = view.zoom === null;
  drawTimeline();
  drawStorage();
  drawLives();
}

showHeader();
showCrashes();
showRefusals();
legend("timeline-legend", [
  ["call", "■", "tokens recorded"], ["crash", "┃", "restore"], ["crash", "⊗", "shard rejoins"],
  ["checkpoint", "●", "retained"], ["checkpoint", "○", "released or open"], ["gone", "✕", "aborted"],
  ...(run.holds.length ? [["collectable", "┃", "hold"]] : []),
]);
legend("storage-legend", [["call", "■", "protected"], ["collectable", "■", "collectable"]]);
legend("lives-legend", [
  ["call", "■", "held by its call"], ["checkpoint", "■", "held by a checkpoint"], ["collectable", "■", "collectable"],
  ["gone", "■", "condemned"], ["ink", "✕", "deleted"],
]);
byId("timeline-note").textContent = [
  "Times are UTC. Drag across a chart to zoom, and point at a mark for its position.",
  run.checkpoints.length < counts.prepare && `Only the latest ${run.checkpoints.length} checkpoints are drawn.`,
  run.crashes.length < totals.count && `Only the latest ${run.crashes.length} crashes are drawn.`,
].filter(Boolean).join(" ");
byId("rollout").append(...run.rollouts.map((rollout) => html("option", {}, rollout.name)));
byId("rollout").onchange = showRollout;
byId("axis").value = view.unit;
byId("axis").onchange = () => {
  view.unit = byId("axis").value;
  zoomTo(null);
};
byId("reset").onclick = () => zoomTo(null);
addEventListener("resize", drawCharts);
showRollout();
drawCharts();
