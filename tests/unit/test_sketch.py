"""The sketch of the weights, on NumPy."""

import base64
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from prefix_ledger.client import sketch
from prefix_ledger.client.sketch import decode, drift, encode, local_sketch, same_weights, sketch_weights
from prefix_ledger.errors import UsageError

SHAPES = [(), (1,), (577,), (1, 300), (64, 256), (3, 40_000), (20_000, 2), (5, 7, 3, 3), (4, 30, 50)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def model(seed=0):
    return {f"layer.{number}": normal(*shape, seed=[seed, number]) for number, shape in enumerate(SHAPES)}


def length(weights):
    return np.linalg.norm(local_sketch(weights))


def test_stored_sketches_keep_their_meaning():
    """If this fails, every run that is stored with a sketch would refuse its own weights."""
    weights = {f"t{n}": (np.arange(np.prod(s, dtype=int)) * 7 % 11 - 4.0).reshape(s) for n, s in enumerate(SHAPES)}
    got = local_sketch(weights)
    assert (got.shape, got.dtype) == ((256,), np.float64)
    assert got[[0, 1, 16, 100, 255]].tolist() == pytest.approx(
        [118.21898852416, 72.397806086646, -119.7282492381, 17.92630542674, 66.694880607018], rel=1e-11
    )


def test_it_is_linear():
    a, b = model(0), model(1)
    mixed = {name: 2 * a[name] - b[name] for name in a}
    assert same_weights(local_sketch(mixed), 2 * local_sketch(a) - local_sketch(b))
    assert same_weights(local_sketch(a), sum(local_sketch({name: a[name]}) for name in a))


def test_the_size_of_a_batch_does_not_matter(monkeypatch):
    weights = model() | {f"alike.{n}": normal(9, 9, seed=n) for n in range(40)} | {"turned": normal(50, 40, 30).T}
    before = local_sketch(weights)
    monkeypatch.setattr(sketch, "_CPU_BATCH", 1 << 14)
    assert same_weights(local_sketch(weights), before)


def test_only_names_and_numbers_matter():
    a, b = np.arange(600.0).reshape(20, 30), np.array([1.0, 0.0, 1.0])
    expected = local_sketch({"x.0": a, "x.1": b})
    for form in (
        {"x.1": b, "x.0": a},
        {"x": [a, b], "bias": None},
        {"x": {1: [1, 0, 1], 0: np.asfortranarray(a)}},
        {"x": (a.astype(np.float16), b.astype(bool))},
        {"x": [a.astype(">i4"), b.astype(np.uint8)]},
        {"module._orig_mod.x.0": a, "module._orig_mod.x.1": b},
        lambda: {"x": iter([a, b])},
    ):
        assert same_weights(local_sketch(form), expected)


def test_both_parts_of_a_complex_number_count():
    a, b = normal(30), normal(30, seed=1)
    assert not same_weights(local_sketch(a + 1j * b), local_sketch(a - 1j * b))


@pytest.mark.parametrize("shape", SHAPES)
def test_distances_are_roughly_kept(shape):
    change = normal(*shape)
    assert 0.6 < length({"w": change}) / np.linalg.norm(change) < 1.5


@pytest.mark.parametrize("period", [1, 2, 16, 256, 1024])
@pytest.mark.parametrize("shape", [(2, 1024), (64, 1024), (65_536,)])
def test_a_constant_or_periodic_change_is_seen(shape, period):
    change = np.resize(normal(period), shape)
    assert 0.3 < length({"w": change}) / np.linalg.norm(change) < 3


def test_numbers_that_changed_places_are_seen():
    a, b, tall = normal(32, 32), normal(32, 32, seed=1), normal(2 * 16_384, 2)
    assert not same_weights(local_sketch({"q": a, "k": b}), local_sketch({"q": b, "k": a}))
    assert not same_weights(local_sketch({"w": a, "module.w": b}), local_sketch({"w": b, "module.w": a}))
    for moved in a.T, a[::-1], a[:, ::-1]:
        assert not same_weights(local_sketch(a), local_sketch(moved))
    assert not same_weights(local_sketch(tall), local_sketch(np.roll(tall, 16_384, axis=0)))


def test_a_sketch_can_stand_for_its_weights():
    whole = sketch_weights(model())
    assert np.array_equal(whole, local_sketch(model()))
    assert np.array_equal(local_sketch(lambda: whole), whole)
    assert np.array_equal(local_sketch(whole.tolist()), whole)
    assert not np.shares_memory(local_sketch(whole), whole)


def test_one_number_that_moved_by_a_small_step_is_not_the_same():
    weights = model()
    before = local_sketch(weights)
    weights["layer.5"][2, 39_999] += 1e-7
    assert not same_weights(local_sketch(weights), before)


def test_drift_is_the_distance_over_the_way_travelled():
    origin, step = local_sketch(model()), 1e-6 * local_sketch(model(1))
    recorded = origin + step
    assert drift(origin + 2 * step, recorded, origin) == pytest.approx(1)
    assert drift(origin - step, recorded, origin) == pytest.approx(2)
    assert drift(recorded * (1 + 1e-15), recorded, origin) == 0
    assert drift(origin * (1 + 1e-15), origin, origin) == 0
    assert drift(recorded, origin, origin) == 1e9
    assert drift(*np.zeros((3, 256))) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_blew_up_give_a_finite_drift(bad):
    good, other = local_sketch(model()), local_sketch(model(1))
    broken = local_sketch(model() | {"more": [1.0, bad]})
    assert same_weights(broken, decode(encode(broken)))
    assert not same_weights(broken, good) and not same_weights(good, broken)
    assert drift(broken, broken, good) == 0
    assert drift(broken, good, other) == drift(good, broken, other) == drift(good, other, broken) == 1e9
    assert drift(np.full(256, 1e308), np.full(256, -1e308), good) == 1e9


def test_a_sketch_is_stored_exactly():
    got = local_sketch(model())
    assert base64.b64decode(encode(got)) == struct.pack("<256d", *got)
    assert np.array_equal(decode(encode(got)), got)
    for text in "", "é", "not base64", encode(got[:255]):
        with pytest.raises(UsageError, match="256 float64"):
            decode(text)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "no numbers"),
        ([], "no numbers"),
        ({"w": np.zeros((0, 4))}, "no numbers"),
        (lambda: None, "no numbers"),
        ("secret", "text"),
        ({"secret": [1.0, "secret"]}, "text"),
        (np.array(["secret"]), "text"),
        (np.array([{"secret"}]), "array of object"),
        ({1.0, 2.0}, "a set"),
        (iter([np.ones(3)]), "only once"),
        ({object(): np.ones(3)}, "strings or integers"),
        ({"secret.b": [1], "secret": {"b": [2]}}, "same name"),
    ],
)
def test_what_cannot_be_sketched_is_refused_without_being_quoted(weights, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        local_sketch(weights)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("shape", [(1 << 24,), (4096, 4096), (256, 256, 256)])
def test_memory_does_not_grow_with_a_tensor(shape):
    weights = np.ones(shape, np.float32).T
    local_sketch([1.0])
    tracemalloc.start()
    try:
        local_sketch(weights)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 4


def test_numpy_is_imported_late_and_torch_never():
    program = (
        "import sys; from prefix_ledger.client import sketch; early = 'numpy' in sys.modules;"
        "print(early, len(sketch.sketch_weights({'w': [1.0, 2.0]})), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "256", "False"]
