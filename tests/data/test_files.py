"""Quotes, long ids, compression, the limit on size, and damaged files.

To fuzz for longer, set FUZZ_EXAMPLES.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import tracemalloc
import uuid
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.tables import assert_same, chain, csv, encoded, model_of, rows_learned
from torch_lifelong import Limits
from torch_lifelong.data.io.frames import to_pandas
from torch_lifelong.data.io.sizes import unpacked_size
from torch_lifelong.data.io.write import write_chunks, write_table
from torch_lifelong.data.large.chunks import Files
from torch_lifelong.data.read import read_table
from torch_lifelong.data.table import Table
from torch_lifelong.errors import InputError

ROLES = ["shop", "sold"]
N_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


def read(text, tmp_path, **options):
    (tmp_path / "t.csv").write_text(text)
    return read_table(tmp_path / "t.csv", ROLES, **options)


@pytest.mark.parametrize(
    "note",
    [
        "big,\nand old",
        "Dear Jo, hello, again\nYours, as ever, Al",
        "a, b\nc, d, e\nf, g",
        "Main St, 12\nLondon, UK",
        "one\n\ntwo",
    ],
)
def test_a_text_of_several_lines_is_read_in_silence(note, shops, tmp_path):
    table = shops[["shop", "region", "sold"]].assign(region=[note, "ok", "fine"] * 40)
    for rows in (table, table[:1]):
        with warnings.catch_warnings(action="error"):
            assert read(csv(rows), tmp_path).region.tolist() == rows.region.tolist()


@pytest.mark.parametrize("n_between", [0, 1, 70])
@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_quote_that_swallows_rows_is_refused(n_between, separator, tmp_path):
    rows = ["shop,note,sold", "a,ok,0", 'a,"big,1', *["a,ok,2"] * n_between, 'a,12",3', "a,ok,4"]
    text = "\n".join(rows).replace(",", separator)
    with pytest.raises(InputError, match=rf"row 3 runs over {n_between + 1} more.*data.quotes"):
        read(text, tmp_path)
    assert read(text, tmp_path, quotes=False).note.tolist()[1 :: n_between + 1][:2] == [
        '"big',
        '12"',
    ]
    assert len(read(text, tmp_path, quotes=True)) == 3
    with pytest.raises(InputError, match=r"row 3 is never closed.*data.quotes"):
        read(text.replace('12"', "12"), tmp_path)


def test_written_text_reads_back_as_it_was(tmp_path):
    names = ["@home", "-A", "+44 20", "=1+1", "'=x", "''@y", "'t Hooft", "'", "-5", "'-5", "-"]
    write_table(pd.DataFrame({"shop": names, "=sold": 1, "'@": 2}), tmp_path / "t.csv")
    table = read_table(tmp_path / "t.csv")
    assert (table.shop.tolist(), list(table)) == (names, ["shop", "=sold", "'@"])
    assert read("shop,sold\n'@a,1\n@a,2", tmp_path).shop.tolist() == ["'@a", "@a"]


IDS = [None, 2**60, 2**60 + 1]
FRAMES = {
    "polars": lambda ids: pl.DataFrame({"id": ids}),
    "lazy": lambda ids: pl.LazyFrame({"id": ids}, {"id": pl.UInt64}),
    "128 bits": lambda ids: pl.DataFrame({"id": ids}, {"id": pl.Int128}),
    "arrow": lambda ids: pa.table({"id": ids}),
    "dictionary": lambda ids: pa.table({"id": pa.array(ids).dictionary_encode()}),
    "columns": lambda ids: {"id": ids},
    "columns with NaN": lambda ids: {"id": [np.nan, *ids[1:]]},
    "records": lambda ids: [{"id": each} if each else {"other": 1} for each in ids],
}


@pytest.mark.parametrize("kind", FRAMES)
def test_a_null_rounds_no_long_id_of_a_frame(kind):
    text = Table.of(to_pandas(FRAMES[kind](IDS))).column("id").text
    assert text.tolist() == ["", "1152921504606846976", "1152921504606846977"]


def test_a_null_rounds_no_long_id_of_a_file(tmp_path):
    pyarrow.parquet.write_table(pa.table({"id": IDS, "n": [1, 2, 3]}), tmp_path / "1.parquet")
    write_table(read_table(tmp_path / "1.parquet"), tmp_path / "2.csv")
    (tmp_path / "3.json").write_text(json.dumps([{"id": each or np.nan, "n": 1} for each in IDS]))
    pd.DataFrame({"id": [np.nan], "n": 1}).to_parquet(tmp_path / "4.parquet")
    pd.DataFrame({"id": [7.0], "n": 1}).to_parquet(tmp_path / "5.parquet")
    ids = ["", "1152921504606846976", "1152921504606846977"]
    for pattern, expected in {"*": [*ids * 3, "", "7"], "*.parquet": [*ids, "", "7"]}.items():
        assert Table.of(read_table(tmp_path / pattern)).column("id").text.tolist() == expected


def test_binary_cells_become_text(tmp_path):
    table = pa.table({"shop": ["Köln".encode(), uuid.UUID(int=255).bytes, None], "sold": [1, 2, 3]})
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet")
    (_, chunk), *_ = Files(path).chunks()
    for frame in (table, pl.from_arrow(table), table.to_pandas(), read_table(path), chunk):
        assert Table.of(to_pandas(frame)).column("shop").text.tolist() == [
            "Köln",
            f"{255:032x}",
            "",
        ]


@pytest.mark.parametrize(
    ("ending", "magic"),
    [
        (".zst", b"\x28\xb5\x2f\xfd"),
        (".lz4", b"\x04\x22\x4d\x18"),
        (".bz2", b"BZh"),
        (".GZ", b"\x1f\x8b"),
    ],
)
def test_a_file_is_compressed_as_its_ending_says(ending, magic, shops, tmp_path):
    write_chunks([shops[:50], shops[50:]], path := tmp_path / f"t.csv{ending}")
    assert path.read_bytes().startswith(magic)
    for table in (read_table(path), pd.concat(chunk for _, chunk in Files(path).chunks())):
        assert_same(encoded(table), encoded(shops))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="Cannot read"):
        read_table(path)


@pytest.mark.parametrize("name", ["t.csv.7z", "t.parquet.gz", "t.json.gz", "t.dta"])
def test_plain_text_is_not_written_under_another_formats_name(name, shops, tmp_path):
    with pytest.raises(InputError, match="Tables are written as"):
        write_table(shops, tmp_path / name)


def large(path):
    """Write a small file, or a sparse one, that holds about 2 GB."""
    block = b"york,1\n" * 600_000
    packers = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    packers[".zst"] = lambda contents: pa.compress(contents, "zstd", asbytes=True)
    if path.suffix in packers:
        path.write_bytes(packers[path.suffix](bytes(len(block))) * 480)
    elif path.suffix == ".parquet":
        texts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 100_000])
        pyarrow.parquet.write_table(pa.table({"shop": texts}), path, store_schema=False)
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (250_000_000, 1)}
            np.lib.format.write_array_header_1_0(file, header)
    else:
        with path.open("wb") as file:
            file.truncate(2 * 10**9)


@pytest.mark.parametrize("ending", ["csv", "jsonl", "gz", "bz2", "xz", "zst", "parquet", "npz"])
def test_the_limit_refuses_before_any_file_is_read(ending, tmp_path):
    (tmp_path / "1.csv").write_text('shop,sold\n"never closed')
    large(tmp_path / f"2.{ending}")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"limits\.file_gb is 1\."):
            read_table(tmp_path / "*", ROLES, limits=Limits(file_gb=1))
        assert tracemalloc.get_traced_memory()[1] < 5e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", [".gz", ".bz2", ".zst"])
def test_a_streams_size_is_estimated_closely(ending, tmp_path):
    large(path := tmp_path / f"t{ending}")
    assert unpacked_size(path) == pytest.approx(480 * 4_200_000, rel=0.25)


def test_a_file_that_outgrows_its_estimate_is_still_measured(monkeypatch, shops, tmp_path):
    monkeypatch.setattr("torch_lifelong.data.read.unpacked_size", lambda *_: 1)
    monkeypatch.setattr("torch_lifelong.data.io.compression.BLOCK", 10)
    write_table(shops, path := tmp_path / "t.csv.gz")
    size = len(csv(shops).encode())
    assert len(read_table(path, limits=Limits(file_gb=1.01e-9 * size))) == 120
    with pytest.raises(InputError, match="file_gb"):
        read_table(path, limits=Limits(file_gb=0.99e-9 * size))


@pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
def test_a_column_that_only_some_files_have_is_kept(small_pieces, tmp_path):
    early, late = chain(20, 20).drop(columns="price"), chain(20, 20, first=20)
    early.to_csv(tmp_path / "1.csv", index=False)
    late.to_parquet(tmp_path / "2.parquet")
    both = pd.concat([early, late])
    assert_same(encoded(read_table(tmp_path / "*", ROLES)), encoded(both))
    model = model_of(Files(tmp_path / "*", ROLES))
    assert "price" in model.encoding.names
    assert rows_learned(model) == dict.fromkeys(both.shop, 20)


def samples(folder):
    """Return small valid files by name."""
    table = chain(3, 3).assign(**{"2023": 1, "2024": 2.5, "note": 'a "b",\nc'})
    for name in ("t.csv", "t.tsv", "t.csv.gz", "t.csv.zst", "t.csv.zip", "t.parquet"):
        write_table(table, folder / name)
    table.to_json(folder / "t.jsonl", orient="records", lines=True)
    table.to_json(folder / "t.json", orient="records")
    np.savez(folder / "t.npz", x=np.eye(3), y=np.arange(3), task=np.zeros(3))
    with pd.ExcelWriter(folder / "t.xlsx") as book:
        table.sort_values("shop").set_index(["shop", "price"]).to_excel(book, sheet_name="a")
        table.to_excel(book, sheet_name="b", index=False)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def mutated(contents, random):
    pieces = [
        b'"',
        b"'",
        b",",
        b"\n",
        b"\r",
        b"\0",
        b"\xff",
        b"[",
        b"{",
        b"-",
        b"9" * 25,
        b"Z9",
        b"",
    ]
    for _ in range(random.integers(1, 4)):
        start, other = random.integers(0, len(contents) + 1, 2)
        choices = [*pieces, random.bytes(1), contents[other : other + 40]]
        piece = choices[random.integers(len(choices))]
        contents = contents[:start] + piece + contents[start + random.choice([0, 1, len(piece)]) :]
    return contents


def with_a_mutated_member(contents, random):
    """Damage what an archive holds, which its checksums would otherwise keep from the parsers."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(contents)) as old, zipfile.ZipFile(packed, "w") as new:
        names = old.namelist()
        chosen = random.choice([*names, *(name for name in names * 5 if "worksheets" in name)])
        for name in names:
            new.writestr(
                name, mutated(old.read(name), random) if name == chosen else old.read(name)
            )
    return packed.getvalue()


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_table_or_an_input_error(tmp_path):
    files = list(samples(tmp_path).items())
    for seed in range(N_EXAMPLES or 100):
        random, (name, contents) = np.random.default_rng(seed), files[seed % len(files)]
        is_inside = contents.startswith(b"PK") and random.random() < 0.8
        damage = with_a_mutated_member if is_inside else mutated
        (tmp_path / name).write_bytes(damage(contents, random))
        melt = {"value": "amount"} if random.random() < 0.3 else None
        with suppress(InputError):
            assert len(read_table(tmp_path / name, ROLES, melt=melt, limits=Limits(file_gb=0.01)))


@pytest.mark.slow
def test_rows_that_were_learned_are_not_ranked_again(command):
    model_of(chain(4, 10)).save("m")
    pd.concat([chain(4, 10), chain(2, 10, seed=1, first=3)]).to_csv("t.csv", index=False)
    command("suggest", "model=m data.path=t.csv out=next.csv curriculum=infomax")
    ranked = pd.read_csv("next.csv")
    assert set(ranked.task[:2]) == {"s3", "s4"}
    assert ranked.score.isna().tolist() == [False, False, True, True, True]
