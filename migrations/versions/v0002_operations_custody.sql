-- Who holds each key, what that adds up to, and what became of the others.
CREATE VIEW ledger_state.checkpoint_holds AS
SELECT k.run, k.key, k.kind, k.bytes, k.rollout, k.call, holding.checkpoint
FROM ledger_state.keys AS k
CROSS JOIN LATERAL (
    SELECT checkpoint FROM ledger_state.captures
    WHERE run = k.run AND rollout = k.rollout AND ledger_state.was_held_at(k.born, k.died, k.earlier, at)
    UNION ALL
    SELECT checkpoint FROM ledger_state.checkpoints WHERE run = k.run AND checkpoint = k.checkpoint AND ended IS NULL
    OFFSET 0
) AS holding;

CREATE VIEW ledger.holders AS
SELECT r.name AS run, k.key, k.kind, k.bytes, k.rollout, k.call, 'call' AS holder, NULL::bigint AS checkpoint
FROM ledger_state.keys AS k JOIN ledger_state.runs AS r ON r.id = k.run
WHERE k.died IS NULL
UNION ALL
SELECT r.name, h.key, h.kind, h.bytes, h.rollout, h.call, 'checkpoint', h.checkpoint
FROM ledger_state.checkpoint_holds AS h JOIN ledger_state.runs AS r ON r.id = h.run;

-- Deleted keys have a branch of their own, which `state <> 'deleted'` removes from the plan: only it grows with age.
CREATE VIEW ledger.storage AS
SELECT r.name AS run, s.kind,
    CASE WHEN s.live OR s.checkpoint IS NOT NULL THEN 'protected' ELSE 'collectable' END AS state,
    CASE
        WHEN s.live THEN 'call'
        WHEN s.checkpoint IS NOT NULL THEN 'checkpoint'
        WHEN EXISTS (SELECT FROM ledger_state.holds WHERE run = r.id) THEN 'hold'
    END AS holder,
    s.checkpoint, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT k.kind, k.died IS NULL AS live,
        CASE
            WHEN k.died IS NULL THEN NULL
            WHEN k.checkpoint IS NOT NULL THEN (
                SELECT checkpoint FROM ledger_state.checkpoints
                WHERE run = k.run AND checkpoint = k.checkpoint AND ended IS NULL)
            ELSE (
                SELECT max(checkpoint) FROM ledger_state.captures
                WHERE run = k.run AND rollout = k.rollout AND ledger_state.was_held_at(k.born, k.died, k.earlier, at))
        END AS checkpoint,
        count(*) AS keys, coalesce(sum(k.bytes), 0) AS bytes
    FROM ledger_state.keys AS k WHERE k.run = r.id GROUP BY 1, 2, 3
) AS s
UNION ALL
SELECT r.name, s.kind, 'condemned', NULL, NULL, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT kind, count(*) AS keys, coalesce(sum(bytes), 0) AS bytes
    FROM ledger_state.undeleted_keys WHERE run = r.id GROUP BY kind
) AS s
UNION ALL
SELECT r.name, s.kind, 'deleted', NULL, NULL, s.keys, s.bytes
FROM ledger_state.runs AS r
CROSS JOIN LATERAL (
    SELECT kind, sum(sign) AS keys, coalesce(sum(sign * bytes), 0) AS bytes
    FROM (
        SELECT kind, bytes, 1 AS sign FROM ledger_state.tombstones WHERE run = r.id
        UNION ALL
        SELECT kind, bytes, -1 FROM ledger_state.undeleted_keys WHERE run = r.id
    ) AS all_but_undeleted
    GROUP BY kind HAVING sum(sign) > 0
) AS s;

CREATE VIEW ledger.deletions AS
SELECT r.name AS run, t.key, t.kind, t.bytes, t.rollout, t.call,
    CASE WHEN t.deleted IS NULL THEN 'condemned' ELSE 'deleted' END AS state,
    t.ground, t.given AS ground_position,
    (SELECT op FROM ledger_state.events WHERE run = t.run AND position = t.given) AS ground_event,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.given) AS ground_at,
    t.condemned AS condemned_position,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.condemned) AS condemned_at,
    t.deleted AS deleted_position,
    (SELECT at FROM ledger_state.events WHERE run = t.run AND position = t.deleted) AS deleted_at,
    (SELECT role FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS role,
    (SELECT host FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS host,
    (SELECT pid FROM ledger_state.signed_events WHERE run = t.run AND position = t.latest) AS pid
FROM (
    SELECT gone.*, coalesce(gone.deleted, gone.condemned) AS latest,
        CASE gone.kind
            WHEN 'orphan' THEN gone.condemned
            WHEN 'state' THEN (
                SELECT ended FROM ledger_state.checkpoints WHERE run = gone.run AND checkpoint = gone.checkpoint)
            ELSE gone.died
        END AS given
    FROM ledger_state.condemned_keys AS gone
) AS t
JOIN ledger_state.runs AS r ON r.id = t.run;
