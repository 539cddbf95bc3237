import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.tables import model_of
from torch_lifelong import Model, load
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import ELLA, Hierarchical, Isolated


def test_predictions_follow_the_rows_in_any_order_of_rows_and_columns(shops):
    model = model_of(shops)
    predicted = model.predict(shops)
    assert (predicted.prediction - shops.sold).std() < 1.1
    assert (predicted.lower < predicted.prediction).all()
    mixed = shops.sample(frac=1, random_state=0).iloc[:, ::-1].drop(columns="sold").assign(extra=1)
    pd.testing.assert_frame_equal(model.predict(mixed).sort_index(), predicted)
    assert model.predict(shops[:0]).shape == (0, 3)


def test_unknown_tasks_and_categories_fall_back_with_a_warning(shops):
    model = model_of(shops)
    with pytest.warns(InputWarning, match="'hull'"):
        unknown = model.predict(shops.assign(shop="hull"))
    known = model.predict(shops)
    assert (unknown.upper - unknown.lower > 2 * (known.upper - known.lower)).all()
    with pytest.warns(InputWarning, match="'west'"):
        assert np.isfinite(model.predict(shops.assign(region="west")).prediction).all()
    with pytest.raises(InputError, match="no column 'price'"):
        model.predict(shops.drop(columns="price"))


def test_the_positive_label_sets_the_probability(shops):
    shops["sold"] = np.where(shops.sold > 40, "many", "few")
    last, first = (model_of(shops, positive=label).predict(shops) for label in (None, "few"))
    assert np.allclose(last.probability, 1 - first.probability)
    assert ((last.probability > 0.5) == (last.prediction == "many")).all()
    assert (last.prediction == shops.sold).mean() > 0.9


@pytest.mark.parametrize("labels", [["low", "mid", "top"], [10, 20, 70]])
def test_multiclass_predictions_are_the_tables_labels(labels, shops):
    shops["sold"] = np.array(labels)[np.digitize(shops.price, [3.5, 6.5])]
    assert (model_of(shops, kind="multiclass").predict(shops).prediction == shops.sold).mean() > 0.9


@pytest.mark.parametrize("make", [Hierarchical, lambda: ELLA(2, sparsity=0.5)])
def test_a_loaded_model_goes_on_as_if_never_saved(make, shops, tmp_path):
    model = model_of(shops[:60], make())
    model.save(tmp_path / "a")
    loaded = load(tmp_path / "a").learn(shops[60:])
    assert loaded.predict(shops).equals(model.learn(shops[60:]).predict(shops))
    assert loaded.encoding.features[0].centre == pytest.approx(shops.price[:60].mean())


def test_a_bad_last_row_stops_the_whole_table(shops):
    model = model_of(shops)
    before = model.predict(shops)
    with pytest.raises(InputError, match="row 119"):
        model.learn(shops.assign(sold=[*shops.sold[:-1], np.inf]))
    assert model.predict(shops).equals(before)


def test_cut_foreign_and_newer_files_are_refused(shops, tmp_path):
    model_of(shops).save(tmp_path)
    file = tmp_path / "model.pt"
    whole = file.read_bytes()
    for contents in (whole[: len(whole) // 2], b"", b"shop,sold"):
        file.write_bytes(contents)
        with pytest.raises(InputError, match="cut short" if contents[9:] else "not written by"):
            load(tmp_path)
    for contents, message in ([1, 2], "not a torch_lifelong model"), ({"format": 99}, "Upgrade"):
        torch.save(contents, file)
        with pytest.raises(InputError, match=message):
            load(tmp_path)


class Own(Isolated):
    pass


def test_a_users_class_is_loaded_only_on_trust(shops, tmp_path):
    model_of(shops, Own()).save(tmp_path)
    with pytest.raises(InputError, match="trust=true"):
        load(tmp_path)
    assert type(load(tmp_path, trust=True).learner) is Own


def test_arrays_of_another_width_are_refused():
    arrays = {"x": np.eye(4, 3), "y": np.arange(4), "task": np.zeros(4)}
    model = Model(Hierarchical()).learn(arrays)
    for use in (model.predict, model.learn):
        with pytest.raises(InputError, match="4 columns"):
            use(arrays | {"x": np.eye(4)})


def test_rows_of_totals_or_units_are_not_predicted(shops):
    model = model_of(shops)
    for row, cause in (["Total", 600, "", 1], "total"), (["york", "€", "", ""], "not a number"):
        with pytest.raises(InputError, match=cause):
            model.predict(pd.concat([shops, pd.DataFrame([row], columns=shops.columns)]))
    assert model.predict(shops.assign(region=shops.region + ".")).equals(model.predict(shops))
