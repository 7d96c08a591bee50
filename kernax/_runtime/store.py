"""Compiled programs on disk, so that only the first process to need one waits for the compiler.

The store is only ever a short cut: whatever goes wrong with it, the program is compiled afresh.
"""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from kernax._runtime.files import replacing

# A program takes 0.1 to 2 MB. Past this, those unused for longest are deleted.
MOST_BYTES = 512 * 2**20
CHECKSUM_BYTES = 32


def folder() -> Path | None:
    """Where the programs are kept, or None if `KERNAX_CACHE` is "off"."""
    if not (choice := os.environ.get("KERNAX_CACHE")):
        import platformdirs  # here, so that a checkout that names its folder runs without it

        choice = platformdirs.user_cache_dir("kernax")
    return None if choice == "off" else Path(choice).expanduser() / "kernax-programs"


def read(key: str) -> bytes | None:
    """What was written under `key`, if it is there and whole."""
    with contextlib.suppress(OSError):
        if (place := folder()) and _is_private(place):
            entry = (place / key).read_bytes()
            checksum, content = entry[:CHECKSUM_BYTES], entry[CHECKSUM_BYTES:]
            if checksum == _checksum(key, content):
                with contextlib.suppress(OSError):  # a read-only store is still of use
                    os.utime(place / key)
                return content
    return None


def write(key: str, content: bytes) -> None:
    """Add or replace an entry in one step, so that other processes never see half of it."""
    with contextlib.suppress(OSError):
        if place := folder():
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_private(place):
                _make_room(place, len(content))
                with replacing(place / key) as file:
                    file.write(_checksum(key, content) + content)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(place: Path) -> bool:
    """Programs are machine code, so nobody else may be able to put one there."""
    if os.name == "nt":  # its permissions are not in the mode, and a user's cache is private by default
        return True
    status = place.stat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _make_room(place: Path, needed: int) -> None:
    entries = []
    for entry in os.scandir(place):
        with contextlib.suppress(FileNotFoundError):  # another process may be making room too
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        needed += size
        if needed > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
