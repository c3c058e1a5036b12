"""The CUDA kernels compile cleanly, and are cached on disk. This needs no GPU."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mxfp4_mm.backends.cuda.direct import DirectConfig
from mxfp4_mm.backends.cuda.heuristic import ranked_configs
from mxfp4_mm.backends.cuda.pipelined import PipelinedConfig
from mxfp4_mm.backends.cuda.stream_k import StreamKConfig
from mxfp4_mm.backends.cuda.tiled import TiledConfig
from mxfp4_mm.shapes import TASK_SHAPES
from tests.backends.cuda.cases import GATES, GROUPED_MODES, MODES, Product, choosable, product_of

pytest.importorskip("cuda.bindings", reason="needs cuda-bindings: the nvrtc extra")

from mxfp4_mm.backends.cuda import nvrtc as compiler

# The first is how the assembler says that it has serialized wgmma or ignored setmaxnreg.
COMPLAINT = r"C75\d\d.*|[1-9]\d* bytes (?:spill|stack).*|ptxas warning.*"
BUILD = DirectConfig(8, 16, 8).builds(Product(16, 64).problem())[0]


def complaints(configs, product):
    problem = product.problem()
    problem = problem._replace(target=replace(problem.target, is_stand_in=False))
    builds = {build: config for config in configs for build in config.builds(problem)}
    with ThreadPoolExecutor(4) as pool:
        reports = [report for _, report in pool.map(compiler.compile_cubin, builds)]
    found = zip(builds.values(), (re.findall(COMPLAINT, each) for each in reports), strict=True)
    return {repr(config): lines for config, lines in found if lines}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MODES, *GROUPED_MODES])
@pytest.mark.parametrize(("n", "k", "half"), [(4096, 4096, False), (2881, 2880, True)])
def test_every_variant_compiles_cleanly(mode, n, k, half):
    product = product_of(mode, n, k, half)
    assert not complaints(choosable(product), product)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "n", "k", "gate"),
    [
        *((mode, 4096, 4096, GATES[1]) for mode in ("bf16", "fp8")),
        *(
            (mode, *sizes)
            for mode in GROUPED_MODES
            for sizes in ((4096, 2880, GATES[0]), (4096, 2048, GATES[1]), (512, 2048, GATES[1]))
        ),
    ],
    ids=str,
)
def test_every_variant_compiles_cleanly_with_a_gate(mode, n, k, gate):
    product = product_of(mode, n, k, gate=gate)
    assert not complaints(choosable(product), product)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "mode", "k", "gate"),
    [
        ("sm_80", "bf16", 4096, None),
        ("sm_80", "mxfp4", 2880, None),
        ("sm_80", "grouped bf16", 2880, GATES[0]),
        ("sm_86", "fp16", 4096, None),
        ("sm_89", "grouped fp8", 2048, GATES[1]),
        ("sm_100", "bf16", 2880, None),
        ("sm_120", "grouped bf16", 4096, None),
    ],
    ids=str,
)
def test_the_other_gpus_variants_compile_cleanly(arch, mode, k, gate):
    product = product_of(mode, 4096, k, gate=gate, arch=arch)
    assert len(choosable(product)) > 3 and not complaints(choosable(product), product)


@pytest.mark.slow
@pytest.mark.parametrize("mode", GROUPED_MODES)
@pytest.mark.parametrize("gate", [None, *GATES], ids=["plain", "interleaved", "halves"])
def test_the_wide_tiles_of_a_stack_with_a_short_k_compile_cleanly(mode, gate):
    product = product_of(mode, 4096, 384, gate=gate)
    configs = [config for config in choosable(product) if config.tile_n > 128]
    would_gather = gate is not None and mode == "grouped fp8"  # which no wide tile may
    assert bool(configs) != would_gather and not complaints(configs, product)


def test_a_stand_in_gets_the_older_gpus_ptx():
    builds = StreamKConfig(64, 128).builds(product_of("fp8", 16, 4096, arch="sm_80").problem())
    ptx = [compiler.compile_cubin(build)[0].decode() for build in builds]
    assert len(ptx) == 3 and all(".target sm_80" in each for each in ptx)
    assert "mma.sync" in ptx[1] and not re.search("wgmma|griddepcontrol|e4m3", "".join(ptx))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "k"), [(PipelinedConfig, 512), (PipelinedConfig, 1152), (DirectConfig, 11008)]
)
def test_kernels_for_one_k_compile_cleanly_where_it_is_short_or_long(kind, k):
    product = Product(4096, k)
    configs = [config for config in choosable(product) if isinstance(config, kind)]
    assert configs and not complaints(configs, product)


@pytest.mark.parametrize("shape", TASK_SHAPES, ids=str)
def test_the_tasks_kernels_compile_cleanly(shape):
    product = Product(shape.n, shape.k)
    assert not complaints([ranked_configs(product.problem(shape.m))[0]], product)


def test_the_large_tile_of_released_tuning_tables_compiles_cleanly():
    assert not complaints([PipelinedConfig(256, 128, 1, 1, 0, 128, 3)], Product(4096, 4096))


@pytest.mark.parametrize(
    ("mode", "config"),
    [
        ("fp8", DirectConfig(8, 16, 8)),
        ("fp8", TiledConfig(32, 64, 8)),
        ("task", PipelinedConfig(16, 64, 1, 1, 4, 128, 4)),
    ],
    ids=str,
)
def test_python_packs_each_argument_where_the_compiler_puts_it(mode, config):
    for build in config.builds(product_of(mode, 16, 64).problem()):
        facts = [f"sizeof(Arguments) == {build.arguments.size}"]
        facts += [f"at(&a->{name}) == {at}" for name, at in build.arguments.offsets.items()]
        # NVRTC has no offsetof, so a wrong fact leaves a line that the assembler refuses.
        checks = "".join(f'if (!({fact})) asm volatile("wrong: {fact}");' for fact in facts)
        at = "auto at = [&](const void* field) { return (const char*)field - (const char*)a; };"
        compiler.compile_cubin(
            build, f"__global__ void layout(const Arguments* a) {{ {at} {checks} }}"
        )


@pytest.fixture
def compiled(monkeypatch):
    """The builds that were compiled, by a compiler that does nothing."""
    builds = []
    monkeypatch.setattr(compiler, "compile_cubin", lambda b: builds.append(b) or (b"code", ""))
    return builds


def test_a_changed_source_is_compiled_again(monkeypatch, tmp_path, compiled):
    sources = shutil.copytree(compiler.SOURCE_FOLDER, tmp_path / "sources")
    monkeypatch.setattr(compiler, "SOURCE_FOLDER", sources)
    for name in ("direct.cu", "decode.cuh", "ptx/mma.cuh"):
        (sources / name).write_text("changed")
        compiler._digest_of_sources.cache_clear()  # as in a new process
        compiler.cached_cubin(BUILD, tmp_path / "cache")
    compiler.cached_cubin(BUILD._replace(arch="sm_80"), tmp_path / "cache")
    assert len(compiled) == 4


def test_the_disk_cache_is_used_and_repairs_itself(tmp_path, compiled):
    assert [compiler.cached_cubin(BUILD, tmp_path / "cache") for _ in range(2)] == [b"code"] * 2
    assert len(compiled) == 1
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.cached_cubin(BUILD, tmp_path / "cache") == b"code"
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path, compiled):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot cache kernels in .*; set MXFP4_CACHE_DIR"):
        assert compiler.cached_cubin(BUILD, tmp_path / "file" / "cache") == b"code"
