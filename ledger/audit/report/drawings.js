// The three charts: the timeline, what is in the store, and the keys of one rollout.

// A run that was written in a few batches has too few distinct times to draw.
const axis = { unit: end.time > 1 && new Set(series.time).size > 8 ? "time" : "position", start };
const restores = run.crashes.filter((crash) => crash.shard === null);

function drawLaunches(chart) {
  run.launches.forEach((launch, index) => {
    const next = run.launches[index + 1] ?? end;
    if (launch.launch % 2 === 0) chart.bar(launch, next, 0, chart.height, "band");
    chart.mark(chart.x(launch), chart.x(next), 1, 16, `launch ${launch.launch}\n${where(launch)}`);
    const left = Math.max(chart.x(launch), chart.left);
    const room = chart.x(next) - left;
    if (room > 18) draw(chart.plot, "text", { x: left + 6, y: 13 }, `${room > 66 ? "launch " : ""}${launch.launch}`);
  });
}

function drawCrashLines(chart, crashes) {
  for (const crash of crashes) {
    chart.rule(crash, 0, chart.height, `line ${crash.forward ? "recovered" : "crash"}${crash.shard === null ? "" : " dashed"}`);
    chart.mark(chart.x(crash) - 1, chart.x(crash) + 1, 0, chart.height, crashTip(crash));
  }
}

const isAside = (checkpoint) => checkpoint.abandoned || checkpoint.state === "aborted";

// Checkpoints whose dots would overlap share one dot, until a zoom parts them.
function crowds(chart, checkpoints) {
  const found = [];
  for (const each of checkpoints) {
    const last = found.at(-1);
    if (last && chart.x(closing(each)) - chart.x(closing(last.at(-1))) < 11) last.push(each);
    else found.push([each]);
  }
  return found;
}

function drawCheckpointRow(chart, checkpoints, y, tone) {
  let labelled = -Infinity;
  for (const each of checkpoints) chart.bar(each.prepared, closing(each), y - 4, 8, `open ${tone}`);
  for (const crowd of crowds(chart, checkpoints)) {
    const [first, last] = [crowd[0], crowd.at(-1)];
    const [x1, x2] = [chart.x(closing(first)), chart.x(closing(last))];
    const style = `${crowd.some((each) => each.state === "committed") ? "fill" : "hollow"} ${tone}`;
    if (first === last && first.state === "aborted") chart.cross(x1, y, tone);
    else draw(chart.plot, "rect", { x: x1 - 4.5, y: y - 4.5, width: x2 - x1 + 9, height: 9, rx: 4.5, class: `dot ${style}` });
    const name = first === last ? `${first.checkpoint}` : `${first.checkpoint}–${last.checkpoint}`;
    const slowest = crowd.reduce((a, b) => (secondsOpen(b) > secondsOpen(a) ? b : a));
    const several = `${crowd.length} checkpoints, ${name}. Zoom in to part them. The slowest:\n`;
    chart.mark(Math.min(chart.x(first.prepared), x1 - 4.5), x2 + 4.5, y - 6, y + 6, (first === last ? "" : several) + checkpointTip(slowest));
    const [middle, half] = [(x1 + x2) / 2, 3.5 * name.length + 3];
    if (middle - half > labelled) {
      labelled = middle + half;
      draw(chart.plot, "text", { x: middle, y: y - 8, "text-anchor": "middle", class: tone }, name);
    }
  }
}

function drawCheckpoints(chart, top) {
  const spot = (each) => [chart.x(closing(each)), top + (isAside(each) ? 24 : 0)];
  const byNumber = new Map(run.checkpoints.map((each) => [each.checkpoint, each]));
  for (const each of run.checkpoints.filter((child) => byNumber.has(child.parent))) {
    const [[x1, y1], [x2, y2]] = [spot(byNumber.get(each.parent)), spot(each)];
    const bend = Math.min(x2, x1 + 24);
    const d = `M${x1} ${y1}C${bend} ${y1} ${x1} ${y2} ${bend} ${y2}H${x2}`;
    draw(chart.plot, "path", { d, class: `line thin ${isAside(each) ? "gone" : "checkpoint"}` });
  }
  chart.label("checkpoints", top);
  drawCheckpointRow(chart, run.checkpoints.filter((each) => !isAside(each)), top, "checkpoint");
  if (run.checkpoints.some(isAside)) chart.label("left behind", top + 24, "");
  drawCheckpointRow(chart, run.checkpoints.filter(isAside), top + 24, "gone");
}

