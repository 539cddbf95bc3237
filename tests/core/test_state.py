import pytest
import torch

from torch_lifelong.core.state.records import Records, Rows, transaction


def rows(count):
    """Return a record of 16 bytes a row."""
    return Rows(torch.zeros(count, 2), torch.zeros(count, dtype=torch.long))


def test_nbytes_follows_every_change():
    records = Records(Rows)
    records["a"], records["b"] = rows(1), rows(10)
    assert records.nbytes == 16 * 11
    records["a"] = rows(3)
    assert records.nbytes == 16 * 13
    del records["b"]
    assert records.nbytes == 16 * 3
    records.clear()
    assert records.nbytes == 0


def test_nbytes_is_that_of_what_was_loaded():
    saved, records = Records(Rows), Records(Rows)
    saved["a"], records["b"] = rows(2), rows(5)
    records.load_state_dict(saved.state_dict())
    assert records.nbytes == 16 * 2


def test_nbytes_is_rolled_back():
    records = Records(Rows)
    records["a"] = rows(2)

    def grow_and_fail():
        with transaction(records):
            records["b"] = rows(5)
            raise RuntimeError

    with pytest.raises(RuntimeError):
        grow_and_fail()
    assert records.nbytes == 16 * 2
