"""Writing files so that a crash never leaves half of one."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_DESCRIPTORS = Path("/proc/self/fd")


@contextlib.contextmanager
def replacing(path: str | os.PathLike, mode: str = "wb", **options: Any) -> Iterator[IO]:
    """Open a file that takes the place of `path` once it is whole and on the disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a terminal cannot be replaced
        with open(path, mode, **options) as file:
            yield file
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        nameless = _open_nameless(target.parent)
        with open(draft if nameless is None else nameless, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                os.link(_DESCRIPTORS / str(nameless), draft, follow_symlinks=True)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    """A file that vanishes even if the process is killed. Only Linux has them, and not on every disk."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None