// Each slice is in exactly one bar, so the bars add up at any zoom. Narrow slices share a bar, whose height is a rate.
function barsOf(chart, values) {
  const bars = [];
  for (const slice of slices.filter((each) => values[each.index])) {
    const before = slices[slice.index - 1];
    const x2 = chart.x(slice);
    const x1 = slice.position - before.position > 1 ? chart.x(before) : x2;
    const last = bars.at(-1);
    if (last && x1 < last.x1 + 4) Object.assign(last, { x2, value: last.value + values[slice.index], to: slice });
    else bars.push({ x1, x2, value: values[slice.index], from: before.position + 1, to: slice });
  }
  for (const bar of bars) {
    bar.x2 = Math.max(bar.x2, bar.x1 + 4);
    bar.rate = bar.value / (bar.x2 - bar.x1);
  }
  return bars.filter((bar) => bar.x2 >= chart.left && bar.x1 <= chart.right);
}

function drawLane(chart, { name, title = name, bars, tone, say }, bottom, height, most) {
  chart.label(name, bottom - height / 2);
  chart.gridLine(bottom);
  for (const { x1, x2, rate, value, from, to } of bars) {
    const tall = Math.max(2, (rate / most) * (height - 4));
    draw(chart.plot, "rect", { x: x1, y: bottom - tall, width: x2 - x1 - 1, height: tall, class: `fill ${tone}` });
    const span = from < to.position ? `from position ${from} to ` : "at ";
    chart.mark(x1, x2 - 1, bottom - height + 3, bottom, `${title}: ${say(value)}\n${span}${where(to)}`);
  }
}

function drawHolds(chart, bottom, height) {
  run.holds.forEach((hold, index) => {
    if (!hold.held) return;
    const lifted = run.holds.slice(index + 1).find((later) => later.name === hold.name) ?? end;
    chart.bar(hold, lifted, bottom - height + 2, height - 2, "wash collectable");
    chart.rule(hold, bottom - height + 2, bottom, "line collectable");
    const tip = `hold ${hold.name}${hold.reason ? `: ${hold.reason}` : ""}\n${where(hold)}`;
    chart.mark(chart.x(hold), chart.x(lifted), bottom - height + 3, bottom, tip);
  });
}

function drawTimeline(zoom) {
  const top = run.checkpoints.some(isAside) ? 76 : 52;
  const height = run.lanes.length > 8 ? 17 : 32;
  const chart = new Chart("timeline", top + run.lanes.length * height + 44, axis, zoom);
  drawLaunches(chart);
  chart.axis(20);
  const peak = (lanes) => greatest(lanes.flatMap((lane) => lane.bars.map((bar) => bar.rate)));
  const others = ({ shards }) => (shards.length > 1 ? ` +${shards.length - 1}` : "");
  const labels = toldApart(run.lanes.map((lane) => lane.shards[0]), chart.letters - greatest(run.lanes.map((lane) => others(lane).length)));
  const lanes = run.lanes.map(({ shards, tokens }, index) => {
    const name = labels[index] + others({ shards });
    const title = shards.length > 1 ? `${shards[0]} to ${shards.at(-1)}` : shards[0];
    return { name, title, bars: barsOf(chart, tokens), tone: "call", say: (n) => `${plural(n, "token")} saved` };
  });
  const most = peak(lanes);
  lanes.forEach((lane, index) => drawLane(chart, lane, top + (index + 1) * height, height, most));
  drawHolds(chart, chart.height - 22, 22);
  const collector = { name: "collector", bars: barsOf(chart, series.deleted), tone: "gone", say: (n) => `${plural(n, "key")} deleted` };
  const refused = { name: "refusals", bars: barsOf(chart, series.refusals), tone: "crash", say: (n) => plural(n, "command") };
  drawLane(chart, collector, chart.height - 22, 22, peak([collector]));
  drawLane(chart, refused, chart.height - 1, 21, peak([refused]));
  drawCrashLines(chart, restores);
  drawCheckpoints(chart, 38);
  for (const crash of run.crashes.filter((each) => each.shard !== null)) {
    const [x, y] = [chart.x(crash), top + (run.lanes.findIndex((lane) => lane.shards.includes(crash.shard)) + 0.5) * height];
    draw(chart.plot, "circle", { cx: x, cy: y, r: 8, class: "hollow crash" });
    chart.cross(x, y, "crash", 3.5);
    chart.mark(x - 8, x + 8, y - 8, y + 8, crashTip(crash), true);
  }
}

