"""Input past a limit is refused by a process that the kernel holds to little memory and processor time."""

import bz2
import gzip
import json
import lzma
import struct
import sys
import zlib

import pytest

from prefix_ledger.audit.admin import export_format
from prefix_ledger.stores.pack import encode_pack
from tests.support.commands import Commands
from tests.support.journals import journal_on
from tests.support.processes import PROGRAM, run
from tests.support.recorded_runs import crashed_run, exported, rewrite

MIB = 2**20
CPU_SECONDS = 20  # most take one or two, and that is the interpreter's start
DEEP = "[" * 1_000_000
OPENING = b'{"format":"prefix-ledger-export/1","data":"'


def capped(mebibytes, *command, **options):
    limits = f'ulimit -d {mebibytes * 1024} && ulimit -t {CPU_SECONDS} && exec "$@"'
    done = run("sh", "-c", limits, "sh", *command, env={"OPENBLAS_NUM_THREADS": 1}, **options)
    assert done.returncode >= 0 and "Traceback" not in done.stderr, done.stderr[-2000:]
    return done


def with_hole(path, size, head=b"", tail=b""):
    """It reads as NULs, and takes no room."""
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
        file.seek(size)
        file.write(tail)
    return path


def test_the_cap_bites():
    script = f"try: bytearray({300 * MIB})\nexcept MemoryError: print('refused')"
    assert capped(256, sys.executable, "-c", script).stdout == "refused\n"


def test_commands(url, tmp_path):
    start = json.dumps(Commands().start())
    causes = {
        DEEP: "recursion limit",
        '{"a":' * 1_000_000: "recursion limit",
        f'{start[:-1]}, "meta": {{"a": {"[" * 33}{"]" * 33}}}}}': "32 levels",
        f"[{'[],' * 15_000_000}[]]": "1,000,000 items",
        f'{start[:-1]}, "keep": {"9" * 10_000_000}}}': "out of range",
    }
    file = with_hole(tmp_path / "commands", 1024 * MIB, head=b"text", tail="\n".join(["", *causes, start]).encode())
    done = capped(800, PROGRAM, "apply", file, "--url", url)
    *refused, last = map(json.loads, done.stdout.splitlines())
    for answer, cause in zip(refused, ["256 MiB", *causes.values()], strict=True):
        assert cause in answer["message"]
    assert (done.returncode, last["ok"]) == (2, True)


READ_EACH = """
import sys
from pathlib import Path
from prefix_ledger.core.errors import LedgerError
{imports}
for path in map(Path, sys.argv[1:]):
    try:
        print({reading})
    except LedgerError as error:
        print(error)
"""


def assert_refused(mebibytes, folder, causes, imports, reading):
    """One process reads all the files, which spares the interpreter's start."""
    script = READ_EACH.format(imports=imports, reading=reading)
    done = capped(mebibytes, sys.executable, "-c", script, *(folder / name for name in causes))
    for message, cause in zip(done.stdout.splitlines(), causes.values(), strict=True):
        assert cause in message


def test_prompts(tmp_path):
    with_hole(tmp_path / "long.txt", 4096 * MIB, head=b"text")
    (tmp_path / "deep.jsonl").write_text(f'{{"prompt": "a"}}\n{{"prompt": {DEEP}')
    (tmp_path / "deep.json").write_text(DEEP)
    (tmp_path / "number.jsonl").write_text(f'{{"prompt": "a", "id": {"9" * 10_000_000}}}')
    (tmp_path / "wide.jsonl").write_text(f'{{"messages": [{"[]," * 20_000_000}[]]}}')
    for name, filling in {"zeros": b"\0", "blank": b"\n", "rows": b"a\n"}.items():
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress(filling * MIB) * 4096)
    (tmp_path / "quote.csv").write_text('prompt\n"' + ("a" * 1023 + "\n") * 70_000)
    (tmp_path / "blank.txt").write_text("a" + "\n" * 50 * MIB)
    causes = {
        **dict.fromkeys(["zeros.txt.gz", "blank.txt.gz", "rows.txt.gz"], "unpacks to over 300 times its size"),
        "quote.csv": "line 2: ",
        "blank.txt": "blank lines",
        "long.txt": "line 1: it is longer than",
        "deep.jsonl": "line 2: its JSON is nested too deeply",
        "deep.json": "line 1: its JSON is nested too deeply",
        "number.jsonl": "a number that is too long",
        "wide.jsonl": "line 1: it has more values",
        "": "Is a directory",
    }
    imports = "from prefix_ledger.jobs.generate.prompts.files import read_rows"
    assert_refused(320, tmp_path, causes, imports, "sum(1 for _ in read_rows(path, ['prompt'], None, print))")


