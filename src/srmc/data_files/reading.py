"""Read a data file: JSON, CSV or NPZ."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from srmc.data_files.csv_input import read_csv
from srmc.data_files.data_arrays import MAX_ARRAY_BYTES, describe_excess_size
from srmc.data_files.json_input import read_json
from srmc.errors import InputError
from srmc.runtime.atomic_write import PathLike
from srmc.types import PyTree

MAX_TEXT_BYTES = 100 * 10**6  # Empirical: parsing takes many times the file's size in memory.


def read_data(path: PathLike) -> dict[str, PyTree]:
    """Read a data file, chosen by its suffix, or raise `InputError` with the location and cause of the error.

    A CSV column with a missing or unreadable cell is an `InvalidColumn`, which raises only if the model uses it.
    """
    readers = {".json": read_json, ".csv": read_csv, ".tsv": read_csv, ".npz": _read_npz}
    file = Path(path).expanduser()
    try:
        byte_count = file.stat().st_size
        if (reader := readers.get(file.suffix.lower())) is None:
            raise InputError(f"a data file's name must end in one of {', '.join(readers)}")
        if reader is not _read_npz and byte_count > MAX_TEXT_BYTES:
            raise InputError(f"{describe_excess_size(byte_count, MAX_TEXT_BYTES)} for text. Save it with numpy.savez")
        if byte_count == 0:
            raise InputError("the file is empty")
        return reader(file)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f'Cannot read {path}: it is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8").') from error
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _read_npz(file: Path) -> dict[str, PyTree]:
    data = {}
    location = "it"
    try:
        with zipfile.ZipFile(file) as archive:
            if (byte_count := sum(member.file_size for member in archive.infolist())) > MAX_ARRAY_BYTES:
                raise InputError(f"unpacked, {describe_excess_size(byte_count, MAX_ARRAY_BYTES)}")
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                location = repr(key)
                if key in data:
                    raise InputError(f"the key {location} appears twice. Keep one")
                with archive.open(member) as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
                if array.dtype.kind not in "biufcU":
                    raise InputError(f"{location} has dtype {array.dtype}. Save numbers, booleans or str")
                # JAX requires the native byte order. A 0-d array becomes a Python scalar, so it can be a shape.
                data[key] = array.astype(array.dtype.newbyteorder("="), copy=False) if array.ndim else array.item()
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, RuntimeError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{location} contains pickled objects, which can run code. Save plain arrays") from error
        raise InputError(f"{location} is corrupted, or was not saved by numpy.savez ({error})") from error
    return data
