"""Boosted trees: fitted by LightGBM, and kept as tensors, which load and export without it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

FOLDS = 4  # The number of cross-validation folds. The forest is the mean of their models.
MAX_ROUNDS = 200  # The most trees in each fold's model.
PATIENCE = 10  # Boosting stops after this many rounds without a lower held-out error.
DEPTH = 6  # The greatest depth of a tree, and so the number of steps in evaluating a forest.
SETTINGS = {
    "objective": "regression",
    "learning_rate": 0.1,
    "num_leaves": 12,
    "max_depth": DEPTH,
    "min_data_in_leaf": 10,
    "lambda_l2": 10,
    "max_bin": 127,
    "boost_from_average": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


class Forest(NamedTuple):
    """The nodes of all trees, one after another. A leaf's children are itself."""

    roots: Tensor
    features: Tensor
    thresholds: Tensor
    children: Tensor  # (nodes, 2) the next node for a value up to the threshold, and above it
    values: Tensor

    @classmethod
    def of(cls, trees: list[dict[str, Any]], like: Tensor) -> "Forest":
        """Read trees as ``Booster.dump_model`` gives them."""
        nodes, children = list(trees), []
        for index, node in enumerate(nodes):  # breadth first: the list grows as it is read
            if "left_child" in node:
                children.append((len(nodes), len(nodes) + 1))
                nodes += [node["left_child"], node["right_child"]]
            else:
                children.append((index, index))
        return cls(
            torch.arange(len(trees), device=like.device),
            like.new_tensor([node.get("split_feature", 0) for node in nodes], dtype=torch.long),
            like.new_tensor([node.get("threshold", 0.0) for node in nodes]),
            like.new_tensor(children, dtype=torch.long),
            like.new_tensor([node.get("leaf_value", 0.0) for node in nodes]),
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Sum the trees over rows ``(..., k)``."""
        nodes = self.roots.expand(*x.shape[:-1], -1)
        for _ in range(DEPTH):
            above = x.gather(-1, self.features[nodes]) > self.thresholds[nodes]
            nodes = self.children.flatten()[2 * nodes + above]
        return self.values[nodes].sum(-1)


def boost(x: Tensor, y: Tensor, weights: Tensor, folds: Tensor) -> tuple[Forest, Tensor]:
    """Fit trees without each fold. Return their mean, and each row's out-of-fold prediction."""
    import lightgbm  # slow to import

    std, centre = torch.std_mean(y, correction=0)
    scaled = (y - centre) / std.clamp_min(1e-300)
    rows, labels, counts, fold = (part.numpy(force=True) for part in (x, scaled, weights, folds))
    splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in np.unique(fold)]
    data = lightgbm.Dataset(rows, labels, weight=counts, params=SETTINGS)
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    cv: Any = lightgbm.cv(
        SETTINGS, data, MAX_ROUNDS, splits, callbacks=[stop], return_cvbooster=True
    )
    boosters, rounds = cv["cvbooster"].boosters, cv["cvbooster"].best_iteration
    held_out, trees = np.zeros(len(rows)), []
    for booster, (_, test) in zip(boosters, splits, strict=True):
        held_out[test] = booster.predict(rows[test], num_iteration=rounds, num_threads=1)
        trees += [tree["tree_structure"] for tree in booster.dump_model(rounds)["tree_info"]]
    forest = Forest.of(trees, y)
    values = centre / len(trees) + std / len(boosters) * forest.values
    return forest._replace(values=values), centre + std * y.new_tensor(held_out)