def test_payloads_and_packs_whose_headers_lie(tmp_path):
    def summed(body):
        return body + struct.pack("<I", zlib.crc32(body))

    def payload(flags=0, arrays=0, tokens=0, spans=0, rest=b""):
        return encode_pack([summed(struct.pack("<4sBBHQII", b"PLTK", 1, flags, arrays, 0, tokens, spans) + rest)])

    def pack(members, index=b""):
        return summed(struct.pack("<4sIII", b"PLPK", 1, members, zlib.crc32(index))) + index

    most, wrong_size = 2**32 - 1, "size is not what its header says"
    lies = [
        (payload(tokens=most), wrong_size),
        (payload(spans=most), wrong_size),
        (payload(flags=1, rest=struct.pack("<QIH", 0, most, 0)), wrong_size),
        (payload(arrays=1, tokens=1, rest=bytes(12) + struct.pack("<H2sB7I", 0, b"f8", 7, *[most] * 7)), wrong_size),
        (payload(arrays=1, rest=struct.pack("<H2sB7I", 0, b"f8", 7, *[most] * 7)), "impossible shape"),
        (pack(most), "claims more"),
        (pack(65_536), "ends inside its index"),
        (pack(1, struct.pack("<QI", 2**61, 0)), "cut short"),
    ]
    causes = {f"run/.packs/c-1-1-{number:016x}-w0": cause for number, (_, cause) in enumerate(lies)}
    (tmp_path / "run/.packs").mkdir(parents=True)
    for name, (data, _) in zip(causes, lies, strict=True):
        (tmp_path / name).write_bytes(data)
    imports = "from prefix_ledger.stores import chains, registry, run_folder"
    store = "run_folder.RunFolder(registry.open_store(path.parents[2], 'run'))"
    assert_refused(256, tmp_path, causes, imports, f"chains.decoded(key := path.name + '#0', {store}.read([key]))")


def test_exports(url, tmp_path):
    with journal_on(url) as journal:
        crashed_run(journal)
    sound = exported(url, tmp_path / "sound").read_bytes()
    first = sound[: sound.index(b"\n") + 1]

    def bomb(name, compress, head, filling, mebibytes, tail=b""):
        """Compressed streams may follow one another, so one small one can be repeated."""
        piece = compress(filling * (MIB // len(filling)))
        (tmp_path / name).write_bytes(compress(head) + piece * mebibytes + compress(tail))

    def altered(name, data):
        (tmp_path / name).write_bytes(sound)
        rewrite(tmp_path / name, lambda lines: lines[1].update(data=data))

    bomb("zeros.gz", gzip.compress, b"", b"\0", 4096)
    bomb("lists.gz", gzip.compress, b"[", b"[],", 4096)
    bomb("text.bz2", bz2.compress, first + OPENING, b"a", 65_536)
    bomb("text.xz", lzma.compress, first + OPENING, b"a", 4096)
    bomb("blank.gz", gzip.compress, first, b"\n", 4096)
    bomb("endless.gz", gzip.compress, first + OPENING, b"a" * 1023 + b",", 4096)
    bomb("unhashed.gz", gzip.compress, first + OPENING, b"a" * 1023 + b",", 300, b"\n")
    block = bytes.fromhex("0200210128000000")  # an xz block's header that asks for a dictionary of 4 GiB
    xz = lzma.compress(sound, preset=0)
    (tmp_path / "dictionary.xz").write_bytes(xz[:12] + block + struct.pack("<I", zlib.crc32(block)) + xz[24:])
    altered("deep", DEEP)
    altered("wide", f"[{'[],' * 10_000_000}[]]")
    causes = {
        **dict.fromkeys(["zeros.gz", "lists.gz"], "is not an export"),
        **dict.fromkeys(["text.bz2", "text.xz", "endless.gz"], "is longer than any event"),
        **dict.fromkeys(["blank.gz", "unhashed.gz"], "does not match its hash"),
        "dictionary.xz": "cannot be read",
        "deep": "does not hold a command",
        "wide": "has more values than any event",
    }
    assert_refused(320, tmp_path, causes, "from prefix_ledger.audit import replay", "len(list(replay(file=path)))")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_an_exports_sound_lines_may_be_long(url, tmp_path, monkeypatch, suffix):
    with journal_on(url) as journal:
        crashed_run(journal)
    history = export_format.FileHistory(exported(url, tmp_path / f"run.jsonl{suffix}"))
    events = list(history.events())
    for size in range(200, 700, 7):
        monkeypatch.setattr(export_format, "_PIECE_BYTES", size)
        assert list(history.events()) == events
