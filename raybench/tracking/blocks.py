"""A journal as the tags of one run, from which a report can be made without the results folder.

As an artifact it would be lost to anyone who has the database alone, or no key to the artifact store. And reading the
trials' own runs back, curve by curve, would take minutes where this takes a second.
"""

import base64
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping

BLOCK = 2**18  # bytes of the journal. Only the last block changes, as the journal grows
COPIED, CHECKSUM = "raybench.copied", "raybench.checksum"  # the bytes that the blocks hold, and their CRC-32
_PIECE = 3600  # compressed bytes in a tag, which come to under the 5,000 characters that every store takes
_NAME = re.compile(r"raybench\.block\.(\d+)\.\d+")


def encode(number: int, block: bytes) -> dict[str, str]:
    packed = zlib.compress(block)
    return {
        f"raybench.block.{number:06}.{start // _PIECE:02}": base64.b64encode(packed[start : start + _PIECE]).decode()
        for start in range(0, len(packed), _PIECE)
    }


def decode(tags: Mapping[str, str]) -> bytes:
    """The journal, as far as it is whole."""
    packed: dict[int, bytes] = defaultdict(bytes)
    for name in sorted(tags):
        if match := _NAME.fullmatch(name):
            packed[int(match[1])] += base64.b64decode(tags[name])
    blocks: list[bytes] = []
    while len(blocks) in packed and (not blocks or len(blocks[-1]) == BLOCK):
        # This ignores what follows the stream: a piece left from a version of the block that packed less well.
        blocks.append(zlib.decompressobj().decompress(packed[len(blocks)], BLOCK))
    return b"".join(blocks)[: int(tags[COPIED]) if COPIED in tags else None]  # the rest is of a longer copy
