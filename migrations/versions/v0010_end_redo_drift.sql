-- Each `end_redo`, and each `retire` that recorded a drift. So it grows only while a job is in a redo.
CREATE INDEX events_of_redos ON ledger_state.events (run, op, launch, position)
WHERE code IS NULL AND op IN ('retire', 'end_redo')
  AND (op = 'end_redo' OR json_typeof(data -> 'evidence' -> 'drift') = 'number');

-- `evidence` may hold any JSON, and a number that is too large for a float must not make the view fail.
CREATE VIEW ledger.drift AS
SELECT r.name AS run, e.launch, e.position, e.at,
    greatest(-1e308, least((e.data -> 'evidence' ->> 'drift')::numeric, 1e308))::float AS drift,
    e.op = 'end_redo' AS ended_redo, e.data ->> 'reason' AS reason, (e.data ->> 'weight_version')::bigint AS weight_version
FROM ledger_state.events AS e JOIN ledger_state.runs AS r ON r.id = e.run
WHERE e.code IS NULL AND e.op IN ('retire', 'end_redo') AND json_typeof(e.data -> 'evidence' -> 'drift') = 'number';

COMMENT ON VIEW ledger.drift IS
    'How far the weights that a redo rebuilt were from the first ones, at each retire or end_redo that recorded it.';
COMMENT ON COLUMN ledger.drift.run IS 'The run''s name.';
COMMENT ON COLUMN ledger.drift.launch IS 'The launch that measured it.';
COMMENT ON COLUMN ledger.drift.position IS 'The event that recorded it.';
COMMENT ON COLUMN ledger.drift.at IS 'That event''s time.';
COMMENT ON COLUMN ledger.drift.drift IS
    'The distance between the two, as a share of how far the weights had moved since they were loaded. 0 is the same.';
COMMENT ON COLUMN ledger.drift.ended_redo IS 'Whether the event is an end_redo.';
COMMENT ON COLUMN ledger.drift.reason IS 'Why the redo ended, in the job''s words. Null for a retire.';
COMMENT ON COLUMN ledger.drift.weight_version IS 'The newest weights that the job had rebuilt by then. Null for a retire.';
