// The list of all rollouts, and the one that is chosen from it.

const PAGE_OF_ROLLOUTS = 100;
const allRollouts = run.list.rows.map((row) => Object.fromEntries(run.list.columns.map((column, index) => [column, row[index]])));
const details = new Map(run.rollouts.map((rollout) => [rollout.name, rollout]));
const bundles = new Map(run.bundles.flatMap((bundle) => bundle.names.map((name) => [name, bundle])));
const inNaturalOrder = new Intl.Collator("en", { numeric: true }).compare;
const isRestart = (step) => step.type === "restore" || step.type === "join";
let chosenRollout;
let lastClicked;
let sortedRollouts;

const livesZoom = new Zoom("lives-zoom", () => spanOfKeys(chosenRollout), () => drawLives(livesZoom, chosenRollout));

async function unpack(bundle) {
  const bytes = Uint8Array.from(atob(bundle.gzip), (character) => character.charCodeAt(0));
  const text = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  for (const rollout of await new Response(text).json()) details.set(rollout.name, rollout);
}

function sortList() {
  const [, descending, column] = byId("order").value.match(/(-?)(.*)/);
  const compare = (a, b) => (typeof a === "number" ? a - b : inNaturalOrder(a, b));
  sortedRollouts = allRollouts.toSorted((a, b) => (descending ? -1 : 1) * compare(a[column], b[column]));
  showList();
}

// A browser cannot lay out a large run's rows all at once. The search and the order still cover every one.
function showList(most = PAGE_OF_ROLLOUTS) {
  const wanted = byId("search").value.trim().toLowerCase();
  const found = sortedRollouts.filter((each) => [each.name, each.shard, each.state].some((text) => text.toLowerCase().includes(wanted)));
  const link = (name) => Object.assign(html("button", { class: "link" }, name), {
    async onclick() {
      lastClicked = name;
      if (!details.has(name) && bundles.has(name)) await unpack(bundles.get(name));
      if (lastClicked !== name) return;
      showRollout(name);
      byId("rollout").focus({ preventScroll: true });
      byId("detail").scrollIntoView();
    },
  });
  const row = (each) => ({ cells: [link(each.name), each.shard, each.state, count(each.tokens), count(each.calls), count(each.restarts)] });
  const columns = [["Rollout", "prose"], ["Shard", "name"], ["State"], ["Tokens", "number"], ["Calls", "number"], ["Restarts", "number"]];
  table("list", columns, found.slice(0, most).map(row), allRollouts.length ? "No rollout matches." : "No rollout was admitted.");
  note("list-note", found.length > 0 && `Showing ${count(Math.min(most, found.length))} of ${count(found.length)}${wanted ? " that match" : ""}.`);
  byId("more").hidden = found.length <= most;
  byId("more").onclick = () => showList(most * 2);
}

function rolloutInASentence(listed, steps) {
  if (!listed) return "It was never admitted.";
  const stands = `It ${["under way", "complete"].includes(listed.state) ? "is" : "was"} ${listed.state}`;
  const interrupted = listed.restarts ? plural(listed.restarts, "restart") : "no restart";
  const last = steps.findLast(isRestart);
  const latest = last ? `; the last restart that touched it was at ${when(last)} (${last.what})` : "";
  return `${stands}, with ${plural(listed.tokens, "token")} in ${plural(listed.calls, "call")}, and ${interrupted} interrupted it${latest}.`;
}

function showRollout(name) {
  byId("detail").hidden = name === undefined;
  const rollout = (chosenRollout = details.get(name));
  const steps = rollout?.steps ?? [];
  const columns = [["Position"], ["Time"], ["Launch"], ["Attempt"], ["Branch"], ["Event"], ["Call", "name"], ["What", "prose"]];
  const row = (step) => ({
    class: step.abandoned ? "abandoned" : step.type === "refused" ? "refused" : isRestart(step) ? "restart" : "",
    cells: [step.position, clock(step).slice(11, 23), step.launch, step.attempt, step.abandoned ? "abandoned" : "", step.type, step.call, step.what],
  });
  note("rollout", "Rollout", name);
  note("rollout-lead", rolloutInASentence(allRollouts.find((each) => each.name === name), steps));
  table("steps", columns, steps.map(row), "Its events are not in this page. Make the report again with --rollout NAME to add them.");
  note(
    "rollout-note",
    rollout?.steps_left_out && `${plural(rollout.steps_left_out, "earlier row is", "earlier rows are")} left out.`,
    rollout?.key_count > rollout?.keys.length && `The chart has the latest ${count(rollout.keys.length)} of its ${count(rollout.key_count)} keys.`,
  );
  byId("lives").hidden = byId("lives-zoom").hidden = byId("lives-legend").hidden = !rollout?.keys.length;
  if (!byId("lives").hidden) livesZoom.to(null);
}
