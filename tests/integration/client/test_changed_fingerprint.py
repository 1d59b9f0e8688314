"""A restart with another fingerprint or other code, and the other defaults that protect a restart."""

import json
import logging
import sys

import pytest

from prefix_ledger import Ledger, errors
from prefix_ledger.client.restore import own_code
from prefix_ledger.client.restore.fingerprint import Fingerprint
from tests.support.job import ask, generate
from tests.support.operations import operate, tuples
from tests.support.processes import run

PROGRAM = """
import sys
from prefix_ledger import open_job
import model

with open_job("job", url=sys.argv[1], store="store") as job:
    if job.went_forward:
        import only_after_a_crash
    from parts import judge
    rollout = job.rollout("a")
    call = rollout.call("t", [1], max_tokens=1, weight_version=0)
    stored = call.done
    if not stored:
        call.append([model.TOKEN], [-1.0])
        call.seal("length")
    print(stored, call.ids[0], rollout.once("reward", judge.score))
    job.retire(rollout)
"""
FILES = {
    "train.py": PROGRAM,
    "model.py": "TOKEN = 1",
    "only_after_a_crash.py": "",
    "parts/__init__.py": "",
    "parts/judge.py": "from .scale import SCALE\ndef score(): return SCALE",
    "parts/scale.py": "SCALE = 1",
}


def test_an_edit_to_the_programs_own_code_rolls_back_and_names_the_module(url, tmp_path):
    def launch(edits, *arguments):
        for name, text in edits.items():
            (tmp_path / name).write_text(text)
        done = run(sys.executable, "-B", "train.py", url, *arguments, cwd=tmp_path)
        return done.stdout.strip(), done.stderr.strip().rpartition("code has changed in ")[2]

    (tmp_path / "parts").mkdir()
    assert launch(FILES) == ("False 1 1", "")
    assert launch({"model.py": "# a remark\n\nTOKEN = (1)\n", "notes.py": "x = 1"}, "--flag") == ("True 1 1", "")
    assert launch({"model.py": "TOKEN = 2"}) == ("False 2 1", "model")
    assert launch({"parts/scale.py": "SCALE = 3"}) == ("False 2 3", "parts.scale")
    assert launch({"train.py": PROGRAM + "pass"}) == ("False 2 3", "__main__")
    assert "because the program's code had changed in __main__" in operate(url, "status", "job").stdout


def test_a_rollback_records_its_kind_of_reason_and_no_key_of_the_fingerprint(url, tmp_path, caplog):
    changed = {"redo": True, "fingerprint": {"private_key": 2}}
    with Ledger.connect(url) as ledger:
        first = {**changed, "fingerprint": {"private_key": 1}}
        for name, launches in {"a": [first, changed, changed, {**changed, "forward": False}], "b": [{}, {}]}.items():
            for options in launches:
                opened = ledger.start_or_restore(name, ["s0"], str(tmp_path), **options)
                opened.admit(f"r{opened.launch}", "s0")
    noted = "SELECT data -> 'meta' -> 'prefix_ledger.rollback' FROM ledger.events WHERE type = 'restore' ORDER BY at"
    assert tuples(url, noted) == [({"kind": "fingerprint"},), (None,), ({"kind": "asked"},), ({"kind": "no_redo"},)]
    assert "private_key was 1 and is 2" in caplog.text
    assert "private_key" not in str(tuples(url, "SELECT data FROM ledger.events"))


@pytest.mark.parametrize(
    "loading",
    ["importlib.import_module('parts.' + 'scale')", "runpy.run_path('parts/scale.py')"],
)
def test_a_module_that_is_loaded_by_name_counts_too(url, tmp_path, loading):
    (tmp_path / "parts").mkdir()
    opening = "with prefix_ledger.open_job('job', url=sys.argv[1]) as job:"
    program = f"import importlib, runpy, sys, prefix_ledger\n{opening}\n job.rollout('a')\n {loading}\n"
    (tmp_path / "train.py").write_text(program)
    said = []
    for scale in (1, 1, 2):
        (tmp_path / "parts/scale.py").write_text(f"SCALE = {scale}")
        said.append(run(sys.executable, "-B", "train.py", url, cwd=tmp_path).stderr)
    assert said[:2] == ["", ""]
    assert "code has changed in the file parts.scale" in said[2]


def agent(learner, tool=1, prompt=1, grader=1, on_mismatch="auto", **options):
    """Gives its results, and the calls that generated."""
    generated = []

    def turn(name, *context):
        if not (call := ask(rollout, name, context, weight_version=0, on_mismatch=on_mismatch)).done:
            generate(call, 1).seal("stop")
            generated.append(name)
        return grader

    with learner.open(**options) as job:
        rollout = job.rollout("a")
        turn("t0", prompt)
        results = [rollout.once("tool", lambda: tool)]
        turn("t1", prompt, *results)
        results += [rollout.once("rule", lambda: grader), rollout.once("grade", lambda: turn("judge", 7))]
    return results, generated


