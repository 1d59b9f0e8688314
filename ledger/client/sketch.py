"""Reduces a model's weights to 256 numbers, so that a restart can tell whether it has the weights that it had before.

Each tensor is seen as a matrix X, and adds `A.T @ X @ B` to a total of 16 by 16. A and B have 16 columns of random
multipliers, which the tensor's name picks from one fixed table. That is linear, so the shards of a model add up, and it
roughly keeps distances, so two sketches are about as far apart as their weights are.

Sketches are stored for ever. The table, the tiles, the names and the way in which a tensor becomes a matrix are
therefore a format, and must not change. How the work is cut up and batched may.
"""

from __future__ import annotations

import base64
import hashlib
import math
import numbers
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from prefix_ledger.core.errors import UsageError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Sketch: TypeAlias = NDArray[np.float64]


class _Module(Protocol):
    def named_parameters(self) -> Iterable[tuple[str, Any]]: ...


class _Array(Protocol):
    def __array__(self) -> Any: ...


Weights: TypeAlias = _Module | _Array | Mapping[Any, Any] | Sequence[Any] | Callable[[], Any]
"""A torch module, an array, a tensor, a list of numbers, mappings and lists of these, or a function that gives one."""

MAX_DRIFT: float = 0.25
"""The drift up to which two runs count as the same but for rounding.

Rounding in bf16 has reached 0.19, and twice the learning rate gives 1 or more: see "Drift" in performance.md.
"""

_SIDE = 16
_SIZE = _SIDE * _SIDE
# A matrix is cut into tiles of this many rows and columns, so that one small table serves a tensor of any size.
_TILE = 1 << 14
# How many numbers are widened to float64 at once: what suits a CPU's cache, and what repays a GPU's launches.
_CPU_BATCH = 1 << 19
_DEVICE_BATCH = 1 << 25
# On a GPU, a small model's sketch is mostly Python's time. So what follows from a name and a shape is worked out once.
_REMEMBERED = 4096
# Summing in another order moves a sketch by about 1e-15 of its length, and a small step of training by 1e-8 or more.
_SUM_ORDER = 1e-12
_MOST_DRIFT = 1e9
# What DDP, torch.compile, activation checkpointing and FSDP put into the names of the parameters that they wrap.
_WRAPPERS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def local_sketch(weights: Weights) -> Sketch:
    """The sketch of what this process holds. It runs no collective, so of a DTensor it sees this rank's shard only."""
    return _sketch(weights, whole=False)


def local_sketch_with_frozen(weights: Weights) -> Sketch:
    """`local_sketch`, with a module's frozen parameters too, such as the base under an adapter."""
    given: Any = weights() if callable(weights) and not _is_torch(weights, "Module") else weights
    sketch = local_sketch(given)
    if _is_torch(given, "Module"):
        sketched = dict(_parameters(given))
        # One that is offloaded or emptied has no numbers here.
        frozen = {n: p for n, p in _all_parameters(given) if n not in sketched and p.numel() and not p.is_meta}
        if frozen:
            sketch += local_sketch(frozen)
    return sketch


def sketch_weights(weights: Weights) -> Sketch:
    """Gives 256 numbers that follow the weights, computed on the tensors' own device.

    For a model that is sharded with DTensor, as by FSDP2 or tensor parallelism, every rank must call this, and each
    gets the sketch of the whole model. The result can be given as `weights` in the model's place.

    Of a torch module it takes the trainable parameters, or all of them if none is trainable.
    """
    return _sketch(weights, whole=True)


def same_weights(a: Sketch, b: Sketch) -> bool:
    """Whether two sketches are equal up to the order of a sum. With a NaN or an infinity, they must be identical."""
    import numpy as np

    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return bool(np.array_equal(a, b, equal_nan=True))
    # Scaling first keeps the length of a huge sketch finite.
    return math.dist(a, b) <= math.hypot(*(_SUM_ORDER * float(number) for number in a))


def drift(now: Sketch, recorded: Sketch, origin: Sketch) -> float:
    """How far the weights are from the recorded ones, as a share of how far those had moved. It is always finite."""
    if same_weights(now, recorded):
        return 0.0
    moved = math.dist(recorded, origin)
    share = math.dist(now, recorded) / moved if 0 < moved < math.inf else math.inf
    return share if share < _MOST_DRIFT else _MOST_DRIFT


