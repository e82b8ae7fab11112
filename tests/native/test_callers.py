import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from srmc.codegen.program import load_function
from srmc.native import callers

HEADER = re.sub(r"//.*", "", (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text())


def compute_offsets(struct_name):
    """The byte offset of each field by its path, and the size, on a 64-bit platform."""
    body = re.search(rf"struct {struct_name} {{(.*?)}}", HEADER, re.DOTALL)[1]
    offsets, offset = {}, 0
    for field_type, name in re.findall(r"([\w*]+) (\w+);", body):
        if "*" not in field_type and f"struct {field_type} {{" in HEADER:
            (members, size), alignment = compute_offsets(field_type), 8
        else:
            size = alignment = 8 if "*" in field_type or field_type in ("size_t", "int64_t") else 4
            members = {}
        offset += -offset % alignment
        offsets |= {name: offset} | {f"{name}.{path}": offset + value for path, value in members.items()}
        offset += size
    return offsets, offset + -offset % 8


@pytest.mark.parametrize(
    ("struct_name", "path", "word_index"),
    [
        ("XLA_FFI_CallFrame", "extension_start", callers.FRAME_EXTENSION),
        ("XLA_FFI_CallFrame", "args.args", callers.FRAME_ARGUMENTS),
        ("XLA_FFI_CallFrame", "rets.rets", callers.FRAME_RESULTS),
        ("XLA_FFI_Buffer", "dtype", callers.BUFFER_DTYPE),
        ("XLA_FFI_Buffer", "data", callers.BUFFER_DATA),
        ("XLA_FFI_Buffer", "dims", callers.BUFFER_DIMENSIONS),
        ("XLA_FFI_Metadata_Extension", "metadata", callers.EXTENSION_METADATA),
        ("XLA_FFI_Metadata", "api_version.major_version", callers.METADATA_VERSION),
        ("XLA_FFI_Metadata", "traits", callers.METADATA_TRAITS),
    ],
)
def test_offsets_match_the_installed_header(struct_name, path, word_index):
    assert compute_offsets(struct_name)[0][path] == 8 * word_index


def test_threads_that_load_a_function_at_once_share_its_code(monkeypatch):
    def build_slowly():
        time.sleep(0.05)
        return callers.build_row_loop()

    monkeypatch.setenv("SRMC_CACHE_DIR", "")
    first, *others = ThreadPoolExecutor(4).map(load_function, [build_slowly] * 4)
    assert all(code is first for code in others)
