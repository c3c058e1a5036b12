import pytest

from mxfp4_mm import InputError, gemm
from mxfp4_mm.runtime.tile_csv import read_tile_csv, update_tile_csv
from mxfp4_mm.runtime.variables import current_settings
from mxfp4_mm.shapes import Shape
from mxfp4_mm.tiles import TileRow, asm_kernel_name
from tests.helpers import assert_right, operands

SMALL = "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128E"
LARGE = "_ZN5aiter42f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256E"
CLEAN = f"""\
cu_num,M,N,K,kernelId,splitK,us,kernelName,tflops,bw,errRatio
256,4,2880,512,21,0,5.4,{SMALL},0.78,194.57,0.0
256,512,4096,512,54,0,9.1,{LARGE},1.5,20.1,0.0
"""
ROWS = (TileRow(Shape(4, 2880, 512), SMALL), TileRow(Shape(512, 4096, 512), LARGE))

SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and empty rows": "Tuned tiles, March\n,,,\n\n" + CLEAN.replace("0\n", "0\n,,,,\n\n"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , ").replace("cu_num", "CU num"),
    "formatted numbers": CLEAN.replace("2880", '"2,880"').replace(",4,", ",4.0,"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "two files joined": CLEAN + CLEAN,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiles.csv"


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_like_a_clean_one(path, form):
    path.write_bytes(SAVED[form].encode())
    assert read_tile_csv(path) == ROWS


def test_the_gfx_column(path):
    path.write_text("gfx," + CLEAN.replace("\n256", "\nGFX950,256"))
    assert read_tile_csv(path) == tuple(row._replace(gfx="gfx950") for row in ROWS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",4,", ",four,", "line 2, column M: expected a whole number of at least 1, got 'four'"),
        ("2880", "2.880", "line 2, column N: expected a whole number"),
        ("2880", "2881", "line 2, column N: expected a multiple of 16"),
        ("2880", "2,880", "line 2: expected 11 cells, got 12"),
        ("54,0,", "54,2,", "line 3, column splitK: expected 0"),
        (SMALL, "__import__('os')", "line 2, column kernelName: expected one of aiter's"),
        ("32x128", "33x128", "line 2, column kernelName: expected one of aiter's"),
        ("4,2880", "512,4096", "line 3, column kernelName: line 2 names another kernel"),
        ("splitK", "split", "expected a header with the columns splitK"),
        ("tflops", "m", "the column m appears twice"),
        ("5.4", '"5.4', "not a CSV file"),
        (CLEAN, "", "expected a header"),
    ],
)
def test_a_bad_row_is_named(path, old, new, message):
    path.write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_tile_csv(path)


def test_rows_that_aiter_gets_wrong_are_set_aside_with_one_warning(path, monkeypatch):
    wrong = [f"256,{m},800,512,54,0,9.1,{LARGE},1.5,20.1,0.2\n" for m in (256, 512)]
    path.write_text(CLEAN + "".join(wrong))
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))
    with pytest.warns(UserWarning, match="set aside 2 rows. The first is on line 4") as seen:
        for m in (4, 256):
            inputs = operands(m, 800, 512, device="cpu")
            assert_right(gemm(*inputs, strategy="csv"), *inputs)
    assert len(seen) == 1 and tuple(current_settings().tile_rows) == ROWS


NEWER = [
    "256,8,4096,1024,-1,3,4.1,triton_afp4wfp4_preshuffle,1.5,20.1,0.0\n",
    "256,16,100,96,7,0,4.2,flydsl_a4w4_t32x64x256,1.5,20.1,0.0\n",
    f"256,512,4096,512,55,0,8.1,{LARGE.replace('42', '45').replace('6E', '6_psE')},1.5,20.1,0.0\n",
]


def test_rows_for_newer_kernels_are_set_aside_with_one_warning_and_stay_in_the_file(path):
    path.write_text(CLEAN + "".join(NEWER))
    with pytest.warns(UserWarning, match="3 rows. The first is on line 4, .* triton_afp4") as seen:
        assert read_tile_csv(path) == ROWS
    assert len(seen) == 1
    update_tile_csv(path, ROWS[0], 5.0)
    assert all(line in path.read_text() for line in NEWER)


def test_a_bad_file_stops_only_the_strategy_that_reads_it(path, monkeypatch):
    path.write_text("not a table")
    monkeypatch.setenv("MXFP4_CONFIG_CSV", str(path))
    inputs = operands(4, 32, 256, device="cpu")
    for strategy in ("default", "asm", "auto"):
        assert_right(gemm(*inputs, strategy=strategy), *inputs)
    with pytest.raises(InputError, match="expected a header"):
        gemm(*inputs, strategy="csv")


def test_another_encoding_is_named(path):
    path.write_text(CLEAN, encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_tile_csv(path)


def test_updating_replaces_one_row_and_keeps_the_rest(path):
    path.write_text(CLEAN.replace("errRatio", "errRatio,Note").replace("20.1,0.0", "20.1,0.0,mine"))
    new = TileRow(ROWS[0].shape, asm_kernel_name((64, 128)), 256, "gfx950")
    update_tile_csv(path, new, 5.0)
    assert read_tile_csv(path) == (ROWS[1], new)
    assert f"54,0,9.1,{LARGE},1.5,20.1,0.0,mine" in path.read_text()
    assert "gfx950,256,4,2880,512,29,0,5.0," in path.read_text()