def encode(sketch: Sketch) -> str:
    """The sketch as it is stored: base64 of little-endian float64."""
    import numpy as np

    return base64.b64encode(np.asarray(sketch, "<f8").tobytes()).decode("ascii")


def decode(text: str) -> Sketch:
    import numpy as np

    try:
        return np.frombuffer(base64.b64decode(text, validate=True), "<f8").reshape(_SIZE).astype(np.float64)
    except ValueError:
        raise UsageError(f"a stored sketch must be the base64 of {_SIZE} float64 numbers") from None


def _sketch(weights: Weights, *, whole: bool) -> Sketch:
    import numpy as np

    if isinstance(weights, Iterator):
        raise UsageError("weights is an iterator, which can be read only once: give the model, or a function")
    given = weights() if callable(weights) and not _is_torch(weights, "Module") else weights
    # Whoever has a tensor has imported torch.
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext(), np.errstate(all="ignore"):
        sums: dict[tuple[Any, Any], _Sum] = {}
        for name, tensor in _named_tensors(given):
            if hasattr(tensor, "device_mesh"):
                part, split_over = _shard(tensor)
            else:
                part, split_over = _Part(tensor, *_whole(tensor.shape)), None
            device = None if isinstance(tensor, np.ndarray) else part.values.device
            key = (device, split_over if whole else None)
            if (running := sums.get(key)) is None:
                running = sums[key] = _Sum() if device is None else _TorchSum(device)
            running.add(name, part)

        # Reading a result waits for its device, so each device's results are added up there first.
        totals: dict[Any, Any] = {}
        for (_, split_over), running in sums.items():
            total = running.finish() if split_over is None else _add_ranks(running.finish(), *split_over)
            device = None if isinstance(total, np.ndarray) else total.device
            totals[device] = totals[device] + total if device in totals else total
        sketch = np.zeros(_SIZE)
        for total in totals.values():
            sketch += total.tolist()
        return sketch


# Finding the tensors.


def _is_torch(value: object, kind: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module if kind == "Module" else torch.Tensor)


def _named_tensors(given: object) -> list[tuple[str, Any]]:
    """Sorted by name, so that neither a mapping's order nor the rank changes the order of the work."""
    found = list(_walk("", given))
    if all(0 in tensor.shape for _, tensor in found):
        raise UsageError("weights has no numbers to sketch")
    short = [_without_wrappers(name) for name, _ in found]
    uses = Counter(short)
    named = {new if uses[new] == 1 else old: tensor for new, (old, tensor) in zip(short, found, strict=True)}
    if len(named) < len(found):
        raise UsageError("weights has two tensors of the same name")
    return sorted(named.items())


@lru_cache(_REMEMBERED)
def _without_wrappers(name: str) -> str:
    *path, last = name.split(".")
    return name if _WRAPPERS.isdisjoint(path) else ".".join([*(step for step in path if step not in _WRAPPERS), last])


def _walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    children: Iterable[tuple[Any, Any]]
    if _is_torch(value, "Tensor"):
        _check_tensor(value)
        if not value.is_complex():
            yield name, value
            return
        children = [("real", value.real), ("imag", value.imag)]
    elif _is_torch(value, "Module"):
        children = _parameters(value)
    elif isinstance(value, Mapping):
        if not all(isinstance(key, str | numbers.Integral | tuple) for key in value):
            raise UsageError("the names in weights must be strings or integers, which are the same in every launch")
        children = value.items()
    elif isinstance(value, str | bytes | bytearray):
        raise UsageError("weights holds text, and only numbers can be sketched")
    elif value is None:
        return
    elif hasattr(value, "__array__") or isinstance(value, numbers.Number):
        array = _as_array(value)
        if array.dtype.kind != "c":
            yield name, array
            return
        children = [("real", array.real), ("imag", array.imag)]
    elif isinstance(value, Iterable) and not isinstance(value, set | frozenset):
        items = list(value)
        if all(isinstance(item, numbers.Number) for item in items):
            yield from _walk(name, _as_array(items))
            return
        children = enumerate(items)
    else:
        raise UsageError(f"weights holds a {type(value).__name__}, which is not a torch module, a tensor or an array")
    for key, child in children:
        yield from _walk(f"{name}.{key}" if name else str(key), child)


def _as_array(value: Any) -> Any:
    import numpy as np

    array = np.asarray(value)
    if not np.can_cast(array.dtype, np.complex128, "same_kind"):
        held = "text" if array.dtype.kind in "SUT" else f"an array of {array.dtype.name}"
        raise UsageError(f"weights holds {held}, and only numbers can be sketched")
    return array


