"""Hashes values into the keys under which results and cached files are stored."""

import hashlib
import json
from typing import Any

ABSENT = "absent"  # is stored in place of the digest of a file that does not exist


def digest(*parts: Any) -> str:
    """Returns a hash of JSON values, as 16 hex digits. It is the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def differing_files(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """Returns the names of the files that have other digests on the two sides, or exist on only one."""
    return [file for file in ours | theirs if ours.get(file, ABSENT) != theirs.get(file, ABSENT)]
