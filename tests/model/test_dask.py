"""Dask DataFrames, on clusters that listen on loopback."""

import os
import pickle
import signal

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from dask.distributed import Client

from tests.support.tables import chain, model_of, rmse, rows_learned
from torch_lifelong import load
from torch_lifelong.data.dedup import seen
from torch_lifelong.data.large.chunks import Files
from torch_lifelong.data.large.dask import partitioned
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Auto, Hierarchical, Isolated, Pooled
from torch_lifelong.model.large import dask as cluster

pytestmark = pytest.mark.slow
TABLE, LATER = chain(), chain(seed=1)
COUNTS = TABLE.shop.value_counts().to_dict()
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}


@pytest.fixture
def client():
    with Client(processes=False, protocol="tcp", **LOOPBACK) as opened:
        yield opened


def parts(table, n=4):
    return dd.from_pandas(table.reset_index(drop=True), npartitions=n)


@pytest.mark.parametrize("make", [Hierarchical, ELLA, Isolated, Pooled, Auto])
def test_shards_give_the_model_that_memory_does(client, make):
    expected = rmse(model_of(TABLE, make()), LATER)
    for table in (TABLE, TABLE.sort_values("shop"))[: 1 if make is Auto else 2]:
        model = model_of(parts(table, 7), make())
        assert rows_learned(model) == COUNTS
        assert rmse(model, LATER) == pytest.approx(expected, rel=0.005)
    pd.testing.assert_frame_equal(model.predict(parts(LATER)).compute(), model.predict(LATER))


def test_labels_are_learned_and_predicted_alike(client):
    table, later = (
        each.assign(sold=(each.sold > 0).map({True: "y", False: "n"})) for each in (TABLE, LATER)
    )
    found = model_of(parts(table)).predict(parts(later)).compute()
    expected = model_of(table).predict(later)
    assert (found.probability - expected.probability).abs().mean() < 0.02
    assert (found.prediction == expected.prediction).mean() > 0.97


def test_only_statistics_and_the_latest_hashes_travel_for_large_tasks(client, monkeypatch):
    absorb, sizes = cluster._absorb, []
    monkeypatch.setattr(seen, "HASHED_ROWS", 0)
    monkeypatch.setattr(seen, "LATEST_ROWS", 32)

    def measuring(model, reduced, **options):
        sizes.append(len(pickle.dumps(reduced)))
        absorb(model, reduced, **options)

    monkeypatch.setattr(cluster, "_absorb", measuring)
    monkeypatch.setattr(dd.DataFrame, "shuffle", None)
    table = chain(5, 20_000)
    assert rows_learned(model_of(parts(table))) == table.shop.value_counts().to_dict()
    assert max(sizes) < 15_000


@pytest.mark.parametrize("make", [Hierarchical, Isolated])
def test_a_model_goes_on_and_knows_the_rows_that_come_again(client, make, tmp_path):
    model_of(parts(TABLE.sort_values("shop", kind="stable"), 7), make()).save(tmp_path, store=True)
    with pytest.warns(InputWarning, match="came in an earlier table"):
        model = load(tmp_path).learn(parts(pd.concat([TABLE, LATER])))
    assert rows_learned(model) == dict.fromkeys(COUNTS, 60)


def test_a_row_is_corrected_under_its_key(client):
    table = chain(9, 9).assign(id=range(81))
    model = model_of(table, Auto(), key="id")
    with pytest.warns(InputWarning) as caught:
        model.learn(parts(table.assign(sold=table.sold.mask(table.id == 40, 7.5)), 2))
    assert any("replace the earlier ones" in str(each.message) for each in caught)
    assert 7.5 in model.learner.rows_of(table.shop[40]).y
    assert sum(rows_learned(model).values()) == 81


def test_files_overlap_and_differ_as_they_may_in_memory(client, tmp_path):
    TABLE[:900].assign(extra=1).to_csv(tmp_path / "1.csv", index=False)
    pd.concat([TABLE[:900], LATER[:900]]).to_csv(tmp_path / "2.csv", index=False)
    LATER[900:].to_csv(tmp_path / "3.csv", index=False, sep=";", decimal=",")
    with pytest.warns(InputWarning, match="earlier table|left out"):
        found = model_of(partitioned(Files(tmp_path / "*.csv")))
    assert rows_learned(found) == pd.concat([TABLE[:900], LATER]).shop.value_counts().to_dict()


def test_a_bad_cell_on_a_worker_is_named_and_changes_nothing(client):
    model = model_of(chain(9, 9, first=100))
    with pytest.raises(InputError, match="'price', row 1777:"):
        model.learn(parts(TABLE.assign(price=TABLE.price.mask(TABLE.index == 1777, 1e200))))
    assert len(model.learner.names) == 9


def test_without_a_cluster_the_partitions_are_streamed():
    assert rows_learned(model_of(parts(TABLE))) == COUNTS


def test_the_commands_use_a_scheduler(client, command, monkeypatch):
    monkeypatch.setattr("torch_lifelong.data.large.chunks.CHUNK_CELLS", 2000)
    monkeypatch.setattr("torch_lifelong.model.large.source.HOLDOUT_ROWS", 200)
    TABLE.to_parquet("t.parquet", row_group_size=200)
    LATER[:900].to_csv("1.csv", index=False)
    LATER[900:].iloc[:, ::-1].to_csv("2.csv", index=False)
    engine = f"engine=dask engine.address={client.scheduler.address}"
    command(
        "train", "data.path=t.parquet data.task=shop data.target=sold learner=ella out=a", engine
    )
    command("update", "model=a data.path=t.parquet", engine)
    assert rows_learned(load("a")) == COUNTS
    command("predict", "model=a data.path=*.csv out=p.tsv", engine)
    pd.testing.assert_frame_equal(
        pd.read_csv("p.tsv", sep="\t"), LATER.join(load("a").predict(LATER))
    )


def test_a_killed_worker_loses_nothing_and_no_row_counts_twice(monkeypatch):
    absorb, killed = cluster._absorb, []
    forked = {"distributed.worker.multiprocessing-method": "forkserver"}
    with dask.config.set(forked), Client(**LOOPBACK) as client:
        victim = min(client.run(os.getpid).values())

        def absorbing(*arguments, **options):
            if not killed:
                os.kill(victim, signal.SIGKILL)
                killed.append(victim)
            absorb(*arguments, **options)

        monkeypatch.setattr(cluster, "_absorb", absorbing)
        model = model_of(parts(TABLE, 12))
        assert victim not in client.run(os.getpid).values()
    assert rows_learned(model) == COUNTS
    assert rmse(model, LATER) == pytest.approx(rmse(model_of(TABLE), LATER), rel=0.005)