def _all_parameters(module: Any) -> list[tuple[str, Any]]:
    """A tied parameter comes once, under its first name."""
    shards = _shards_behind_copies(module)
    return [(name, shards.get(id(parameter), parameter)) for name, parameter in module.named_parameters()]


def _parameters(module: Any) -> list[tuple[str, Any]]:
    """A model that only generates may have no trainable one."""
    named = _all_parameters(module)
    return [(name, parameter) for name, parameter in named if parameter.requires_grad] or named


def _shards_behind_copies(module: Any) -> dict[int, Any]:
    """After a forward pass, FSDP2 leaves gathered and perhaps rounded copies in the place of some of its parameters.

    The sketch must not depend on whether the model has just generated. Resharding would be public, but on one rank
    alone it would hang the next forward pass, so this reads FSDP2's own state.
    """
    sharded_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if sharded_module is None or not sys.modules["torch"].distributed.is_initialized():
        return {}
    shards = {}
    for child in module.modules():
        if isinstance(child, sharded_module):
            state = child._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for held in (held for group in groups if group for held in group.fsdp_params):
                place = held._module_info
                shards[id(getattr(place.module, place.param_name))] = held.sharded_param
    return shards


def _check_tensor(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.is_meta or isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise UsageError("weights has a meta or uninitialized tensor, which holds no numbers: load the model first")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UsageError("weights has a sparse, nested or quantized tensor: give a function that makes it a plain one")
    if tensor.numel():
        emptied = not hasattr(tensor, "device_mesh") and not tensor.untyped_storage().nbytes()
    else:
        emptied = tensor.ndim == 1 and isinstance(tensor, torch.nn.Parameter)
    if emptied:
        raise UsageError(
            "weights has a parameter that was emptied, as ZeRO-3 and offloading do: give a function that returns this "
            "rank's partitions, or any vector that follows the weights, such as the log-probabilities of a fixed text"
        )


# Finding where this rank's numbers lie in the whole tensor.


class _Part(NamedTuple):
    values: Any
    shape: tuple[int, ...]
    """The whole tensor's."""
    spans: Sequence[range]
    """For each dimension, the indices in the whole tensor that `values` has."""


@lru_cache(_REMEMBERED)
def _whole(shape: tuple[int, ...]) -> tuple[tuple[int, ...], Sequence[range]]:
    return tuple(shape), tuple(map(range, shape))


def _shard(tensor: Any) -> tuple[_Part, tuple[Any, tuple[int, ...]] | None]:
    """This rank's part of a DTensor. If other ranks have the rest, also the mesh, and the axes along which they lie."""
    shape, mesh, values = tuple(tensor.shape), tensor.device_mesh, tensor.to_local()
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise UsageError("weights has a DTensor whose device mesh does not include this rank")
    if any(placement.is_partial() for placement in tensor.placements):
        raise UsageError("weights has a DTensor with a Partial placement: redistribute it first")
    if values.numel():
        _check_tensor(values)
    splits = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    spans = [range(size) for size in shape]
    pieces = [1] * len(shape)
    # A split factor is FSDP2's way to say that tensor parallelism has already cut this dimension into so many pieces.
    for axis, placement in sorted(splits, key=lambda split: getattr(split[1], "split_factor", 0)):
        dim = placement.dim
        if getattr(placement, "split_factor", pieces[dim]) != pieces[dim]:
            raise UsageError("weights has a DTensor with interleaved shards: redistribute it first")
        each = -(-len(spans[dim]) // mesh.size(axis))
        spans[dim] = spans[dim][each * coordinate[axis] : each * (coordinate[axis] + 1)]
        pieces[dim] *= mesh.size(axis)
    if values.numel() != math.prod(map(len, spans)):
        raise UsageError("weights has a DTensor whose shard is not of the size that its placements give")
    return _Part(values, shape, spans), (mesh, tuple(axis for axis, _ in splits)) if splits else None


def _add_ranks(total: Any, mesh: Any, axes: tuple[int, ...]) -> Any:
    """Adds only along the axes that split the tensors, so what is replicated along the others counts once."""
    if total.device.type != mesh.device_type:  # The parameters are offloaded.
        total = total.to(mesh.device_type)
    for axis in axes:
        sys.modules["torch"].distributed.all_reduce(total, group=mesh.get_group(axis))
    return total


# Seeing a tensor as a matrix.


def _blocks(part: _Part, limit: int) -> Iterator[tuple[Any, int, int]]:
    """Gives the part as rectangles of the whole tensor's matrix, each with its first row and column there."""
    values, shape, spans = part
    if len(shape) == 2 and 1 not in shape:
        yield values, spans[0].start, spans[1].start
        return
    size = math.prod(values.shape)
    if size > limit and not (values.flags.c_contiguous if hasattr(values, "flags") else values.is_contiguous()):
        # Reshaping would copy all of it at once.
        dim = next(dim for dim, span in enumerate(spans) if len(span) > 1)
        for half in slice(len(spans[dim]) // 2), slice(len(spans[dim]) // 2, None):
            narrowed = [*spans[:dim], spans[dim][half], *spans[dim + 1 :]]
            yield from _blocks(_Part(values[(*[slice(None)] * dim, half)], shape, narrowed), limit)
    elif len(shape) - shape.count(1) > 1:
        # The squarest matrix needs the fewest multipliers.
        cut = min(range(1, len(shape)), key=lambda cut: max(math.prod(shape[:cut]), math.prod(shape[cut:])))
        matrix = values.reshape(math.prod(values.shape[:cut]), -1)
        for local_rows, row in _runs(shape[:cut], spans[:cut]):
            for local_columns, column in _runs(shape[cut:], spans[cut:]):
                yield matrix[local_rows, local_columns], row, column
    else:
        # As a single row, a vector would reach only 16 of the sketch's dimensions. So it is folded into a square.
        width = 1 << (math.prod(shape).bit_length() // 2)
        start, done = sum(span.start for span in spans), 0
        while done < size:
            row, column = divmod(start + done, width)
            columns = min(width - column, size - done)
            count = columns * ((size - done) // width if columns == width else 1)
            run = values if count == size else values.reshape(-1)[done : done + count]
            yield run.reshape(-1, columns), row, column
            done += count


def _runs(shape: tuple[int, ...], spans: Sequence[range]) -> Iterator[tuple[slice, int]]:
    """Flattens dimensions. Gives each unbroken run as a slice of this part, and its first index in the whole tensor."""
    runs = [range(1)]
    for size, span in zip(shape, spans, strict=True):
        if len(span) == size:
            runs = [range(run.start * size, run.stop * size) for run in runs]
        else:
            runs = [range(index * size + span.start, index * size + span.stop) for run in runs for index in run]
    for number, run in enumerate(runs):
        yield slice(number * len(run), (number + 1) * len(run)), run.start


def _cuts(start: int, count: int, most: int) -> Iterator[tuple[slice, int, int]]:
    """Cuts rows or columns so that none crosses a tile. Gives each slice, its tile, and where it begins in the tile."""
    done = 0
    while done < count:
        tile, within = divmod(start + done, _TILE)
        length = min(count - done, _TILE - within, most)
        yield slice(done, done + length), tile, within
        done += length


# Projecting.


def _multiplier(bits: Any) -> Any:
    """Turns 16 random bits into a sign times 0.75 to 1.25. With signs alone, equal changes could cancel exactly."""
    return (1 - 2 * (bits & 1)) * (0.75 + (bits >> 1) / 65536)


@cache
def _table() -> NDArray[np.float32]:
    """It comes from a hash, because no library promises to keep the numbers of its random generator."""
    import numpy as np

    bits = np.frombuffer(hashlib.shake_128(b"prefix-ledger sketch 1").digest(2 * _TILE * _SIDE * 2), "<u2")
    # Each is exact in float32, which halves what is sent to a device. A row's length is about 1.
    return np.asarray(_multiplier(bits.astype(np.int64)) / 4, np.float32).reshape(2 * _TILE, _SIDE)


class _Piece(NamedTuple):
    where: tuple[slice, slice] | None
    """In its block, unless it is all of it."""
    shape: tuple[int, int]
    row: int
    """The table's row that multiplies the piece's first row. The next ones follow it."""
    column: int
    scale: float
    batch: int
    """How many of its shape can be projected at once."""


@lru_cache(_REMEMBERED)
def _pieces(name: str, shape: tuple[int, int], first_row: int, first_column: int, limit: int) -> tuple[_Piece, ...]:
    """Cuts a block into pieces that each lie in one tile. The name and the tile choose their multipliers."""
    pieces = []
    for columns, tile_column, column in _cuts(first_column, shape[1], _TILE):
        width = columns.stop - columns.start
        for rows, tile_row, row in _cuts(first_row, shape[0], limit // width):
            seed = hashlib.sha256(f"{tile_row} {tile_column} {name}".encode(errors="surrogatepass")).digest()
            down, across, bits = struct.unpack_from("<3H", seed)
            height = rows.stop - rows.start
            where = None if (height, width) == shape else (rows, columns)
            # A thin piece's multipliers take more room than it does.
            batch = limit // (height * width + 2 * _SIDE * (height + width))
            starts = down % _TILE + row, across % _TILE + column
            pieces.append(_Piece(where, (height, width), *starts, _multiplier(bits), batch))
    return tuple(pieces)


class _Sum:
    """A running sketch of NumPy arrays.

    Pieces of one shape wait to be projected together, because starting a GPU's work on a small tensor takes longer
    than the work does.
    """

    def __init__(self) -> None:
        import numpy as np

        self._limit = _CPU_BATCH
        self._table: Any = self._widen([self._send(_table())])[0]
        self._total: Any = self._send(np.zeros(_SIZE))
        self._waiting: dict[tuple[Any, ...], list[tuple[Any, _Piece]]] = {}

    def add(self, name: str, part: _Part) -> None:
        if not all(part.spans):
            return
        if not name and len(part.shape) == 1 and part.shape[0] <= _SIZE:
            # A bare vector that fits is its own sketch. So a sketch of a sketch is the same sketch.
            self._total[part.spans[0].start : part.spans[0].stop] += self._widen([part.values])[0]
            return
        for block, row, column in _blocks(part, self._limit):
            for piece in _pieces(name, block.shape, row, column, self._limit):
                key = (piece.shape, block.dtype)
                waiting = self._waiting.setdefault(key, [])
                waiting.append((block[piece.where] if piece.where else block, piece))
                if len(waiting) >= piece.batch:
                    self._project(self._waiting.pop(key))

    def finish(self) -> Any:
        # The fullest go first, so that the device has work while the rest is being prepared.
        for key in sorted(self._waiting, key=lambda key: -math.prod(key[0]) * len(self._waiting[key])):
            self._project(self._waiting.pop(key))
        return self._total

    def _project(self, waiting: list[tuple[Any, _Piece]]) -> None:
        values, pieces = zip(*waiting, strict=True)
        _, (height, width), row, column, scale, _ = pieces[0]
        if len(pieces) == 1:
            left, right = self._table[row : row + height], self._table[column : column + width]
            self._total += (left.T @ self._widen(values)[0] @ right).reshape(_SIZE) * scale
            return
        widened = self._widen(values)
        _, _, rows, columns, scales, _ = zip(*pieces, strict=True)
        rows, columns = self._send([rows, columns])
        left, right = self._windows(height)[rows], self._windows(width)[columns]
        projected = (left @ widened @ right.swapaxes(1, 2)).reshape(-1, _SIZE)
        self._total += self._send(scales) @ projected

    def _windows(self, count: int) -> Any:
        """A view whose item `n` is the transpose of the `count` rows of the table that begin at `n`."""
        import numpy as np

        return np.lib.stride_tricks.sliding_window_view(self._table, count, axis=0)

    def _widen(self, values: Sequence[Any]) -> Any:
        """Stacks them in float64. In float32, the rounding of the sum would be as large as a step of training."""
        import numpy as np

        return np.array(values, np.float64)

    def _send(self, array: Any) -> Any:
        import numpy as np

        return np.asarray(array)


class _TorchSum(_Sum):
    """A running sketch of tensors on one device. Nothing here waits for the device."""

    def __init__(self, device: Any) -> None:
        self._torch = sys.modules["torch"]
        # Apple's GPUs have no float64, and share their memory with the CPU.
        self._device = self._torch.device("cpu") if device.type == "mps" else device
        super().__init__()
        self._limit = _CPU_BATCH if self._device.type == "cpu" else _DEVICE_BATCH

    def _windows(self, count: int) -> Any:
        return self._table.unfold(0, count, 1)

    def _widen(self, values: Sequence[Any]) -> Any:
        stacked = values[0][None] if len(values) == 1 else self._torch.stack(values)
        return stacked.to(self._device).double()

    def _send(self, array: Any) -> Any:
        return self._torch.from_numpy(super()._send(array)).to(self._device, non_blocking=True)
