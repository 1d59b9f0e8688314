-- An observation, not a projection: no event gives it, and no rule reads it.
CREATE TABLE ledger_state.collectors (
    run integer NOT NULL,
    host text COLLATE "C" NOT NULL,
    pid integer NOT NULL,
    passed timestamptz NOT NULL,
    error text,
    terminal_missing bigint NOT NULL,
    PRIMARY KEY (run, host)
);

-- `gc --min-age` asks which checkpoints ended lately.
CREATE INDEX checkpoints_by_end ON ledger_state.checkpoints (run, ended) WHERE ended IS NOT NULL;

CREATE VIEW ledger.collectors AS
SELECT r.name AS run, c.host, c.pid, c.passed AS last_pass, statement_timestamp() - c.passed AS age,
    c.error, c.terminal_missing
FROM ledger_state.collectors AS c JOIN ledger_state.runs AS r ON r.id = c.run;

COMMENT ON VIEW ledger.collectors IS
    'The latest pass over each run from each host. A run with no row has never met a collector. Dry runs leave none.';
COMMENT ON COLUMN ledger.collectors.run IS 'The run''s name.';
COMMENT ON COLUMN ledger.collectors.host IS 'The machine that the collector ran on.';
COMMENT ON COLUMN ledger.collectors.pid IS 'Its process id there.';
COMMENT ON COLUMN ledger.collectors.last_pass IS 'When the pass ended, well or not, by the database''s clock.';
COMMENT ON COLUMN ledger.collectors.age IS 'The time since then.';
COMMENT ON COLUMN ledger.collectors.error IS 'Each problem that the pass met, as "cause: message"; NULL if none.';
COMMENT ON COLUMN ledger.collectors.terminal_missing IS
    'Chunks that the pass kept because the store lacks the terminal row that replaced them.';
