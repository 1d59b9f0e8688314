// The summary that page.py makes, and the sentences that the tables and the charts both say about it.

const run = JSON.parse(byId("data").textContent);
const { series, counts, totals } = run;
const start = Date.parse(run.start);
const slices = series.position.map((position, index) => ({ position, time: series.time[index], index }));
const end = slices.at(-1);

const clock = (place) => new Date(start + place.time * 1000).toISOString().replace("T", " ");
const when = (place) => `${clock(place).slice(0, 19)} UTC`;
const where = (place) => `position ${place.position}, ${clock(place).slice(0, 23)} UTC`;
const listed = (items) => new Intl.ListFormat("en").format(items);

const whatDied = (crash) => (crash.shard === null ? "The whole job restarted" : `Shard ${crash.shard} restarted`);

function howItCameBack(crash) {
  if (crash.shard !== null) return `It rejoined launch ${crash.launch}.`;
  const origin = crash.checkpoint === null ? "the start" : `checkpoint ${crash.checkpoint}`;
  return `Launch ${crash.launch} ${crash.forward ? "went forward from" : "rolled back to"} ${origin}.${howTheRedoWent(crash)}`;
}

function howTheRedoWent({ highest_drift: drift, redo_end: ended }) {
  const drifted = drift === null ? "" : ` Its weights drifted by at most ${Number(drift.toPrecision(3))}.`;
  if (ended === null) return drifted;
  const why = ended.reason ? ` (${ended.reason})` : "";
  return `${drifted} The redo ended at weight version ${ended.weight_version}${why}.`;
}

// Each token that the ledger had at the crash is in exactly one of these: [tokens, tone, what became of them].
function fates(crash) {
  const [reused, discarded] = crash.shard === null ? [crash.reused, crash.discarded] : [crash.recovered, crash.restarted];
  const replaced = run.crashes.some((later) => later.position > crash.position && [null, crash.shard].includes(later.shard));
  const idle = replaced ? "kept, but not used before the next restart" : `kept, but ${run.finished ? "never used" : "not used yet"}`;
  return [
    [reused, "recovered", "reused"],
    [crash.kept - reused - discarded, "gone", idle],
    [discarded, "collectable", "kept, but then discarded"],
    [crash.lost, "crash", "lost to the rollback"],
  ];
}

function whatWasSaved(crash) {
  const [[reused]] = fates(crash);
  if (!reused) return "No generation was saved.";
  if (crash.shard !== null) return `Saved generating ${plural(reused, "token")}.`;
  const share = crash.since_save ? ` That covers ${Math.floor((100 * crash.reused_since_save) / crash.since_save)}% of the work since the save.` : "";
  const saved = `${plural(reused, "token")} in ${plural(crash.rollouts_reused, "rollout")}`;
  return `Saved generating ${saved}, about ${duration(crash.seconds_saved)}.${share}`;
}

function whereTokensWent(crash) {
  const parts = fates(crash).filter(([tokens]) => tokens).map(([tokens, , fate]) => `${count(tokens)} ${fate}`);
  return parts.length ? `Of ${plural(crash.kept + crash.lost, "recorded token")}: ${parts.join("; ")}.` : "It had no recorded tokens.";
}

const crashTip = (crash) => [`${whatDied(crash)}. ${howItCameBack(crash)}`, whatWasSaved(crash), whereTokensWent(crash), where(crash)].join("\n");

const closing = (checkpoint) => checkpoint.committed ?? checkpoint.ended ?? end;
const secondsOpen = (checkpoint) => closing(checkpoint).time - checkpoint.prepared.time;
const checkpointName = (each) => `${each.checkpoint}${each.label === null ? "" : ` (${each.label})`}`;

function checkpointState(each) {
  const abandoned = each.abandoned && each.state !== "aborted";
  return [each.state, each.pinned && "pinned", abandoned && "on an abandoned branch"].filter(Boolean).join(", ");
}

function waitedFor(each) {
  const { missing, missing_count: all, last_fragment: last } = each;
  if (!all) {
    const commit = `${duration(closing(each).time - last.time)} for ${each.committed ? "the commit" : "a commit that has not come"}`;
    return `${last.shard}, for ${duration(last.time - each.prepared.time)}, then ${commit}`;
  }
  const shards = listed(all > missing.length ? [...missing, `${all - missing.length} more`] : missing);
  return `${shards}, which ${each.state === "open" ? "it still waits for" : "never contributed"}`;
}

function checkpointTip(each) {
  return [
    `checkpoint ${checkpointName(each)}: ${checkpointState(each)}`,
    `open for ${duration(secondsOpen(each))}; waited for ${waitedFor(each)}`,
    `weights ${each.weights}, parent ${each.parent ?? "none"}`,
    ...["prepared", "committed", "ended"].filter((name) => each[name]).map((name) => `${name} at ${where(each[name])}`),
  ].join("\n");
}

const STORED = [["protected", "call"], ["collectable", "collectable"], ["condemned", "gone"]];
const sized = series.protected_bytes.some(Boolean);
const stored = (state, slice) => series[`${state}_${sized ? "bytes" : "keys"}`][slice.index];
const amount = (value) => (sized ? bytes(value) : plural(value, "key"));
const storedInWords = (slice) => STORED.map(([state]) => `${amount(stored(state, slice))} ${state}`).join(", ");

function holdersInWords(phase) {
  if (phase.state !== "protected") return `${phase.state} (${phase.ground})`;
  const checkpoints = phase.checkpoints.map((number) => `checkpoint ${number}`);
  return `protected by ${[phase.held_by_call && "its call", phase.in_redo_log && "the redo log", ...checkpoints].filter(Boolean).join(", ")}`;
}
