"""Letters set aside on disk, so that a slow reader holds neither memory nor the queue."""

import marshal
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from leveret.broker.message import Message
from leveret.errors import LeveretError
from leveret.ops.dead.letter import Letter


class Spool:
    """A sized iterable of letters. Its file has no name, and goes when the spool is dropped."""

    def __init__(self, letters: Iterable[Letter] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0
        weakref.finalize(self, _close, self._file)
        for letter in letters:
            self.add(letter)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Letter]:
        return (letter for letter, _ in self.labelled())

    def add(self, letter: Letter, label: str = "") -> None:
        message = letter.message
        record = marshal.dumps((label, letter.twin, message.exchange, message.key, message.raw, message.body))
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(len(record).to_bytes(4) + record)
            self._file.flush()
        except OSError as error:
            raise LeveretError(f"cannot write to {tempfile.gettempdir()} ({error.strerror}): set TMPDIR") from None
        self._count += 1

    def labelled(self) -> Iterator[tuple[Letter, str]]:
        position = 0
        for _ in range(self._count):
            self._file.seek(position)
            size = int.from_bytes(self._file.read(4))
            label, twin, *parts = marshal.loads(self._file.read(size))
            position += 4 + size
            yield Letter(Message(*parts), twin), label


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # what could not be written is no longer wanted
        file.close()
