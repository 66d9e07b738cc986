"""The folders of `save_checkpoint`: which are complete, which are intact, and which are kept.

torch writes `.metadata` last, by renaming. The checksums follow in the same way, so a folder that has either
file is complete, and one that has only one of them was damaged later, or is of format 1.
"""

import io
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from schuss._distributed.collectives import Axis, is_distributed

_METADATA = ".metadata"
_CHECKSUMS = "checksums.json"

T = TypeVar("T")


@contextmanager
def new_save(folder: Path, keep: int) -> Iterator[Path]:
    """A new subfolder to write to. It then gets its checksums, or is removed if anything fails."""
    number = _first_rank_says(lambda: max(_saves(folder), default=0) + 1)
    path = folder / f"save-{number:06d}"
    try:
        yield path
        names = _first_rank_says(lambda: sorted(file.name for file in path.iterdir()))
        checksums = _shared_out(names, lambda name: _checksum(path / name))
        _first_rank_says(lambda: _write_checksums(path, checksums))
    except (CheckpointException, OSError):  # raised on all ranks, once none of them is writing
        _first_rank_says(lambda: _remove(path, ignore_errors=True))
        raise
    except BaseException:
        if not is_distributed() or dist.get_rank() == 0:
            _remove(path, ignore_errors=True)
        raise
    _first_rank_says(lambda: _prune(folder, keep))


def newest_save(folder: Path) -> Path | None:
    """The last complete save in `folder`, or `folder` if it is one. All ranks raise if it is damaged."""
    saves = _first_rank_says(lambda: _complete_saves(folder))
    if not saves:
        return None
    path = saves[-1]
    if damage := _damage(path):
        older = _first_rank_says(lambda: _saves_before(path))
        intact = next((other for other in reversed(older) if not _damage(other)), None)
        fix = f"The last intact save is {intact}: pass that path." if intact else "No earlier save is intact."
        raise ValueError(f"{path} is damaged: {damage}. Nothing was loaded. {fix}")
    return path


def read_metadata(path: Path) -> Metadata:
    """Of a save that `newest_save` has found intact."""
    try:
        return FileSystemReader(path).read_metadata()
    except OSError:
        raise
    except Exception as error:  # a pickle of classes that have changed can raise anything
        raise ValueError(
            f"{path} is intact, but torch {torch.__version__} cannot read its {_METADATA} ({error!r}). "
            "Nothing was loaded. Use the version of torch that saved it, or a newer one."
        ) from error


def _saves(folder: Path) -> dict[int, Path]:
    found = ((re.fullmatch(r"save-(\d+)", path.name), path) for path in folder.glob("save-*/"))
    return dict(sorted((int(number[1]), path) for number, path in found if number))


def _is_complete(path: Path) -> bool:
    return (path / _METADATA).is_file() or (path / _CHECKSUMS).is_file()


def _complete_saves(folder: Path) -> list[Path]:
    return list(filter(_is_complete, (folder, *_saves(folder).values())))


def _saves_before(path: Path) -> list[Path]:
    saves = _complete_saves(path.parent)
    return saves[: saves.index(path)] if path in saves else []


def _prune(folder: Path, keep: int) -> None:
    kept = _complete_saves(folder)[-keep:]
    for path in _saves(folder).values():
        if path not in kept:
            _remove(path)


def _remove(path: Path, *, ignore_errors: bool = False) -> None:
    """First what marks it as complete: when one rank dies, the launcher kills the others too."""
    with suppress(OSError) if ignore_errors else nullcontext():
        (path / _CHECKSUMS).unlink(missing_ok=True)
        (path / _METADATA).unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=ignore_errors)


def _checksum(file: Path) -> str:
    crc = 0
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return f"{stream.tell()} bytes with CRC-32 {crc:08x}"


def _write_checksums(path: Path, checksums: dict[str, str]) -> None:
    draft = path / f"{_CHECKSUMS}.tmp"
    with draft.open("w", encoding="utf-8") as stream:
        json.dump(checksums, stream, indent=2)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path / _CHECKSUMS)


def _damage(path: Path) -> str | None:
    """What is wrong with a save. The ranks share the reading, and all get the same answer."""
    try:
        expected = _first_rank_says(lambda: _read_checksums(path))
        if expected is None:
            records = _first_rank_says(lambda: _records(path))
            found = _shared_out(list(records), lambda name: _has_intact_records(path / name, records[name]))
            return next((f"{name} fails a checksum" for name, intact in found.items() if not intact), None)
        actual = _shared_out(list(expected), lambda name: _checksum(path / name))
    except OSError as error:
        return str(error)
    wrong = (name for name in expected if actual[name] != expected[name])
    return next((f"{name} has {actual[name]}, but was saved as {expected[name]}" for name in wrong), None)


def _read_checksums(path: Path) -> dict[str, str] | None:
    if not (path / _CHECKSUMS).exists():
        return None
    try:
        checksums = json.loads((path / _CHECKSUMS).read_bytes())
    except ValueError:
        checksums = None
    if not isinstance(checksums, dict) or _METADATA not in checksums:
        raise OSError(f"{_CHECKSUMS} cannot be read")
    return checksums


def _records(path: Path) -> dict[str, list[tuple[int, int]]]:
    """The offset and length of each record of each file."""
    files: dict[str, list[tuple[int, int]]] = {}
    try:
        for record in FileSystemReader(path).read_metadata().storage_data.values():
            files.setdefault(record.relative_path, []).append((record.offset, record.length))
    except Exception as error:  # a damaged pickle can raise anything
        raise OSError(f"{_METADATA} cannot be read ({error!r}), unless a newer torch wrote it") from None
    return files


def _has_intact_records(file: Path, records: Sequence[tuple[int, int]]) -> bool:
    """Format 1 has no checksums of ours. But each record is a zip archive, whose own torch ignores."""
    with file.open("rb") as stream:
        for offset, length in records:
            stream.seek(offset)
            try:
                with zipfile.ZipFile(io.BytesIO(stream.read(length))) as archive:
                    # torch.serialization.set_crc32_options(False) leaves zeros.
                    if any(member.CRC for member in archive.infolist()) and archive.testzip():
                        return False
            except Exception:  # as can a damaged archive
                return False
    return True


def _shared_out(names: list[str], work: Callable[[str], T]) -> dict[str, T]:
    """Each rank does a share of the work, and all get every result, or the same OSError."""
    if not is_distributed():
        return {name: work(name) for name in names}
    axis = Axis()
    own = _or_error(lambda: {name: work(name) for name in names[axis.rank :: axis.size]})
    return {name: result for share in axis.exchange(own) for name, result in _unless_error(share).items()}


def _first_rank_says(find: Callable[[], T]) -> T:
    """One rank looks at the folder, since another could see it a moment later, and changed."""
    if not is_distributed():
        return find()
    answer = [_or_error(find) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(answer)
    result: T = _unless_error(answer[0])
    return result


def _or_error(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except OSError as error:
        return error


def _unless_error(answer: Any) -> Any:
    if isinstance(answer, OSError):
        raise answer
    return answer
