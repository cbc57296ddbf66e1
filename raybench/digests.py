"""Names for values, under which results and cached files are stored."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """A short name for JSON values, the same in every process and release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
