-- What psql's \d+ shows. Under each view, "" is the view's own comment. A column that it leaves out has the usual one.
DO $do$
DECLARE
    usual CONSTANT jsonb := $json${
        "run": "The run's name.",
        "position": "The event's place in the run's log: 1, 2, 3, … in commit order.",
        "at": "When the event was written, by the database's clock.",
        "launch": "The life of the job, from 1. Each restore opens the next.",
        "rollout": "The rollout's name, if one is concerned.",
        "call": "The call's name within its rollout, if one is concerned.",
        "shard": "The shard's name.",
        "checkpoint": "The checkpoint's number, from 1.",
        "key": "The payload's key in the run's store.",
        "kind": "chunk, terminal (a call's complete output), state (a shard's) or orphan (stored, but never recorded).",
        "bytes": "The payload's size, if its writer gave it.",
        "op": "The command that was sent.",
        "role": "The database role that wrote the event.",
        "host": "The machine that wrote the event, as it names itself.",
        "pid": "The process that wrote the event."
    }$json$;
    views CONSTANT jsonb := $json${
    "schema_version": {"": "The migration that this database has reached.", "version": "Its number."},
    "events": {
        "": "The log: one row for each accepted or refused command. It is never changed.",
        "type": "The command's op, or refused.",
        "launch": "The launch that the command named, else the run's after it.",
        "data": "The command's fields, with its op and a refusal's code.",
        "answer": "What the ledger answered.",
        "code": "Why the command was refused. Null if it was accepted.",
        "id": "The sender's id for retries, if it gave one.",
        "version": "The version of the event's format."},
    "protection": {
        "": "Every recorded or condemned key, and where it stands.",
        "state": "protected, collectable, condemned or deleted. It only moves in that order.",
        "reason": "While protected: prefix, terminal_row or checkpoint. Afterwards the ground, as in deletions.ground."},
    "rollouts": {
        "": "Live rollouts: admitted and not yet retired.",
        "rollout": "The rollout's name.",
        "shard": "Its home shard.",
        "attempt": "Its current attempt, from 1.",
        "complete": "Whether it only waits to be trained on."},
    "calls": {
        "": "The calls of live rollouts.",
        "rollout": "The rollout's name.",
        "call": "The call's name within its rollout.",
        "state": "running, offered (an earlier attempt left it, and nobody has taken it over) or sealed.",
        "tokens": "Generated tokens that are durable."},
    "checkpoints": {
        "": "Every checkpoint.",
        "label": "The trainer's name for it. Labels may repeat.",
        "weight_version": "The version of the policy that goes with it.",
        "parent": "The head when it was prepared.",
        "pinned": "Whether it is exempt from the run's keep.",
        "state": "open, committed, aborted or released.",
        "launch": "The launch that prepared it.",
        "head": "Whether a plain restore would choose it.",
        "meta": "What the trainer gave with prepare.",
        "retained": "Whether it is open or committed, and so protects keys.",
        "shards": "How many shards it has.",
        "missing_fragments": "How many of them have not contributed.",
        "prepared_at": "When it was opened.",
        "committed_at": "When it was committed, if it was.",
        "ended_at": "When it was aborted or released, if it was."},
    "runs": {
        "": "Every run.",
        "mode": "live, or one of the read-only modes: imported, archived.",
        "finished": "Whether finish has ended it. A restore reopens it.",
        "launch": "Its current launch.",
        "head": "The checkpoint that a plain restore would choose.",
        "open_checkpoint": "The checkpoint that is prepared and not yet committed, if any.",
        "keep": "How many unpinned checkpoints a commit keeps. Null keeps all.",
        "shards": "How many shards it has now.",
        "rollouts": "How many live rollouts it has.",
        "holds": "How many holds it has. Any one stops collection.",
        "position": "Its last event's position. 0 once it is archived.",
        "started_at": "When it was started.",
        "launched_at": "When its current launch was opened.",
        "last_event_at": "When its last event was written.",
        "store": "The URL of its payload store.",
        "store_marked": "Whether its folder in the store is known to bear its uid.",
        "uid": "Tells it from a run of the same name in another database.",
        "meta": "What the trainer gave with start."},
    "shards": {
        "": "The shards of each run's current launch.",
        "active": "False once a reshard has removed it.",
        "incarnation": "How many times it has joined in this launch. 0: not yet.",
        "rollouts": "How many live rollouts it hosts.",
        "joined_at": "When it last joined in this launch.",
        "last_heard": "When a command of its own was last accepted, in any launch, to within 5 s. An idle shard sends none.",
        "role": "The database role that it joined with.",
        "host": "The machine that it joined from.",
        "pid": "The process that joined."},
    "fragments": {
        "": "One row for each shard of each checkpoint, whether it has contributed or not.",
        "checkpoint_state": "open, committed, aborted or released.",
        "missing": "Whether the shard has yet to contribute, or never did.",
        "position": "The fragment's event. Null while it is missing.",
        "at": "When the fragment came.",
        "waited": "From prepare to the fragment, or without one to the checkpoint's end, or to now.",
        "calls": "How many running calls it listed.",
        "state_key": "The key of the shard's own saved state, if any.",
        "digest": "The fragment's digest.",
        "report": "The shard's own figures: cut (calls cut for it), fell_back (calls whose cut failed), hold_seconds."},
    "holds": {
        "": "Holds in force. While a run has any, nothing more of it is condemned.",
        "name": "The hold's name.",
        "reason": "Why it was set, if that was said."},
    "holders": {
        "": "Each protected key, once for the live call and once for each checkpoint that protects it.",
        "holder": "call or checkpoint.",
        "checkpoint": "The checkpoint that holds it. Null where the holder is the call."},
    "storage": {
        "": "Keys and bytes by run, kind, state and holder. Each key counts once. Add state <> 'deleted' to keep it quick.",
        "state": "protected, collectable, condemned or deleted.",
        "holder": "call if a live call holds the keys, else checkpoint; hold for collectable keys that a hold keeps.",
        "checkpoint": "Where the holder is checkpoint: the newest that holds the keys.",
        "keys": "How many keys.",
        "bytes": "Their size, as far as their writers gave it. A pack stays whole until all its keys are condemned."},
    "deletions": {
        "": "Each condemned or deleted key, with its ground, the event that gave it, and who deleted it.",
        "state": "condemned or deleted.",
        "ground": "Why no call needed it: sealed, restarted, superseded, forgotten, retired, abandoned, finished, checkpoint_gone or orphan.",
        "ground_position": "The event that gave the ground.",
        "ground_event": "That event's type.",
        "ground_at": "That event's time.",
        "condemned_position": "The event that authorised deleting it.",
        "condemned_at": "That event's time.",
        "deleted_position": "The event that recorded it as gone from the store.",
        "deleted_at": "That event's time.",
        "role": "The database role that deleted it, or until then the one that condemned it.",
        "host": "The machine that did so.",
        "pid": "The process that did so."},
    "refusals": {
        "": "Commands that the ledger refused.",
        "launch": "The launch that the command named, else the run's.",
        "code": "Why it was refused.",
        "shard": "The shard that the command named, if any.",
        "message": "The reason in words.",
        "details": "The facts, such as expected and actual."},
    "recoveries": {
        "": "What each restore, and each rejoin of one shard, saved and cost. It reads the log: filter by run and launch.",
        "launch": "The launch that the restore opened, or that the shard rejoined in.",
        "type": "restore or rejoin.",
        "shard": "The shard that rejoined.",
        "incarnation": "Its new incarnation.",
        "checkpoint": "The checkpoint restored, or the head at a rejoin.",
        "calls_recovered": "Calls left from before it, sealed or not, that have since been consumed and not declined.",
        "tokens_recovered": "The tokens that those calls had.",
        "calls_restarted": "Calls left from before it that have since been declined, by begin with restart.",
        "tokens_restarted": "The tokens that those calls had.",
        "calls_lost": "Restore: calls with a begin, cut or seal that it rolled back. Rejoin: running calls with nothing cut.",
        "tokens_lost": "Recorded tokens that a restore rolled back. Tokens that were never cut are unknown to the ledger."},
    "violations": {
        "": "Breaches of the rule, found from the events alone. Empty on a sound ledger. It reads the log: filter by run.",
        "rule": "condemned_while_live, condemned_while_captured, condemned_under_hold, handed_out_after_condemn, key_reused, deleted_without_condemn, commit_without_fragment, checkpoint_unavailable or gap.",
        "position": "The event at fault, or the first that is missing.",
        "key": "The key concerned, if any.",
        "checkpoint": "The checkpoint concerned, if any.",
        "detail": "What is wrong, in words."}
    }$json$;
    name text;
    own jsonb;
    field text;
BEGIN
    FOR name, own IN SELECT * FROM jsonb_each(views) LOOP
        EXECUTE format('COMMENT ON VIEW ledger.%I IS %L', name, own ->> '');
        FOR field IN SELECT attname FROM pg_attribute WHERE attrelid = format('ledger.%I', name)::regclass LOOP
            EXECUTE format('COMMENT ON COLUMN ledger.%I.%I IS %L', name, field, (usual || own) ->> field);
        END LOOP;
    END LOOP;
END
$do$;

COMMENT ON SCHEMA ledger IS 'The public views of prefix-ledger.';
COMMENT ON FUNCTION ledger.key_history IS
    'A key''s life in order. change is recorded, captured, restored, handed_out, let_go, checkpoint_aborted, '
    'checkpoint_released, condemned or deleted; event is the type of the event that did it.';