def test_an_edit_to_the_code_has_every_result_computed_again(learner, monkeypatch):
    for edit, tool, expected in [("a", 1, ["t0", "t1", "judge"]), ("b", 1, []), ("c", 2, ["t1"])]:
        monkeypatch.setattr(own_code, "module_digests", lambda edit=edit: {"__main__": edit})
        assert agent(learner, tool) == ([tool, 1, 1], expected)


def test_a_given_fingerprint_spares_a_tool_and_not_a_reward_that_a_judges_call_follows(learner, caplog):
    agent(learner, fingerprint=1)
    assert agent(learner, tool=2, grader=2, fingerprint=2) == ([1, 2, 2], [])
    assert "result 'tool' of 'a' is of the old fingerprint" in caplog.text


def test_a_call_that_must_not_differ_starts_afresh_only_after_a_change_of_fingerprint(learner):
    agent(learner, fingerprint=1)
    with pytest.raises(errors.AdmissionMismatch):
        agent(learner, prompt=2, fingerprint=1, on_mismatch="fail")
    assert agent(learner, prompt=2, fingerprint=2, on_mismatch="fail")[1] == ["t0", "t1"]
    with pytest.raises(errors.AdmissionMismatch):
        agent(learner, prompt=3, fingerprint=2, on_mismatch="fail")


def test_the_code_of_a_very_large_program_fits_in_the_log():
    def recorded(digests):
        return Fingerprint({"modules": own_code._within_the_limit(digests)})

    for names in ([f"big.part{n % 50}.m{n}" for n in range(5000)], [f"{'é' * 100}{n}" for n in range(5000)]):
        before = dict.fromkeys(names, "0" * 12)
        assert len(json.dumps(recorded(before).record)) < 50_000
        assert recorded({**before, names[7]: "1" * 12}).change_from(recorded(before).record)


def test_a_job_says_once_that_its_weights_go_unchecked(learner, caplog):
    caplog.set_level(logging.INFO, "prefix_ledger")
    learner.life(checked=False)
    learner.life()
    assert caplog.text.count("weights go unchecked") == 1


def test_a_fingerprints_keys_reach_neither_the_log_nor_a_warning(learner, job, caplog):
    for answer in (41, 42):
        table = {"Is Jane Roe ill?": answer, "Roe": answer}
        learner.life(1, checked=False, fingerprint={"lr": answer, "answers": table, "Is Roe well?": answer})
    assert "answers differs, lr was 41 and is 42" in caplog.text
    assert "Roe" not in caplog.text + str(job.column("SELECT data FROM ledger.events"))


def test_a_fingerprint_of_format_2_is_compared_part_by_part():
    now = Fingerprint.given({"adam": {"lr": 0.2}, "epochs": 3})
    stored = {"digest": "0" * 64, "parts": {"adam.lr": 0.1, "epochs": 3}}
    assert now.change_from(stored) == "the fingerprint has changed: adam.lr was 0.1 and is 0.2"
    assert now.change_from({**stored, "digest": now.record["digest"]}) is None
    assert Fingerprint.of_the_code().change_from(None) is None


@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize("checked", [False, True])
def test_a_checkpoints_rollout_gets_the_new_reward_and_keeps_the_tool_that_a_turn_rests_on(learner, complete, checked):
    def play(job, judge):
        rollout, results = job.rollout("ahead"), []
        for turn in ("t0", "t1"):
            if not (call := ask(rollout, turn, weight_version=0)).done:
                generate(call, 1).seal("stop")
                learner.generated.append(turn)
            results.append(rollout.once(turn, lambda: judge))
        if complete:
            rollout.complete({"reward": judge})
            assert job.run.read("ahead")[0].meta == {"reward": judge}
        return results

    with learner.open(checked=checked, fingerprint="old") as job:
        play(job, "old")
        learner.save(job, 1)
    with learner.open(1, checked=checked, fingerprint="new") as job:
        assert job.run.completed() == []
    for _ in range(2):  # the change still counts after a launch that did nothing about it
        with learner.open(1, checked=checked, fingerprint="new") as job:
            assert (play(job, "new"), learner.generated) == (["old", "new"], [])


def test_a_restart_follows_the_runs_own_redo(job):
    run, shard = job.launch(redo=True, weight_version=0), job.join()
    generate(ask(shard.rollout("a")), 1).seal("stop", complete=True)
    run.retire("a")
    for options in ({}, {"weight_version": 0}, {"redo": False}):
        assert job.launch(**options).redo() == [("trained", ["a"])]


@pytest.mark.parametrize(
    ("saves", "restarts", "warns"), [(True, False, False), (False, False, True), (False, True, True)]
)
def test_finish_warns_of_work_that_no_saved_weights_have_learned_from(learner, caplog, saves, restarts, warns):
    if restarts:
        learner.life(2)
    with learner.open() as job:
        learner.train(job, range(1 if restarts else 2))
        job.retire(learner.rollout(job, 1, "straggler"), "dropped")
        if saves:
            learner.save(job, 2)
        job.finish()
    assert ("gives up 2 trained rollouts that no saved weights" in caplog.text) == warns
