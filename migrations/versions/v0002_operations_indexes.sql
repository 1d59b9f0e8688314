-- None of these has an entry for an accepted begin, cut or seal.
CREATE INDEX events_of_milestones ON ledger_state.events (run, op, position) WHERE code IS NULL AND op IN (
    'start', 'restore', 'finish', 'join', 'reshard', 'prepare', 'fragment', 'commit', 'abort', 'pin', 'release', 'hold');
CREATE INDEX events_refused ON ledger_state.events (run, position) WHERE code IS NOT NULL;
CREATE INDEX tombstones_by_rollout ON ledger_state.tombstones (run, rollout) WHERE rollout IS NOT NULL;
