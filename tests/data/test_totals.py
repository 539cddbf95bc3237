"""Rows of totals are left out or refused, and real rows with such a name are learned."""

import numpy as np
import pandas as pd
import pytest

from tests.support.tables import assert_same, encoded, model_of, rows_learned
from torch_lifelong import Model
from torch_lifelong.data.large.chunks import Files
from torch_lifelong.errors import InputError, InputWarning
from torch_lifelong.learners import Hierarchical, Isolated

MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug"]


def sales(seed=0, shops=("york", "hull", "bath", "ely")):
    random, n = np.random.default_rng(seed), 8 * len(shops)
    return pd.DataFrame(
        {
            "shop": np.repeat(shops, 8),
            "month": MONTHS * len(shops),
            "visits": random.integers(50, 500, n),
            "sold": (np.repeat(random.uniform(20, 60, len(shops)), 8) + random.normal(0, 5, n)),
        }
    ).round(1)


def summed(rows, how="sum", **labels):
    values = rows[["visits", "sold"]].agg(how).round(1)
    return pd.DataFrame([{"shop": "", "month": "", **labels, **values}])


def by_shop(table, total, *, above=False):
    blocks = [(rows, total(name, rows)) for name, rows in table.groupby("shop", sort=False)]
    return pd.concat([part for pair in blocks for part in pair[:: -1 if above else 1]])


def by_month(table, word):
    months = table.groupby("month", sort=False)
    return pd.concat([table, *(summed(rows, shop=word, month=name) for name, rows in months)])


