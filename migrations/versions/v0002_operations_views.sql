-- The views reach the log through subqueries, which are always look-ups. A join might be planned as a scan of it.
CREATE VIEW ledger_state.signed_events AS
SELECT e.*, w.role, w.host, w.pid FROM ledger_state.events AS e LEFT JOIN ledger_state.writers AS w ON w.id = e.writer;

CREATE VIEW ledger.runs AS
SELECT r.name AS run, r.mode, r.finished, r.launch, r.head, r.open AS open_checkpoint, r.keep,
    (SELECT count(*) FROM ledger_state.shards WHERE run = r.id AND active) AS shards,
    (SELECT count(*) FROM ledger_state.rollouts WHERE run = r.id) AS rollouts,
    (SELECT count(*) FROM ledger_state.holds WHERE run = r.id) AS holds,
    (SELECT coalesce(max(position), 0) FROM ledger_state.events WHERE run = r.id) AS position,
    (SELECT at FROM ledger_state.events WHERE run = r.id AND position = 1) AS started_at,
    (SELECT at FROM ledger_state.events WHERE run = r.id AND position = r.lineage[cardinality(r.lineage)])
        AS launched_at,
    (SELECT at FROM ledger_state.events WHERE run = r.id ORDER BY position DESC LIMIT 1) AS last_event_at,
    r.store, EXISTS (SELECT FROM ledger_state.marked_stores WHERE run = r.id) AS store_marked, r.uid,
    (SELECT data::jsonb -> 'meta' FROM ledger_state.events WHERE run = r.id AND position = 1) AS meta
FROM ledger_state.runs AS r;

CREATE VIEW ledger.shards AS
SELECT r.name AS run, s.shard, s.active, s.incarnation,
    (SELECT count(*) FROM ledger_state.rollouts WHERE run = s.run AND shard = s.shard) AS rollouts,
    joined.at AS joined_at,
    greatest(joined.at, (SELECT at FROM ledger_state.contacts WHERE run = s.run AND shard = s.shard)) AS last_heard,
    joined.role, joined.host, joined.pid
FROM ledger_state.shards AS s
JOIN ledger_state.runs AS r ON r.id = s.run
LEFT JOIN LATERAL (
    SELECT at, role, host, pid FROM ledger_state.signed_events WHERE run = s.run AND position = s.joined LIMIT 1
) AS joined ON true;

CREATE OR REPLACE VIEW ledger.checkpoints AS
SELECT r.name AS run, c.checkpoint, c.label, c.weight_version, c.parent, c.pinned, c.state,
    c.launch, c.checkpoint IS NOT DISTINCT FROM r.head AS head, c.meta::jsonb AS meta,
    c.ended IS NULL AS retained,
    (SELECT count(*) FROM ledger_state.fragments WHERE run = c.run AND checkpoint = c.checkpoint) AS shards,
    (SELECT count(*) FROM ledger_state.fragments WHERE run = c.run AND checkpoint = c.checkpoint AND position IS NULL)
        AS missing_fragments,
    (SELECT at FROM ledger_state.events WHERE run = c.run AND position = c.prepared) AS prepared_at,
    (SELECT at FROM ledger_state.events WHERE run = c.run AND position = c.committed) AS committed_at,
    (SELECT at FROM ledger_state.events WHERE run = c.run AND position = c.ended) AS ended_at
FROM ledger_state.checkpoints AS c JOIN ledger_state.runs AS r ON r.id = c.run;

CREATE VIEW ledger.fragments AS
SELECT r.name AS run, f.checkpoint, c.state AS checkpoint_state, f.shard, f.position IS NULL AS missing, f.position,
    sent.at,
    coalesce(sent.at, (SELECT at FROM ledger_state.events WHERE run = c.run AND position = c.ended), now())
        - (SELECT at FROM ledger_state.events WHERE run = c.run AND position = c.prepared) AS waited,
    json_array_length(sent.data -> 'calls') AS calls, f.state_key, f.digest,
    nullif((sent.answer -> 'report')::jsonb, 'null') AS report
FROM ledger_state.fragments AS f
JOIN ledger_state.checkpoints AS c USING (run, checkpoint)
JOIN ledger_state.runs AS r ON r.id = f.run
LEFT JOIN LATERAL (
    SELECT at, data, answer FROM ledger_state.events WHERE run = f.run AND position = f.position LIMIT 1
) AS sent ON true;

CREATE VIEW ledger.holds AS
SELECT r.name AS run, h.name, e.data ->> 'reason' AS reason, h.position, e.at, e.role, e.host, e.pid
FROM ledger_state.holds AS h
JOIN ledger_state.runs AS r ON r.id = h.run
LEFT JOIN LATERAL (
    SELECT at, data, role, host, pid FROM ledger_state.signed_events WHERE run = h.run AND position = h.position LIMIT 1
) AS e ON true;

CREATE VIEW ledger.refusals AS
SELECT r.name AS run, e.position, e.at, e.launch, e.op, e.code, e.data ->> 'shard' AS shard, e.rollout, e.call,
    e.answer ->> 'message' AS message, (e.answer -> 'details')::jsonb AS details, e.role, e.host, e.pid
FROM ledger_state.signed_events AS e JOIN ledger_state.runs AS r ON r.id = e.run
WHERE e.code IS NOT NULL;
