// The page's tables and controls.

const rollouts = run.rollouts.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
const chosenRollout = () => rollouts[byId("rollout").selectedIndex];
const note = (id, ...sentences) => (byId(id).textContent = sentences.filter(Boolean).join(" "));

function showHeader() {
  const shards = run.lanes.reduce((sum, lane) => sum + lane.shards.length, 0);
  const facts = [plural(end.position, "event"), plural(shards, "shard"), `${duration(end.time)} from ${when(slices[0])}`];
  byId("about").textContent = [...facts, run.finished ? "finished" : "not finished"].join(" · ");
  const figures = [
    [totals.reused, "token saved", "tokens saved", "recovered"],
    [totals.lost, "token lost", "tokens lost", totals.lost ? "crash" : ""],
    [totals.count, "restart", "restarts"],
    [counts.admit ?? 0, "rollout", "rollouts"],
    [counts.commit ?? 0, "checkpoint", "checkpoints"],
    [counts.refused ?? 0, "refusal", "refusals"],
  ];
  const figure = ([value, one, many, tone = ""]) => html("div", { class: tone }, html("b", {}, count(value)), value === 1 ? one : many);
  byId("figures").append(...figures.map(figure));
}

function showCrashes() {
  const most = greatest(run.crashes.map((crash) => crash.kept + crash.lost));
  const bars = (crash) => fates(crash).filter(([tokens]) => tokens).map(([tokens, tone]) => {
    const bar = html("span", { class: tone });
    bar.style.width = `${(100 * tokens) / most}%`;
    return bar;
  });
  const cells = (crash) => [
    [html("b", {}, whatWasSaved(crash)), html("div", {}, whereTokensWent(crash))],
    html("div", {}, ...bars(crash)),
    [`${whatDied(crash)} at ${when(crash)}.`, html("div", {}, `${howItCameBack(crash)} Position ${crash.position}.`)],
  ];
  const columns = [["What was saved", "prose"], ["", "bars"], ["What died", "prose"]];
  table("crashes", columns, run.crashes.map((crash) => ({ cells: cells(crash) })), "Neither the job nor a shard has restarted.");
  legend("crashes-legend", [["recovered", "■", "reused"], ["gone", "■", "unused"], ["collectable", "■", "discarded"], ["crash", "■", "lost"]]);
  note("crashes-note", run.crashes.length < totals.count && `Only the latest ${run.crashes.length} restarts are shown.`);
}

function showCheckpoints() {
  const slowest = run.checkpoints.toSorted((a, b) => secondsOpen(b) - secondsOpen(a))[0];
  const columns = [["Checkpoint", "name"], ["State"], ["Weights", "number"], ["Prepared"], ["Open for", "number"], ["Waited for", "name"]];
  const row = (each) => ({
    class: each === slowest ? "slowest" : "",
    cells: [checkpointName(each), checkpointState(each), each.weights, clock(each.prepared).slice(11, 19), duration(secondsOpen(each)), waitedFor(each)],
  });
  table("checkpoints", columns, run.checkpoints.toReversed().map(row), "No checkpoint was prepared.");
  note(
    "checkpoints-note",
    slowest && `The slowest was checkpoint ${slowest.checkpoint}, open for ${duration(secondsOpen(slowest))}. It waited for ${waitedFor(slowest)}.`,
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
  table("refusals", columns, run.refusals.map((group) => ({ cells: cells(group) })), "No command was refused.");
}

function showRollout() {
  const rollout = chosenRollout();
  const steps = rollout?.steps ?? [];
  const columns = [["Position"], ["Time"], ["Launch"], ["Attempt"], ["Branch"], ["Event"], ["Call", "name"], ["What", "prose"]];
  const row = (step) => ({
    class: step.abandoned ? "abandoned" : step.type === "refused" ? "refused" : "",
    cells: [step.position, clock(step).slice(11, 23), step.launch, step.attempt, step.abandoned ? "abandoned" : "", step.type, step.call, step.what],
  });
  table("steps", columns, steps.map(row), "No rollout was admitted.");
  const shortened = rollout && (rollout.step_count > steps.length || rollout.key_count > rollout.keys.length);
  note(
    "rollout-note",
    run.sampled && `This page has ${plural(rollouts.length, "rollout")}, favouring interrupted ones. Add another with --rollout NAME.`,
    shortened && `Only the latest of its ${plural(rollout.step_count, "event")} and ${plural(rollout.key_count, "key")} are shown.`,
  );
  byId("lives").hidden = byId("lives-zoom").hidden = !rollout?.keys.length;
  if (!byId("lives").hidden) livesZoom.to(null);
}

const runZoom = new Zoom("run-zoom", () => [0, end[axis.unit]], () => {
  drawTimeline(runZoom);
  drawStorage(runZoom);
});
const livesZoom = new Zoom("lives-zoom", () => spanOfKeys(chosenRollout()), () => drawLives(livesZoom, chosenRollout()));

showHeader();
showCrashes();
showCheckpoints();
showStorage();
showRefusals();
const CRASH_LEGEND = [["recovered", "┃", "job goes forward"], ["crash", "┃", "job rolls back"]];
legend("timeline-legend", [
  ["call", "■", "tokens recorded"], ...CRASH_LEGEND, ["crash", "⊗", "shard restarts"], ["checkpoint", "▬", "prepare to commit"],
  ["checkpoint", "●", "retained"], ["checkpoint", "○", "released or open"], ["gone", "✕", "aborted"],
  ...(run.holds.length ? [["collectable", "┃", "hold"]] : []),
]);
legend("lives-legend", [
  ["call", "■", "held by its call"], ["recovered", "■", "by the redo log"], ["checkpoint", "■", "by a checkpoint"],
  ["collectable", "■", "collectable"], ["gone", "■", "condemned"], ["ink", "✕", "deleted"], ...CRASH_LEGEND, ["crash", "┋", "its shard restarts"],
]);
byId("rollout").append(...rollouts.map((rollout) => html("option", {}, rollout.name)));
byId("rollout").selectedIndex = rollouts.indexOf(run.rollouts[0]);
byId("rollout").onchange = showRollout;
byId("axis").value = axis.unit;
byId("axis").onchange = () => {
  axis.unit = byId("axis").value;
  runZoom.to(null);
  showRollout();
};
// A phone's address bar changes the height at every scroll, and that must not close a tip.
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth === drawnWidth) return;
  drawnWidth = innerWidth;
  runZoom.redraw();
  if (!byId("lives").hidden) livesZoom.redraw();
});
showRollout();
runZoom.redraw();
