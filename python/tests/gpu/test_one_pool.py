"""The package's own controls, over the pool that PyTorch, CuPy, RMM and C share."""

import ctypes
import json
import subprocess
import sys

import cupy
import millpond
import millpond.cupy
import millpond.rmm
import millpond.torch
import pytest
import rmm
import torch
from torch_support import MIB, empty, keep_stream_busy


def install_all():
    for adaptor in millpond.torch, millpond.cupy, millpond.rmm:
        adaptor.install()


class BlockOfC:
    library = ctypes.CDLL("libmillpond.so.0")

    def __init__(self, size):
        self.block, size = ctypes.c_void_p(), ctypes.c_size_t(size)
        assert self.library.millpond_malloc_async(ctypes.byref(self.block), size, None) == 0

    def __del__(self):
        self.library.millpond_free_async(self.block, None)


ALLOCATE = {
    "torch": empty,
    "cupy": lambda size: cupy.empty(size, "int8"),
    "rmm": lambda size: rmm.DeviceBuffer(size=size),
    "c": BlockOfC,
}


def test_what_one_frees_serves_the_next_until_it_is_trimmed():
    millpond.configure(limit="100MiB")
    install_all()
    for allocate in ALLOCATE.values():
        block = allocate(60 * MIB)
        assert millpond.stats().requested_bytes == 60 * MIB
        del block
    assert millpond.stats().driver_frees == 0
    torch.cuda.synchronize()
    millpond.trim()
    assert (millpond.stats().reserved_bytes, millpond.stats().peak_live_bytes) == (0, 60 * MIB)
    millpond.reset_peaks()
    assert millpond.stats().peak_live_bytes == 0


def test_each_librarys_blocks_take_a_label():
    millpond.configure(labels=True)
    install_all()
    sizes = {name: 1024 * number for number, name in enumerate(ALLOCATE, 1)}
    _blocks = [millpond.label(name)(ALLOCATE[name])(size) for name, size in sizes.items()]
    blocks = (block for each in millpond.snapshot()["segments"] for block in each["blocks"])
    assert {it["label"]: it["requested_bytes"] for it in blocks if it["state"] == "live"} == sizes
    assert {it.label: it.requested_bytes for it in millpond.label_stats() if it.label} == sizes


def test_a_recording_replays_in_the_tool(tmp_path):
    log = tmp_path / "job.csv"
    script = f"""
import cupy, millpond.cupy, millpond.torch, torch
millpond.configure(trace={str(log)!r})
millpond.torch.install(), millpond.cupy.install()
blocks = torch.empty(5120, dtype=torch.int8, device="cuda"), cupy.empty(1024, "int8")
"""
    subprocess.check_call([sys.executable, "-c", script])
    replayed = json.loads(subprocess.check_output(["millpond", "replay", log, "--json"]))
    assert replayed["peak_live_bytes"] == 5120 + 1024


@pytest.mark.parametrize("options", [{}, {"backing": "plain", "budget": "1GiB"}])
def test_pages_are_mapped_and_no_stream_waits_unless_the_options_say_otherwise(options):
    millpond.configure(**options)
    install_all()
    for _ in range(12):
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_stream_busy(3000)
            empty(256 * MIB)
    stats = millpond.stats()
    assert (stats.mappings > 0, stats.stream_waits > 0) == (not options, bool(options))
