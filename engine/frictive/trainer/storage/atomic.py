"""Files that a kill or a full disk cannot leave half written."""

import uuid
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}")  # runs that share a cache may write the same path
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
