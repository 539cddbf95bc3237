import torch

from torch_lifelong import Model
from torch_lifelong.learners import Hierarchical, Isolated


def encoded(table, **settings):
    return Model(Isolated(), "shop", "sold", **settings).tasks(table)


def assert_same(tasks, expected):
    assert [task.name for task in tasks] == [task.name for task in expected]
    for task, other in zip(tasks, expected, strict=True):
        assert torch.equal(task.x, other.x)
        assert torch.equal(task.y, other.y)


def csv(table, **options):
    return table.to_csv(index=False, **options)


def model_of(table, learner=None, **settings):
    return Model(learner or Hierarchical(), "shop", "sold", **settings).learn(table)
