import pickle
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_lifelong.core.state.codecs import RecordCodec, encode_many
from torch_lifelong.core.state.records import Rows
from torch_lifelong.core.state.task_map import Json, TaskMap
from torch_lifelong.numerics.summary import stack_padded
from torch_lifelong.utils import store

NAMES = ["", "a", "A", "7", "007", "名前\n", "a\0b", "\ud800", 'x"; DROP']
steps = st.tuples(
    st.sampled_from(["set", "put", "delete", "save", "pickle"]), st.sampled_from(NAMES)
)


@given(st.lists(steps, max_size=25))
def test_a_task_map_is_a_dictionary_whatever_lies_in_its_store(script):
    task_map, plain, copies = TaskMap(Json()), {}, []
    with TemporaryDirectory() as folder:
        path = Path(folder, "store")
        for turn, (step, name) in enumerate(script):
            if step == "set":
                task_map[name] = plain[name] = [turn]
            elif step == "put":
                task_map.put([(name, b"[%d]" % turn)])
                plain[name] = [turn]
            elif step == "delete":
                assert task_map.pop(name, None) == plain.pop(name, None)
            elif step == "save":
                store.write(path, {"t": task_map.changes(task_map.snapshot, "t")}, str(turn))
                task_map.attach(store.Snapshot(path), "t")
            else:
                task_map = pickle.loads(pickle.dumps(task_map))
            copies.append((deepcopy(task_map), dict(plain)))
        for each, expected in copies:
            assert list(each.items()) == list(expected.items())
            assert (each.names, len(each)) == (list(expected), len(expected))
            assert each.names[1:3] == list(expected)[1:3]
            assert [each.get(name) for name in NAMES] == list(map(expected.get, NAMES))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.bool, torch.int64])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (2, 3)])
def test_a_record_comes_back_from_its_bytes(dtype, shape):
    codec, record = (
        RecordCodec(Rows, "cpu"),
        Rows((torch.rand(shape) * 9).to(dtype), torch.eye(3)[1:].T),
    )
    torch.testing.assert_close(codec.decode(codec.encode(record)), record, rtol=0, atol=0)
    assert codec.size(codec.encode(record)) == codec.size(record)


def test_records_in_either_form_stack_and_join_as_tensors_do():
    codec = RecordCodec(Rows, "cpu")
    records = [Rows(torch.rand(n, 2), torch.arange(n)) for n in (3, 1, 3, 5)]
    packed = encode_many([[each.numpy() for each in field] for field in zip(*records, strict=True)])
    assert packed == list(map(codec.encode, records))
    for values in (packed, records, [*packed[:2], *records[2:]]):
        fields = list(zip(*records, strict=True))
        torch.testing.assert_close(codec.stacked(values), Rows(*map(stack_padded, fields)))
        torch.testing.assert_close(codec.joined(values)[0], Rows(*map(torch.cat, fields)))
    assert not codec.stacked([None, packed[0]]).x[0].any()