function drawStorage(zoom) {
  const chart = new Chart("storage", 110, axis, zoom);
  const upTo = (layer, slice) => STORED.slice(0, layer + 1).reduce((sum, [state]) => sum + stored(state, slice), 0);
  const peak = Math.max(2, greatest(slices.map((slice) => upTo(2, slice))));
  const unit = sized ? 1024 ** Math.floor(Math.log2(peak) / 10) : 1;
  const step = Math.max(1, unit * roundStep(peak / unit / 3));
  const y = (value) => chart.height - (value / peak) * (chart.height - 8);
  chart.axis();
  for (let value = 0; value <= peak; value += step) {
    chart.gridLine(y(value));
    chart.label(amount(value), Math.min(y(value), chart.height - 4), "");
  }
  for (const layer of [2, 1, 0]) {
    const outline = slices.map((slice) => `H${chart.x(slice).toFixed(1)}V${y(upTo(layer, slice)).toFixed(1)}`).join("");
    // The last step is as wide as the margin, so that what is left at the end shows.
    const d = `M${chart.x(slices[0])} ${y(0)}${outline}h${RIGHT}V${y(0)}Z`;
    draw(chart.plot, "path", { d, class: `fill ${STORED[layer][1]}` });
  }
  const changes = slices.filter((slice) => !slice.index || storedInWords(slice) !== storedInWords(slices[slice.index - 1]));
  changes.forEach((slice, index) => {
    const until = changes[index + 1] ? chart.x(changes[index + 1]) : chart.x(end) + RIGHT;
    chart.mark(chart.x(slice), until, 0, chart.height, `${storedInWords(slice)}\nfrom ${where(slice)}`);
  });
  drawCrashLines(chart, restores);
}

function toneOf(phase) {
  if (phase.state !== "protected") return phase.state === "collectable" ? "collectable" : "gone";
  return phase.held_by_call ? "call" : phase.in_redo_log ? "recovered" : "checkpoint";
}

function drawLife(chart, life, y) {
  const extent = life.result ? "result" : life.kind === "chunk" ? `${life.start}–${life.end}` : "sealed";
  const what = life.result ? `the stored result ${life.call}` : `call ${life.call}, tokens ${life.start} to ${life.end}`;
  const letters = chart.letters - 1 - extent.length;
  chart.label(letters > 6 ? `${shorten(life.call, letters)} ${extent}` : extent, y + 6);
  life.phases.forEach((phase, index) => {
    const [next, tone, x] = [life.phases[index + 1] ?? end, toneOf(phase), chart.x(phase)];
    const tip = `${holdersInWords(phase)}\nfrom ${where(phase)}\n${what}\n${life.key}`;
    if (phase.state === "deleted") {
      chart.cross(x, y + 6, "ink", 3.5);
      return chart.mark(x - 4, x + 4, y, y + 12, tip);
    }
    chart.bar(phase, next, y, 12, `fill ${tone}`);
    chart.mark(x, Math.max(x + 1.5, chart.x(next)), y, y + 12, tip);
    if (tone !== "checkpoint" && phase.checkpoints.length) chart.bar(phase, next, y + 8, 4, "fill checkpoint");
    const text = { checkpoint: `checkpoint ${phase.checkpoints.join(", ")}`, collectable: phase.ground }[tone];
    const left = Math.max(x, chart.left);
    if (text && Math.min(chart.x(next), chart.width) - left > 6 * text.length + 8) {
      draw(chart.plot, "text", { x: left + 4, y: y + 9.5, class: `inside on-${tone}` }, text);
    }
  });
}

function spanOfKeys(rollout) {
  const over = (life) => (life.phases.at(-1).state === "deleted" ? life.phases.at(-1) : end);
  return [rollout.keys[0].phases[0][axis.unit], greatest(rollout.keys.map((life) => over(life)[axis.unit]))];
}

function drawLives(zoom, rollout) {
  const chart = new Chart("lives", rollout.keys.length * 15 + 4, axis, zoom);
  chart.axis();
  rollout.keys.forEach((life, index) => drawLife(chart, life, index * 15 + 2));
  const rejoins = new Set(rollout.steps.filter((step) => step.type === "join").map((step) => step.position));
  drawCrashLines(chart, run.crashes.filter((crash) => crash.shard === null || rejoins.has(crash.position)));
}
