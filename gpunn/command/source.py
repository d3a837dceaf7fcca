"""An input file's bytes: which format they are in, and what to say if they cannot be read."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, TextIO

import pyarrow as pa

from gpunn.command.messages import listed

# A format is known by a file's first bytes, since its name may end in anything.
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_ZIP = rb"PK(\x03\x04|\x05\x06)"
_FORMATS = {
    rb"PAR1\x15": "parquet",
    _ZIP + rb"|\xd0\xcf\x11\xe0": "workbook",
    rb'(\xef\xbb\xbf)?((//|```)[^\n]*\n)?\s*\{\s*["}]': "json",  # a comment is then named as the fault
}
_UNREAD_FORMATS = {
    rb'.{8}\{"': "a model. Give the table in its place",
    rb"(\xef\xbb\xbf)?\s*\[\s*[\[{]": "one JSON array. Save it as JSON lines, with an object on each line",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!(?i:doctype)|(?i:html|table))": "a web page or XML",
    rb"ARROW1": "an Arrow (Feather) file",
    rb"SQLite format": "an SQLite database",
    rb"%PDF-": "a PDF document",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar": "an archive other than zip. Unpack it",
}
_OTHER_ENCODINGS = {rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32", rb"\xff\xfe|\xfe\xff": "utf-16"}
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1a]")
_WORKBOOK_PARTS = {"[Content_Types].xml", "xl/workbook.xml", "META-INF/manifest.xml"}
_FAULTS = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, pa.ArrowException)


def _look_up(signatures: dict[bytes, Any], start: bytes) -> Any:
    return next((value for mark, value in signatures.items() if re.match(mark, start, re.DOTALL)), None)


@contextlib.contextmanager
def open_source(path: str, encoding: str | None) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(open(path, "rb"))
        if not file.seekable():  # a pipe. Its copy has no name, so nothing is left if the command is killed.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield Source(path, file.fileno(), encoding)


class Source:
    """The decompressed bytes of a file. They can be read many times, by one reader at a time."""

    def __init__(self, path: str, descriptor: int, encoding: str | None) -> None:
        self.path, self._descriptor, self._encoding = path, descriptor, encoding
        self._decompress: Any = contextlib.nullcontext
        start = self._start()
        self._decompress = self._only_member if re.match(_ZIP, start) else _look_up(_COMPRESSIONS, start)
        self._decompress = self._decompress or contextlib.nullcontext
        start = self._start()
        self.format: str = _look_up(_FORMATS, start) or "text"
        if self.format == "text" and encoding is not None:
            with self.text() as text:
                start = text.read(512).encode(errors="replace")
            self.format = _look_up(_FORMATS, start) or "text"
        if self.format == "text":
            self._check_is_text(start)

    def _start(self) -> bytes:
        with self.binary() as file:
            return file.read(512)

    def _check_is_text(self, start: bytes) -> None:
        if encoding := _look_up(_OTHER_ENCODINGS, start):
            raise ValueError(f"{self.path} is {encoding.upper()} text. Pass --encoding {encoding}.")
        what = _look_up(_UNREAD_FORMATS, start)
        if what is None and 20 * len(_CONTROL_BYTE.findall(start)) > len(start) + 20:
            what = "binary data, or text in an encoding such as utf-16-le that --encoding must name"
        if what:
            raise ValueError(
                f"{self.path} is {what}. gpunn reads CSV, TSV, Parquet, JSON lines and workbooks."
            )

    def _only_member(self, file: IO[bytes]) -> IO[bytes]:
        """The file inside a zip archive. A workbook is a zip archive too, and is given whole."""
        archive = zipfile.ZipFile(file)
        if _WORKBOOK_PARTS.intersection(archive.namelist()):
            file.seek(0)
            return file
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(__MACOSX/|\.[^./])", name)]
        if len(names) != 1:
            raise ValueError(
                f"{self.path} holds {listed(names) or 'no file'}. Unpack it, and name one table."
            )
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # it has a password, or a compression that Python lacks
            raise ValueError(f"{self.path} cannot be unzipped: {error}. Unpack it first.") from None

    @contextlib.contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with explaining_faults(self.path), open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            with self._decompress(file) as content:
                yield content

    @contextlib.contextmanager
    def text(self) -> Iterator[TextIO]:
        encoding = self._encoding or "utf-8"
        with self.binary() as file:
            try:
                text = io.TextIOWrapper(file, re.sub(r"(?i)^utf[-_]?8$", "utf-8-sig", encoding), newline="")
            except LookupError:
                raise ValueError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
            try:
                yield text
            except UnicodeError:
                raise ValueError(
                    f"{self.path} is not {encoding.upper()} text. Name its encoding with --encoding: "
                    "a spreadsheet on Windows often saves cp1252."
                ) from None


@contextlib.contextmanager
def explaining_faults(path: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        if isinstance(error, MemoryError) or getattr(error, "filename", None):
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(f"{path} cannot be read, and may be damaged or cut short: {cause:.200}.") from None
