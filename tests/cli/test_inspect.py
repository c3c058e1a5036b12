import importlib.util
import json
import sys

import pytest
import typer
from typer.testing import CliRunner

from mxfp4_mm.backends.triton.assembly import assembly_instructions, issue_floor
from mxfp4_mm.backends.triton.config import FusedConfig
from mxfp4_mm.cli.inspect import inspect
from mxfp4_mm.cli.output import reserved_stdout
from mxfp4_mm.errors import InputError, UnsupportedError
from mxfp4_mm.problem import TuningKey
from mxfp4_mm.runtime.tuning_table import Tuned, TuningTable
from mxfp4_mm.shapes import TASK_SHAPES, Shape
from mxfp4_mm.target import MI355X

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def run_inspect(*arguments):
    app = typer.Typer()
    app.command()(reserved_stdout()(inspect))
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@needs_triton
def test_json_has_one_object_for_each_task_shape():
    reports = {Shape(r["m"], r["n"], r["k"]): r for r in json.loads(run_inspect("--json"))}
    assert tuple(reports) == TASK_SHAPES
    for report in reports.values():
        for key in (
            "launches",
            "vgprs",
            "lds_bytes",
            "instructions",
            "scaled_mfma",
            "fp4_converts",
        ):
            assert type(report[key]) is int and report[key] > 0
        assert report["spills"] == 0
        assert 1 <= report["occupancy"] <= 8
        assert report["bytes_moved"] > report["bytes_needed"]

    # By hand: 17 x 14 workgroups, each wave with 2 x 4 MFMAs and 32 values a lane to convert.
    report = reports[Shape(16, 2112, 7168)]
    counts = [report[key] for key in ("launches", "workgroups", "scaled_mfma", "fp4_converts")]
    assert counts == [2, 238, 8, 16]
    a, b, out = 16 * 7168 * 2, 2112 * (3584 + 224), 16 * 2112 * 2
    assert report["bytes_needed"] == a + b + out
    assert report["bytes_moved"] == 17 * a + b + 2 * 14 * 2 * out + out


@needs_triton
def test_the_table_says_that_nothing_ran():
    text = run_inspect("--shape", "4x2880x512")
    assert "4x2880x512" in text and "nothing was run or timed" in text and "*" not in text


@needs_triton
def test_emit_describes_each_launch(tmp_path):
    folder = tmp_path / "new" / "folder"
    run_inspect("--shape", "16x2112x7168", "--emit", folder)
    description = json.loads((folder / "16x2112x7168.json").read_text())
    gemm, reduce = description["launches"]
    assert (gemm["grid"], gemm["block"]) == ([238, 1, 1], [256, 1, 1])
    assert [(a.get("buffer", a.get("value")), a["offset"]) for a in gemm["arguments"]] == [
        *(("a", 0), ("b_shuffle", 8), ("b_scale_sh", 16), ("parts", 24)),
        *((16, 32), (0, 40), (0, 48)),
    ]
    assert [a["buffer"] for a in reduce["arguments"][:2]] == ["parts", description["output"]]
    assert description["buffers"]["parts"]["shape"] == [14, 16, 2112]
    for launch in (gemm, reduce):
        assert (folder / launch["code_object"]).read_bytes().startswith(b"\x7fELF")
        assert f"{launch['kernel']}:" in (folder / launch["assembly"]).read_text()
    assert len(list(folder.iterdir())) == 5


@needs_triton
def test_emit_into_a_file_is_an_input_error(tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(InputError, match=r"--emit: cannot write to .*taken"):
        run_inspect("--shape", "4x2880x512", "--emit", tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "mine"


@needs_triton
def test_settings_tuned_on_an_mi355x_are_inspected(tmp_path, monkeypatch):
    tuned_here, tuned_elsewhere = Shape(4, 2880, 512), Shape(32, 2880, 512)
    table, entry = tmp_path / "tuning.json", Tuned(FusedConfig(4, 128, 256, 4, 2, 1), 1.0)
    TuningTable(table).save_config(TuningKey("gfx950", 256, "triton", tuned_here), entry)
    TuningTable(table).save_config(TuningKey("sm_90", 132, "triton", tuned_elsewhere), entry)
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(table))
    reports = json.loads(run_inspect("--json", "--shape", tuned_here, "--shape", tuned_elsewhere))
    assert [(r["tuned"], r["workgroups"]) for r in reports] == [(True, 23), (False, 180)]


@needs_triton
def test_waves_and_reads_of_the_weights(tmp_path, monkeypatch):
    key, config = TuningKey("gfx950", 256, "triton", Shape(19, 176, 1856)), FusedConfig(8, 32)
    TuningTable(table := tmp_path / "tuning.json").save_config(key, Tuned(config, 1.0))
    monkeypatch.setenv("MXFP4_TUNING_TABLE", str(table))
    (report,) = json.loads(run_inspect("--json", "--shape", key.shape))
    assert (report["weight_reads"], report["waves"]) == (3, 3 * 6 * 4)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("arch", "binary"), [("MI300X", "hsaco"), ("sm_80", "cubin")])
def test_other_gpus(tmp_path, arch, binary):
    options = "--shape", "4x64x256", "--arch", arch, "--emit", tmp_path, "--json"
    (report,) = json.loads(run_inspect(*options))
    assert report["matrix_instructions"] > 0 == report["scaled_mfma"] and report["vgprs"] > 16
    (launch,) = json.loads((tmp_path / "4x64x256.json").read_text())["launches"]
    assert launch["code_object"].endswith(binary) and launch["argument_bytes"] == 56
    with pytest.raises(InputError, match="--arch: expected one of gfx950"):
        run_inspect("--arch", "cpu")


def test_the_issue_floor_counts_the_trips_of_the_loop_with_the_mfmas():
    loops = ["v_or_b32"] * 9, ["v_or_b32"] * 6 + ["v_mfma_scale_f32_16x16x128_f8f6f4"] * 2
    assembly = "\tv_mov_b32 v0\n\ts_cbranch_scc0 .LBB0_1\n" + "".join(
        f".LBB0_{n}:\n" + "".join(f"\t{x} v0\n" for x in loop) + f"\ts_cbranch_scc1 .LBB0_{n}\n"
        for n, loop in enumerate(loops)
    )
    # 100 trips of 6 instructions, for 2 waves on the busiest of 1,024 SIMDs, at 4 cycles each.
    products = 100 * 1025 * 2 * 16 * 16 * 128
    assert issue_floor(assembly, 1025, products, MI355X) == 100 * 6 * 2 * 4 / 2400


def test_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UnsupportedError, match="inspect needs Triton"):
        run_inspect("--shape", "4x2880x512")


def test_instructions_are_counted_without_directives_comments_or_nops():
    assembly = (
        "kernel: ; @kernel\n\t.loc 1 2\n\ts_mov_b32 s0, 1 ; note\n\ts_nop 1\n.LBB0_1:\n"
        "\t;;#ASMSTART\n\tv_or_b32 v0, v1, v2\n\t;;#ASMEND\n\ts_endpgm\n"
        ".Lfunc_end0:\n\ts_code_end\n"
    )
    assert assembly_instructions(assembly) == ["s_mov_b32 s0, 1", "v_or_b32 v0, v1, v2", "s_endpgm"]
