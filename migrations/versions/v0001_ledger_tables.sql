CREATE TABLE ledger_state.runs (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text COLLATE "C" NOT NULL UNIQUE,
    uid uuid NOT NULL DEFAULT gen_random_uuid(),
    mode text NOT NULL DEFAULT 'live' CHECK (mode IN ('live', 'imported', 'archived')),
    launch bigint NOT NULL DEFAULT 0,
    finished boolean NOT NULL DEFAULT false,
    keep bigint,
    store text,
    head bigint,
    open bigint,
    last_checkpoint bigint NOT NULL DEFAULT 0,
    newest_weights bigint NOT NULL DEFAULT 0,
    lineage bigint[] NOT NULL DEFAULT '{}'
);

CREATE TABLE ledger_state.writers (
    id bigint PRIMARY KEY,
    role text NOT NULL DEFAULT session_user,
    host text NOT NULL,
    pid integer NOT NULL
);

-- `data` and `answer` are json, not jsonb, which would rewrite numbers: a retry must get the very same answer.
CREATE TABLE ledger_state.events (
    run integer NOT NULL,
    version integer NOT NULL,
    position bigint NOT NULL,
    at timestamptz NOT NULL DEFAULT statement_timestamp(),
    writer bigint NOT NULL,
    launch bigint NOT NULL,
    op text COLLATE "C" NOT NULL,
    code text COLLATE "C",
    rollout text COLLATE "C",
    call text COLLATE "C",
    id text COLLATE "C",
    data json NOT NULL,
    answer json NOT NULL,
    PRIMARY KEY (run, position)
);
CREATE UNIQUE INDEX events_by_id ON ledger_state.events (run, id) WHERE id IS NOT NULL;
CREATE INDEX events_by_rollout ON ledger_state.events (run, rollout) WHERE rollout IS NOT NULL;

CREATE TABLE ledger_state.shards (
    run integer NOT NULL,
    shard text COLLATE "C" NOT NULL,
    active boolean NOT NULL,
    incarnation bigint NOT NULL,
    joined bigint,
    PRIMARY KEY (run, shard)
);

CREATE TABLE ledger_state.rollouts (
    run integer NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    shard text COLLATE "C" NOT NULL,
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint,
    PRIMARY KEY (run, rollout)
);
CREATE INDEX rollouts_by_shard ON ledger_state.rollouts (run, shard);

CREATE TABLE ledger_state.retired (
    run integer NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    PRIMARY KEY (run, rollout, position)
);

CREATE TABLE ledger_state.claims (
    run integer NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    call text COLLATE "C" NOT NULL,
    admission text NOT NULL,
    prompt_tokens bigint NOT NULL,
    max_tokens bigint NOT NULL,
    holder bigint NOT NULL,
    consumed bigint,
    unsealed boolean NOT NULL,
    PRIMARY KEY (run, rollout, call)
);
CREATE INDEX claims_unsealed ON ledger_state.claims (run, rollout) WHERE unsealed;

CREATE TABLE ledger_state.keys (
    run integer NOT NULL,
    key text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    digest text NOT NULL,
    recorded bigint NOT NULL,
    born bigint NOT NULL,
    rollout text COLLATE "C",
    call text COLLATE "C",
    attempt bigint NOT NULL,
    tokens bigint NOT NULL,
    weight_version bigint NOT NULL,
    bytes bigint,
    admission text NOT NULL,
    prompt_tokens bigint NOT NULL,
    max_tokens bigint NOT NULL,
    ending json,
    checkpoint bigint,
    died bigint,
    ground text,
    earlier bigint[],
    PRIMARY KEY (run, key)
);
CREATE INDEX keys_by_call ON ledger_state.keys (run, rollout, call, recorded);
CREATE INDEX keys_let_go ON ledger_state.keys (run, key) WHERE died IS NOT NULL;

CREATE TABLE ledger_state.tombstones (
    run integer NOT NULL,
    key text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    ground text,
    condemned bigint NOT NULL,
    rollout text COLLATE "C",
    call text COLLATE "C",
    checkpoint bigint,
    bytes bigint,
    recorded bigint,
    died bigint,
    PRIMARY KEY (run, key)
);

CREATE TABLE ledger_state.undeleted (
    run integer NOT NULL,
    stem text COLLATE "C" NOT NULL,
    bitmap bytea NOT NULL,
    PRIMARY KEY (run, stem)
);

CREATE TABLE ledger_state.deletions (
    run integer NOT NULL,
    stem text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    bitmap bytea NOT NULL,
    PRIMARY KEY (run, stem, position)
);

CREATE TABLE ledger_state.checkpoints (
    run integer NOT NULL,
    checkpoint bigint NOT NULL,
    launch bigint NOT NULL,
    label text COLLATE "C",
    weight_version bigint NOT NULL,
    meta json,
    parent bigint,
    prepared bigint NOT NULL,
    lineage bigint[] NOT NULL,
    state text NOT NULL,
    pinned boolean NOT NULL,
    committed bigint,
    ended bigint,
    PRIMARY KEY (run, checkpoint)
);
CREATE INDEX checkpoints_retained ON ledger_state.checkpoints (run) WHERE ended IS NULL;

CREATE TABLE ledger_state.fragments (
    run integer NOT NULL,
    checkpoint bigint NOT NULL,
    shard text COLLATE "C" NOT NULL,
    position bigint,
    digest text,
    state_key text COLLATE "C",
    state_digest text,
    PRIMARY KEY (run, checkpoint, shard)
);

CREATE TABLE ledger_state.captures (
    run integer NOT NULL,
    rollout text COLLATE "C" NOT NULL,
    checkpoint bigint NOT NULL,
    at bigint NOT NULL,
    shard text COLLATE "C" NOT NULL,
    attempt bigint NOT NULL,
    admitted bigint NOT NULL,
    completed bigint,
    PRIMARY KEY (run, rollout, checkpoint)
);
-- `run` comes last, so that no look-up by run and rollout can mistake this index for a good one.
CREATE INDEX captures_by_checkpoint ON ledger_state.captures (checkpoint, run);

CREATE TABLE ledger_state.holds (
    run integer NOT NULL,
    name text COLLATE "C" NOT NULL,
    position bigint NOT NULL,
    PRIMARY KEY (run, name)
);

CREATE TABLE ledger_state.contacts (
    run integer NOT NULL,
    shard text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    PRIMARY KEY (run, shard)
);

CREATE TABLE ledger_state.marked_stores (
    run integer PRIMARY KEY
);

-- A run that began after the last ANALYZE would be estimated at one row, and the planner would then scan all of the
-- run's rows once per look-up. Without statistics on `run`, it always takes the index that matches more columns.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'events', 'shards', 'rollouts', 'retired', 'claims', 'keys', 'tombstones', 'undeleted', 'deletions',
        'checkpoints', 'fragments', 'captures'
    ] LOOP
        EXECUTE format('ALTER TABLE ledger_state.%I ALTER COLUMN run SET STATISTICS 0', name);
    END LOOP;
END
$$;
