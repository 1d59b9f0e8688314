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
  if (crash.forward) return `Launch ${crash.launch} went forward from ${origin}.${howTheRedoWent(crash)}`;
  return `Launch ${crash.launch} rolled back to ${origin}${crash.why_back ? `, because ${crash.why_back}` : ", and recorded no reason"}.`;
}

function howTheRedoWent({ highest_drift: drift, redo_end: ended }) {
  const drifted = drift === null ? "" : ` Its weights drifted by at most ${Number(drift.toPrecision(3))}.`;
  if (ended === null) return drifted;
  const why = ended.reason ? `, because ${ended.reason}` : "";
  return `${drifted} The redo ended at weight version ${ended.weight_version}${why}.`;
}

// Each token that the ledger had at the crash is in exactly one of these: [tokens, tone, what became of them].
function fates(crash) {
  const [reused, discarded] = crash.shard === null ? [crash.reused, crash.discarded] : [crash.recovered, crash.restarted];
  const replaced = run.crashes.some((later) => later.position > crash.position && [null, crash.shard].includes(later.shard));
  const idle = replaced ? "kept, but not used before the next restart" : `kept, but ${run.finished ? "never used" : "not used yet"}`;
  return [
    [crash.lost, "crash", "lost to the rollback"],
    [reused, "recovered", "reused"],
    [crash.kept - reused - discarded, "gone", idle],
    [discarded, "collectable", "kept, but then discarded"],
  ];
}

function whatItCost({ lost, kept }) {
  if (lost) return `Lost ${plural(lost, "saved token")}, and kept ${count(kept)}.`;
  return kept ? `Kept every saved token: ${count(kept)}.` : "No saved token was at risk.";
}

function whereTokensWent(crash) {
  const parts = fates(crash).filter(([tokens]) => tokens).map(([tokens, , fate]) => `${count(tokens)} ${fate}`);
  const all = parts.length ? `Of ${plural(crash.kept + crash.lost, "token")}: ${parts.join("; ")}.` : "";
  if (!crash.reused) return all;
  const share = crash.since_save ? `, and covers ${Math.floor((100 * crash.reused_since_save) / crash.since_save)}% of the work since the checkpoint` : "";
  return `${all} The reuse, in ${plural(crash.rollouts_reused, "rollout")}, spared about ${duration(crash.seconds_saved)} of generation${share}.`;
}

function whatIsSafe() {
  if (run.finished) return "The run has finished, so no restart is to come.";
  const { safe } = run;
  const retired = safe.redo_rollouts ? `, and ${count(safe.redo_tokens)} in ${plural(safe.redo_rollouts, "retired rollout")} in the redo log` : "";
  const held = `Saved now: ${plural(safe.live_tokens, "token")} in ${plural(safe.live_rollouts, "live rollout")}${retired}.`;
  const back = `to ${run.head === null ? "the start" : `checkpoint ${run.head}`} would lose ${plural(safe.lost_by_rollback, "saved token")}.`;
  if (run.redo) return `${held} A restart that goes forward keeps them all. A rollback ${back}`;
  return `${held} A shard that restarts keeps its own. The run has no redo log, so a restart of the whole job rolls back, and going ${back}`;
}

const SILENT_SECONDS = 60;

function silence() {
  const seconds = now.time - run.last_of_the_job.time;
  if (run.finished || seconds < SILENT_SECONDS) return "";
  const heard = run.last_heard ? ` A shard was last heard from ${duration(Math.max(0, now.time - run.last_heard.time))} before this page was made.` : "";
  return `The job has recorded nothing for ${run.from_export ? "at least " : ""}${duration(seconds)}, since ${when(run.last_of_the_job)}.${heard}`;
}

const crashTip = (crash) => [`${whatDied(crash)}. ${howItCameBack(crash)}`, whatItCost(crash), whereTokensWent(crash), where(crash)].join("\n");

const closing = (checkpoint) => checkpoint.committed ?? checkpoint.ended ?? end;
// What is still open has been so until now. An export knows nothing later than its last event.
const now = run.from_export || run.made.time < end.time ? end : run.made;
const openUntil = (checkpoint) => checkpoint.committed ?? checkpoint.ended ?? now;
const secondsOpen = (checkpoint) => openUntil(checkpoint).time - checkpoint.prepared.time;
const openFor = (each) => `${each.state === "open" && run.from_export ? "at least " : ""}${duration(secondsOpen(each))}`;
const checkpointName = (each) => `${each.checkpoint}${each.label === null ? "" : ` (${each.label})`}`;

function checkpointState(each) {
  const abandoned = each.abandoned && each.state !== "aborted";
  return [each.state, each.pinned && "pinned", abandoned && "on an abandoned branch"].filter(Boolean).join(", ");
}

function waitedFor(each) {
  const { missing, missing_count: all, last_fragment: last } = each;
  if (each.first) return "no shard: it is the empty checkpoint that the run begins with";
  if (!all) {
    const commit = `${duration(openUntil(each).time - last.time)} for ${each.committed ? "the commit" : "a commit that has not come"}`;
    return `${last.shard}, for ${duration(last.time - each.prepared.time)}, then ${commit}`;
  }
  const shards = listed(all > missing.length ? [...missing, `${all - missing.length} more`] : missing);
  return `${shards}, which ${each.state === "open" ? "it still waits for" : "never contributed"}`;
}

function checkpointTip(each) {
  return [
    `checkpoint ${checkpointName(each)}: ${checkpointState(each)}`,
    `open for ${openFor(each)}; waited for ${waitedFor(each)}`,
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