LAYOUTS = {
    "grand total": lambda t: pd.concat([t, summed(t, shop="Grand Total")]),
    "first row": lambda t: pd.concat([summed(t, shop="TOTAL:"), t]),
    "in a category": lambda t: by_shop(t, lambda n, r: summed(r, shop=n, month="Total")),
    "above": lambda t: by_shop(t, lambda n, r: summed(r, shop=n, month="Summe"), above=True),
    "no task beside it": lambda t: by_shop(t, lambda n, r: summed(r, month="Sous-total")),
    "after the name": lambda t: by_shop(t, lambda n, r: summed(r, shop=f"{n} Total")),
    "before the name": lambda t: by_shop(t, lambda n, r: summed(r, shop=f"Итого {n}")),
    "without a space": lambda t: by_shop(t, lambda n, r: summed(r, shop=f"{n}合計")),
    "no word": lambda t: by_shop(t, lambda n, r: summed(r, shop=n)),
    "means": lambda t: by_shop(t, lambda n, r: summed(r, "mean", shop=n, month="Average")),
    "a mean called total": lambda t: pd.concat([t, summed(t, "mean", shop="Total")]),
    "sum and mean": lambda t: by_shop(
        t,
        lambda n, r: pd.concat(
            [summed(r, shop=n, month="Sum"), summed(r, "mean", shop=n, month="Mean")]
        ),
    ),
    "two levels": lambda t: pd.concat(
        [by_shop(t, lambda n, r: summed(r, shop=n, month="Total")), summed(t, shop="Total")]
    ),
    "a task of totals": lambda t: by_month(t, "All shops"),
    "margins": lambda t: by_shop(by_month(t, "All"), lambda n, r: summed(r, shop=n, month="All")),
    "at the end": lambda t: pd.concat(
        [t, *(summed(r, shop=n, month="Year total") for n, r in t.groupby("shop"))]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("as_text", [False, True])
def test_totals_are_left_out_wherever_they_stand(layout, as_text):
    saved = LAYOUTS[layout](clean := sales()).reset_index(drop=True)
    if as_text:
        saved = saved.assign(sold=saved.sold.astype(str).str.replace(".", ",") + " €")
    with pytest.warns(InputWarning, match=f"{len(saved) - len(clean)} rows are totals"):
        assert_same(encoded(saved), encoded(clean))


def test_a_total_in_the_time_column_is_left_out():
    clean = sales().assign(month=[f"2024-0{month}-01" for month in range(1, 9)] * 4)
    with pytest.warns(InputWarning, match="4 rows are totals"):
        tasks = encoded(LAYOUTS["in a category"](clean), time="month")
    assert_same(tasks, encoded(clean, time="month"))


def test_the_total_of_a_rate_is_known_by_the_sums_beside_it():
    clean, saved = (
        table.assign(sold=table.sold / table.visits)
        for table in (sales(), LAYOUTS["in a category"](sales()))
    )
    with pytest.warns(InputWarning, match="4 rows are totals"):
        assert_same(encoded(saved), encoded(clean))


@pytest.mark.parametrize("layout", ["grand total", "in a category", "after the name"])
@pytest.mark.parametrize("factor", [1.05, 1.7])
def test_totals_that_do_not_add_up_are_refused(layout, factor):
    saved = LAYOUTS[layout](sales()).reset_index(drop=True)
    is_total = (saved.shop + saved.month).str.contains("Total")
    saved.loc[is_total, ["visits", "sold"]] *= factor
    with pytest.raises(InputError, match=r"Total' seems to mark.*data.categorical=\[(shop|month)"):
        encoded(saved)


@pytest.mark.parametrize("column", ["shop", "month"])
def test_the_setting_that_the_refusal_names_keeps_the_rows(column):
    table = sales(shops=("a", "b", "c", "d")).replace({"d": "Total"} if column == "shop" else {})
    table = table if column == "shop" else table.replace({"Aug": "Total"})
    table.loc[table[column] == "Total", "visits"] = np.nan
    with pytest.raises(InputError, match=rf"categorical=\[{column}\]"):
        encoded(table)
    with pytest.warns(InputWarning, match="'visits' is missing"):
        assert sum(map(len, encoded(table, categorical=[column]))) == 32


@pytest.mark.parametrize("word", ["Total", "Average", "All", "Total Access"])
@pytest.mark.parametrize("kind", ["amounts", "counts", "centred", "yes or no"])
def test_real_tasks_and_categories_of_such_names_are_learned(word, kind):
    for seed in range(4):
        table, random = sales(seed), np.random.default_rng(seed)
        if kind != "amounts":
            values = {"counts": random.poisson(2, 32), "centred": random.normal(size=32)}
            table["sold"] = values.get(kind, random.integers(0, 2, 32))
        table = table.sample(frac=1, random_state=seed) if seed % 2 else table
        for old in ("ely", "Aug"):
            rows = Model(Isolated(), "shop", "sold").rows_to_learn(
                table.replace({old: word}), repeats=True
            )
            assert len(rows) == 32


def test_a_real_task_called_total_is_told_from_the_grand_total():
    clean = sales(shops=("Esso", "Shell", "Total", "BP"))
    for word in ("Total", "Grand total"):
        with pytest.warns(InputWarning, match="1 rows are totals"):
            assert_same(encoded(pd.concat([clean, summed(clean, shop=word)])), encoded(clean))


def test_a_known_task_called_total_may_equal_a_sum_by_chance():
    model = model_of(sales(shops=("Esso", "Shell", "Total"))[["shop", "sold"]])
    night = pd.DataFrame({"shop": ["Esso", "Shell", "Total"], "sold": [1, 2, 3]})
    assert rows_learned(model.learn(night)) == {"Esso": 9, "Shell": 9, "Total": 9}


def test_a_grade_between_two_others_is_no_mean():
    table = pd.DataFrame({"shop": np.repeat(list("abcdefgh"), 3), "sold": [1, 2, 3] * 8})
    assert sum(map(len, encoded(table.assign(grade=["poor", "average", "good"] * 8)))) == 24


@pytest.mark.parametrize("layout", ["two levels", "after the name"])
def test_totals_are_left_out_of_a_table_that_is_read_in_pieces(layout, small_pieces, tmp_path):
    clean = sales(shops=[f"s{number}" for number in range(60)])
    LAYOUTS[layout](clean).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(InputWarning, match="rows are totals"):
        model = model_of(Files(tmp_path / "t.csv", ["shop", "sold"]))
    assert rows_learned(model) == dict.fromkeys(clean.shop, 8)
    assert "Total" not in " ".join(model.encoding.names)


def test_a_task_that_is_named_only_in_its_first_row_is_filled_in(small_pieces, tmp_path):
    clean = sales()
    clean.insert(0, "region", np.repeat(["north", "south"], 16))
    saved = clean.assign(**{c: clean[c].mask(clean[c].duplicated()) for c in ("region", "shop")})
    assert_same(encoded(saved), encoded(clean))
    saved.to_csv(tmp_path / "t.csv", index=False)
    model = model_of(clean)
    assert model.predict(tmp_path / "t.csv").prediction.tolist() == pytest.approx(
        model.predict(clean).prediction.tolist()
    )
    with pytest.raises(InputError, match="engine=memory"):
        Model(Hierarchical(), "shop", "sold").learn(Files(tmp_path / "t.csv", ["shop", "sold"]))


def test_tasks_that_are_missing_at_random_are_not_filled_in(shops):
    is_missing = np.random.default_rng(0).random(120) < 0.6
    is_missing[0] = False
    with pytest.warns(InputWarning, match="rows have no"):
        tasks = encoded(shops.assign(shop=shops.shop.mask(is_missing)))
    assert_same(tasks, encoded(shops[~is_missing]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch_lifelong.errors.InputWarning")
def test_totals_are_left_out_of_the_sheets_that_dask_reads(tmp_path):
    from dask.distributed import Client

    from torch_lifelong.data.large.dask import partitioned

    clean = sales()
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for name, rows in LAYOUTS["in a category"](clean[:24]).groupby("shop"):
            rows.to_excel(book, sheet_name=name, index=False)
    LAYOUTS["grand total"](clean[24:]).assign(note="x").to_csv(tmp_path / "t.csv", index=False)
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1}
    with Client(processes=False, protocol="tcp", **loopback):
        model = model_of(partitioned(Files(tmp_path / "t.*", ["shop", "sold"])))
    assert rows_learned(model) == dict.fromkeys(clean.shop, 8)


@pytest.mark.parametrize("name", ["All the King's Men", "Total Raisin Bran", "All"])
def test_a_row_that_equals_its_neighbour_or_a_sum_in_one_feature_is_real(name):
    table = sales().assign(month=[f"item {number}" for number in range(32)])
    table.loc[1] = ["york", name, *table.loc[0, ["visits", "sold"]]]
    assert len(Model(Isolated(), "shop", "sold").rows_to_learn(table, repeats=True)) == 32


def test_a_declared_category_keeps_a_name_that_adds_up():
    table = LAYOUTS["in a category"](sales()).replace({"Total": "All year"})
    model = Model(Isolated(), "shop", "sold", categorical="month")
    assert len(model.rows_to_learn(table, repeats=True)) == 36


def test_empty_cells_beside_small_whole_numbers_are_no_totals():
    table = pd.DataFrame({"shop": "a", "sold": [1, 1, 2] * 4, "age": [31, 45, np.nan] * 4})
    assert len(Model(Isolated(), "shop", "sold").rows_to_learn(table, repeats=True)) == 12
