"""The one path from a table to a learner."""

import warnings
from copy import copy

import pandas as pd
import pytest
import torch

from tests.support.tables import chain, model_of, rows_learned
from torch_lifelong import Model, Task, load
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.extractors import Concatenated
from torch_lifelong.learners import EWALL, Auto, Hierarchical, Isolated
from torch_lifelong.model.pipeline import ReadOptions
from torch_lifelong.representations import Backbones

TABLE = chain(4, 10).assign(id=range(40), day=[day // 4 for day in range(40)])


def state(model):
    """All that learning can change, as plain values."""
    pipeline = model.pipeline
    tensors = {key: repr(value.tolist()) for key, value in model.learner.state_dict().items()}
    seen = dict(pipeline.seen.rows.items()), pipeline.seen.n_tables
    return tensors, seen, model.encoding, dict(pipeline.statistics), model.learner.schema


def test_preparing_a_first_table_changes_nothing():
    model = Model(Auto(), "shop", "sold", key="id", time="day")
    before = state(model)
    prepared = model.pipeline.prepare(TABLE)
    assert state(model) == before
    assert [task.name for task in prepared.tasks] == TABLE.shop.unique().tolist()
    assert (prepared.tasks[0].schema.time, prepared.tasks[0].schema.key) == (-2, -1)


def test_preparing_a_table_that_widens_and_corrects_changes_nothing_and_warns_of_nothing():
    model = model_of(TABLE, Auto(), key="id")
    before = state(model)
    later = TABLE[:5].assign(region="east", sold=7.5, size=range(5))
    with warnings.catch_warnings(action="error"):
        prepared = model.pipeline.prepare(later, ReadOptions(add=["size"]))
    assert state(model) == before
    assert [(notice.code, notice.count) for notice in prepared.notices] == [("replaced_rows", 5)]

    with pytest.warns(InputWarning) as caught:
        model.pipeline.learn(prepared)
    assert "changed in 5 rows" in str(caught[0].message)
    assert {"size", "region = east"} <= set(model.encoding.names)
    assert rows_learned(model) == TABLE.shop.value_counts().to_dict()


def test_preparing_leaves_a_bank_of_extractors_without_widths():
    bank = Concatenated({"a": torch.nn.Linear(4, 2), "b": torch.nn.Linear(4, 3)})
    model = Model(EWALL(backbones := Backbones()), "shop", "sold", extractor=bank)
    prepared = model.pipeline.prepare(TABLE)
    assert not backbones.widths
    model.pipeline.learn(prepared)
    assert backbones.widths == {"a": 2, "b": 3}


def test_encoding_tasks_does_not_change_the_learner():
    model = Model(Auto(), "shop", "sold", time="day")
    before = state(model)
    tasks = model.tasks(TABLE)
    assert state(model)[::4] == before[::4]
    model.learner.learn_many(tasks)
    expected = model_of(TABLE, Auto(), time="day").predict(TABLE)
    pd.testing.assert_frame_equal(model.predict(TABLE), expected)


def test_only_the_tasks_learned_before_a_failure_are_committed():
    pipeline = Model(Isolated(), "shop", "sold").pipeline
    prepared = pipeline.prepare(TABLE)

    def learn_one_and_fail():
        with pipeline.learning(prepared) as changes:
            changes.learned.append(pipeline.learner.learn(prepared.tasks[0]).task.name)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        learn_one_and_fail()
    again = pipeline.prepare(TABLE)
    assert [task.name for task in again.tasks] == [task.name for task in prepared.tasks][1:]
    assert pipeline.statistics["price"][0] == 10


def test_learn_and_prequential_remember_the_same():
    whole, replayed = (Model(Hierarchical(), "shop", "sold") for _ in range(2))
    whole.learn(TABLE)
    replayed.prequential(TABLE, 7)
    assert state(whole)[1:4] == state(replayed)[1:4]


def test_a_bad_batch_size_leaves_a_model_without_an_encoding():
    model = Model(Isolated(), "shop", "sold")
    with pytest.raises(InputError, match="batch must be"):
        model.prequential(TABLE, 0)
    assert model.encoding is None


def test_the_notices_before_an_error_are_given_with_it():
    table = TABLE.assign(sold=TABLE.sold.mask(TABLE.index == 3), price=1e200)
    with pytest.warns(InputWarning, match="1 rows have no"), pytest.raises(InputError):
        Model(Isolated(), "shop", "sold").pipeline.prepare(table)


def test_read_options_set_the_notation_of_one_table_alone():
    model = Model(Isolated(), "shop", "sold", scale=False)
    table = pd.DataFrame({"shop": "a", "price": ["1,250", "2,500"], "sold": [1.5, 2.25]})
    for decimal, expected in {"comma": [1.25, 2.5], "point": [1250, 2500]}.items():
        prepared = model.pipeline.prepare(table, ReadOptions(decimal=decimal))
        assert prepared.rows.locale.numbers(prepared.rows.column("price")).tolist() == expected
    assert model.decimal is None


def test_tasks_that_are_rebuilt_by_hand_keep_the_models_roles():
    table = TABLE.assign(sold=(TABLE.sold.abs() * 5).round(), size=TABLE.id % 3 + 1.0)
    model = Model(Auto(), "shop", "sold", exposure="size")
    model.learner.learn_many([Task(t.name, t.x, t.y, t.kind) for t in model.tasks(table)])
    expected = model_of(table, Auto(), exposure="size").predict(table)
    pd.testing.assert_frame_equal(model.predict(table), expected)


def test_a_shallow_copy_has_its_own_settings():
    model = Model(learner := Isolated(), "shop", "sold")
    other = copy(model)
    other.learner, other.decimal = Hierarchical(), "comma"
    assert (model.learner, model.decimal) == (learner, None)
    assert other.pipeline.decimal == "comma"


@pytest.mark.parametrize("name", ["rows.csv", "rows.xlsx", "notes"])
def test_saving_does_not_erase_a_file_that_is_not_a_model(name, tmp_path):
    file, model = tmp_path / name, model_of(TABLE, Isolated())
    (TABLE.to_excel if name.endswith("xlsx") else TABLE.to_csv)(file)
    before = file.read_bytes()
    with pytest.raises(InputError, match="is not a model, and saving would erase it"):
        model.save(file)
    assert file.read_bytes() == before
    model.save(file, overwrite=True)
    model.save(file)
    assert load(file).learner.names == model.learner.names
