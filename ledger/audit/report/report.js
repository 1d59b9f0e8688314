// The page's tables and controls.

const LATEST_CRASHES = 12;

function showHeader() {
  const shards = run.lanes.reduce((sum, lane) => sum + lane.shards.length, 0);
  const facts = [plural(end.position, "event"), plural(shards, "shard"), `${duration(end.time)} from ${when(slices[0])}`];
  byId("about").textContent = [...facts, run.finished ? "finished" : "not finished"].join(" · ");
  const figures = [
    [totals.saved, "token saved", "tokens saved"],
    [totals.lost, "of them lost", "of them lost", totals.lost ? "crash" : ""],
    [totals.reused, "of them reused", "of them reused", "recovered"],
    [totals.count, "restart", "restarts"],
    [allRollouts.length, "rollout", "rollouts"],
    [counts.commit ?? 0, "checkpoint", "checkpoints"],
    [counts.refused ?? 0, "refusal", "refusals"],
  ];
  const figure = ([value, one, many, tone = ""]) => html("div", { class: tone }, html("b", {}, count(value)), value === 1 ? one : many);
  byId("figures").append(...figures.map(figure));
  note("silence", silence());
  note("safe", whatIsSafe());
  note(
    "made",
    "A token is saved once a flush has made it durable. A crash also costs the tokens since the last flush, which no figure here can count.",
    `This page was made at ${when(run.made)}${run.from_export ? `, from an export that ends at ${when(end)}` : ""}.`,
  );
}

function showCrashes(latest = LATEST_CRASHES) {
  const most = greatest(run.crashes.map((crash) => crash.kept + crash.lost));
  const bars = (crash) => fates(crash).filter(([tokens]) => tokens).map(([tokens, tone]) => {
    const bar = html("span", { class: tone });
    bar.style.width = `${(100 * tokens) / most}%`;
    return bar;
  });
  const cells = (crash) => [
    [html("b", {}, whatItCost(crash)), html("div", {}, whereTokensWent(crash))],
    html("div", {}, ...bars(crash)),
    [`${whatDied(crash)} at ${when(crash)}.`, html("div", {}, `${howItCameBack(crash)} Position ${crash.position}.`)],
  ];
  const columns = [["What it cost", "prose"], ["", "bars"], ["What died", "prose"]];
  table("crashes", columns, run.crashes.slice(-latest).map((crash) => ({ cells: cells(crash) })), "Neither the job nor a shard has restarted.");
  legend("crashes-legend", [["crash", "■", "lost"], ["recovered", "■", "reused"], ["gone", "■", "unused"], ["collectable", "■", "discarded"]]);
  note("crashes-title", `Crashes (${count(totals.count)})`);
  note("earlier-crashes", `Show ${plural(run.crashes.length - latest, "earlier crash", "earlier crashes")}`);
  byId("earlier-crashes").hidden = run.crashes.length <= latest;
  byId("earlier-crashes").onclick = () => showCrashes(run.crashes.length);
  note(
    "crashes-note",
    run.crashes.length < totals.count && `This page has only the latest ${run.crashes.length}.`,
    totals.count > 1 && "A token that outlives several crashes is in the row of each, but only once in the figures at the top.",
    totals.recovered && `Tokens recovered, which are those handed back to interrupted calls, added up over the crashes: ${count(totals.recovered)}.`,
  );
}

function showCheckpoints() {
  const slowest = run.checkpoints.toSorted((a, b) => secondsOpen(b) - secondsOpen(a))[0];
  const columns = [["Checkpoint", "name"], ["State"], ["Weights", "number"], ["Prepared"], ["Open for", "number"], ["Waited for", "name"]];
  const row = (each) => ({
    class: each === slowest ? "slowest" : "",
    cells: [checkpointName(each), checkpointState(each), each.weights, clock(each.prepared).slice(11, 19), openFor(each), waitedFor(each)],
  });
  note("checkpoints-title", `Checkpoints (${count(counts.prepare ?? 0)})`);
  table("checkpoints", columns, run.checkpoints.toReversed().map(row), "No checkpoint was prepared.");
  note(
    "checkpoints-note",
    slowest && `The slowest was checkpoint ${slowest.checkpoint}, open for ${openFor(slowest)}. It waited for ${waitedFor(slowest)}.`,
    run.checkpoints.length < counts.prepare && `Only the latest ${run.checkpoints.length} are shown.`,
  );
}

function showStorage() {
  const left = STORED.reduce((sum, [state]) => sum + stored(state, end), 0);
  const last = run.last_delete;
  byId("storage-title").textContent = sized ? "Bytes in the store" : "Keys in the store";
  legend("storage-legend", [["call", "■", "protected"], ["collectable", "■", "collectable"], ["gone", "■", "condemned, not yet deleted"]]);
  note(
    "storage-note",
    left ? `At the last event the store held ${amount(left)}: ${storedInWords(end)}.` : "At the last event the store held nothing.",
    last ? `The last delete was at ${when(last)}, ${duration(end.time - last.time)} before the last event.` : "Nothing has been deleted.",
    ...run.held.map((name) => `The hold “${name}” stops the collector from condemning anything more, until it is lifted.`),
  );
}

function showRefusals() {
  const cells = (group) => [
    [`${group.code} (${Object.keys(group.ops).join(", ")})`, html("div", {}, group.example)],
    count(group.count),
    group.first,
    group.last,
  ];
  const columns = [["Cause, and its first message", "prose"], ["Count", "number"], ["First", "number"], ["Last", "number"]];
  note("refusals-title", `Causes of refusals (${count(run.refusals.length)})`);
  table("refusals", columns, run.refusals.map((group) => ({ cells: cells(group) })), "No command was refused.");
}

const runZoom = new Zoom("run-zoom", () => [0, end[axis.unit]], () => {
  drawTimeline(runZoom);
  drawStorage(runZoom);
});

showHeader();
showCrashes();
showCheckpoints();
showStorage();
showRefusals();
const CRASH_LEGEND = [["recovered", "┃", "job goes forward"], ["crash", "┃", "job rolls back"]];
legend("timeline-legend", [
  ["call", "■", "tokens saved"], ...CRASH_LEGEND, ["crash", "⊗", "shard restarts"], ["checkpoint", "▬", "prepare to commit"],
  ["checkpoint", "●", "retained"], ["checkpoint", "○", "released or open"], ["gone", "✕", "aborted"],
  ...(run.holds.length ? [["collectable", "┃", "hold"]] : []),
]);
legend("lives-legend", [
  ["call", "■", "held by its call"], ["recovered", "■", "by the redo log"], ["checkpoint", "■", "by a checkpoint"],
  ["collectable", "■", "collectable"], ["gone", "■", "condemned"], ["ink", "✕", "deleted"], ...CRASH_LEGEND, ["crash", "┋", "its shard restarts"],
]);
note("list-title", `Rollouts (${count(allRollouts.length)})`);
byId("search").oninput = () => showList();
byId("order").onchange = sortList;
byId("axis").value = axis.unit;
byId("axis").onchange = () => {
  axis.unit = byId("axis").value;
  runZoom.to(null);
  if (!byId("lives").hidden) livesZoom.to(null);
};
// A phone's address bar changes the height at every scroll, and that must not close a tip.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  runZoom.redraw();
  if (!byId("lives").hidden) livesZoom.redraw();
});
sortList();
showRollout(run.rollouts[0]?.name);
runZoom.redraw();
