-- An observation, not a projection. It goes by the run's name, or '' for every run, because a collector may start
-- before the run does.
CREATE TABLE ledger_state.min_ages (
    run_name text COLLATE "C" NOT NULL,
    seconds double precision NOT NULL,
    host text NOT NULL,
    lapses timestamptz NOT NULL,
    PRIMARY KEY (run_name, seconds)
);

CREATE VIEW ledger.min_ages AS
SELECT nullif(run_name, '') AS run, seconds, host, lapses AS lapses_at
FROM ledger_state.min_ages WHERE lapses > statement_timestamp();

COMMENT ON VIEW ledger.min_ages IS
    'The minimum ages that collectors have announced. A job''s own collector keeps to the longest for its run.';
COMMENT ON COLUMN ledger.min_ages.run IS 'The run''s name, or null for every run.';
COMMENT ON COLUMN ledger.min_ages.seconds IS 'For how long collectable data is to stay.';
COMMENT ON COLUMN ledger.min_ages.host IS 'The machine of the collector that announced it last.';
COMMENT ON COLUMN ledger.min_ages.lapses_at IS 'When it stops counting, unless it is announced again.';
