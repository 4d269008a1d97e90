"""Files that we cannot read, by their first bytes, so that a message can say what they are."""

import os
from typing import NoReturn

from shmbridge.errors import InputError
from shmbridge.formats.opening import COMPRESSIONS, split_name
from shmbridge.formats.reader import OPTIONS, ZIP, FileReader, InputFile

_COMPRESSED = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"(\xb5/\xfd": ".zst", b"\xfd7zXZ": ".xz", ZIP: ".zip"}
_KINDS = {
    (b"7z\xbc\xaf", b"Rar!"): "a 7z or RAR archive; unpack it",
    (b"%PDF",): "a PDF document",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"): "an image; load it in Python, and pass the array",
    (b"SQLite format",): "an SQLite database; export a table as CSV or Parquet",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a Python pickle, which could run code; save it as .npy",
    (b"\x0e\x03\x13\x01",): "an HDF4 file; convert it to NetCDF or HDF5",
    (b"GRIB",): "a GRIB file; convert it to NetCDF",
    (b"SIMPLE  =",): "a FITS file; load it with astropy, and pass the array",
    (b"ORC\n", b"ORC\x11", b"Obj\x01"): "an ORC or Avro table; convert it to Parquet",
    (b"<stata_dta>", b"$FL2", b"$FL3"): "a Stata or SPSS table; export it as CSV",
    (b"RDX", b"X\n\0"): "R's own data; write it as CSV or Parquet",
    (b"SR\0\4", b"SR\0\6"): "an IDL save file; load it with scipy.io.readsav, and pass the array",
    (b"RIFF", b"RIFX", b"RF64"): "sound, video or an image; load it in Python, and pass the array",
    (b"\x7fELF",): "a program",
}
_BY_SUFFIX = {
    (".rds", ".rdata", ".rda"): _KINDS[b"RDX", b"X\n\0"],
    (".tar", ".tgz"): "a tar archive; unpack it",
    (".sas7bdat",): "a SAS table; export it as CSV",
    (".pt", ".pth"): "a PyTorch file; save its tensor as .npy",
    (".docx", ".pptx", ".odt"): "a document",
    (".json", ".jsonl", ".ndjson", ".xml", ".html"): "JSON or markup; load it as a table, and use sb.from_table",
}
_BINARY = ".npy", ".npz", ".nc", ".h5", ".hdf5", ".mat", ".xlsx", ".feather", ".zarr"


def kind_of(file: InputFile) -> str | None:
    """Say what the file is and what to do about it, if it is of a kind that we know and cannot read."""
    _, suffix, compression = split_name(file.path)
    if os.path.isdir(file.path):
        return "a folder that holds neither Zarr nor Parquet files"
    kinds = [kind for starts, kind in _KINDS.items() if file.start.startswith(starts)]
    kinds += [kind for suffixes, kind in _BY_SUFFIX.items() if suffix in suffixes]
    if compression and suffix in _BINARY:
        kinds.append(f"a compressed {suffix} file; only text may be compressed, so unpack it")
    if not file.source.encoding and file.start.startswith((b"\xff\xfe", b"\xfe\xff")):
        kinds.append("UTF-16 text; say so with `encoding='utf-16'`")
    for start, needed in _COMPRESSED.items():
        if file.start.startswith(start) and COMPRESSIONS[needed] != compression:
            kinds.append(f"compressed; unpack it, or if it holds text, end its name in {needed}")
    return kinds[0] if kinds else None


def _refuse(file: InputFile) -> NoReturn:
    raise InputError(f"this is {kind_of(file)}")


FOREIGN = FileReader(lambda file: bool(kind_of(file)), _refuse, reads_once=True)


def _is_binary(file: InputFile) -> bool:
    """Tell whether its first bytes include a NUL, which no text in UTF-8 has."""
    is_compressed = split_name(file.path)[2] is not None
    return b"\0" in file.start and not is_compressed and not file.source.encoding


def _refuse_binary(file: InputFile) -> NoReturn:
    raise InputError(
        "this is not UTF-8 text, nor a binary format that we know; load raw numbers or Fortran records in Python "
        "and pass the array, or name the `encoding` of text, such as `encoding='utf-16-le'`"
    )


BINARY = FileReader(_is_binary, _refuse_binary, takes=OPTIONS, reads_once=True)
