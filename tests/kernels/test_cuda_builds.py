"""The CUDA source compiles for real cards, which needs no GPU."""

import re
import shutil
import subprocess

import pytest

from amp_guard_kernels.cuda.launch import OPTIONS, SOURCE
from amp_guard_kernels.rows import MAGNITUDES, Kind

KERNELS = {f"{stage}_{kind.name.lower()}" for stage in ("scan", "merge") for kind in Kind}
KERNELS -= {f"merge_{kind.name.lower()}" for kind in MAGNITUDES}


def assert_no_local_memory(log):
    reports = re.findall(r"Function properties for (\w+)\n.*?(\d+ bytes stack frame.*)", log)
    assert {name for name, _ in reports} == KERNELS
    assert {report.strip() for _, report in reports} == {
        "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    }
    assert "warning" not in log


@pytest.fixture(scope="module")
def nvrtc():
    module = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    try:
        module.getVersion()
    except Exception as error:
        pytest.skip(f"NVRTC is not installed: {error}")
    return module


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_it_with_no_spills(nvrtc, architecture):
    program = nvrtc.createProgram(SOURCE.read_text(), SOURCE.name, [], [])
    added_by_cupy = ["-ftz=true", "--device-as-default-execution-space"]
    options = [*OPTIONS, *added_by_cupy, f"-arch={architecture}", "--ptxas-options=-v"]
    try:
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert_no_local_memory(nvrtc.getProgramLog(program))
        ptx = nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)
    assert re.search(r"ld(\.global)?(\.nc)?\.v4\.[ub]32", ptx), "no 16-byte loads"
    assert not re.search(r"cvt\.ftz\.f64\.f32|(max|min|set)\.[\w.]*ftz", ptx), "subnormals lost"


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_nvcc_compiles_it_as_it_stands(tmp_path):
    command = ["nvcc", *OPTIONS, "-arch=sm_80", "-Xptxas=-v", "-c", SOURCE, "-o", tmp_path / "o"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_no_local_memory(done.stdout + done.stderr)
