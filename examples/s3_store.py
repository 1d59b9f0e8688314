"""Try a bucket before giving it to a job: write a pack, read it back, delete it. No database is needed.

python examples/s3_store.py s3://my-bucket/prefixes
"""

import sys
import uuid
from array import array

from prefix_ledger.core.errors import LedgerError, PayloadError
from prefix_ledger.stores.folder import MARK, RunFolder
from prefix_ledger.stores.pack import Writer
from prefix_ledger.stores.payload import Payload, Span, decode_payload, encode_payload
from prefix_ledger.stores.registry import open_store


def main(url):
    run = f"trial-{uuid.uuid4().hex}"
    folder = RunFolder(open_store(url, run))
    folder.claim(run, may_mark=True, must_hold_data=False)
    if folder.store.put(MARK, b"another run"):
        sys.exit("This server overwrote an object that it was told to leave: it lacks conditional writes.")

    chunk = Payload(0, array("I", range(256)), array("d", [-0.5] * 256), [Span(0, 256, weight_version=1)], {})
    keys = folder.write("chunk", Writer(launch=1, shard="w0", incarnation=1), [encode_payload(chunk)] * 1000)
    print(f"Wrote {len(keys)} chunks in one pack, such as {keys[0]}")

    for key, data in folder.read(keys).items():
        if isinstance(data, PayloadError):
            raise data
        if decode_payload(data) != chunk:
            sys.exit(f"{key} came back changed")
    print("Read them back unchanged")

    if kept := folder.delete_packs([found.name for found in folder.objects()]) or folder.store.delete([MARK]):
        sys.exit(f"Could not delete {kept}")
    print(f"Deleted them. A run can use store={url!r}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except LedgerError as error:
        sys.exit(str(error))
