"""LightGBM's text of some trees, read strictly and written anew with only what predicts.

Its own text lists each feature's extremes, and its reader trusts every index. So it is never
stored as it came, and LightGBM never gets a file's text.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_ON_NUMBERS = {0, 2, 4, 6, 8, 10}  # The kinds of split, by where each sends gaps.
_AT_ZERO = 1e-30  # LightGBM parts 0 from other values by thresholds below this.


class Tree(NamedTuple):
    """One tree, under LightGBM's names. A child below 0 is a leaf, counted from -1."""

    split_feature: list[int]
    threshold: list[float]
    decision_type: list[int]
    left_child: list[int]
    right_child: list[int]
    leaf_value: list[float]

    @classmethod
    def read(cls, text: str, n_features: int) -> "Tree":
        """Read one tree, and refuse it unless every path ends at a leaf."""
        lines = _named_lines(text)
        kinds = (int, float, int, int, int, float)
        columns = zip(kinds, cls._fields, strict=True)
        tree = cls(*(list(map(kind, lines[name].split())) for kind, name in columns))
        n_splits = len(tree.leaf_value) - 1
        children = [*enumerate(tree.left_child), *enumerate(tree.right_child)]
        if not (
            all(len(column) == n_splits for column in tree[:-1])
            and all(0 <= feature < n_features for feature in tree.split_feature)
            and all(node < child < n_splits or 0 <= ~child <= n_splits for node, child in children)
            and _ON_NUMBERS.issuperset(tree.decision_type)
            and all(map(math.isfinite, tree.leaf_value))
            and not any(map(math.isnan, tree.threshold))
        ):
            raise ValueError("a tree is malformed")
        return tree

    def text(self) -> str:
        """Return the tree's lines."""
        lines = [f"{name}={' '.join(map(repr, each))}\n" for name, each in self._asdict().items()]
        return f"num_leaves={len(self.leaf_value)}\nnum_cat=0\n{''.join(lines)}"


@dataclass(frozen=True)
class Forest:
    """Trees whose leaves add up. They take turns among the outputs."""

    n_features: int
    n_outputs: int
    trees: list[Tree]

    @classmethod
    def read(cls, text: str) -> "Forest":
        """Read LightGBM's text, or raise a ValueError."""
        try:
            header, *parts = text[: text.index("\nend of trees")].split("\nTree=")
            lines = _named_lines(header)
            n_features = len(lines["feature_names"].split())
            n_outputs = int(lines["num_tree_per_iteration"])
            trees = [Tree.read(part, n_features) for part in parts]
        except (KeyError, ValueError) as error:
            raise ValueError(f"the trees cannot be read: {error}") from None
        if not (n_features and 0 < n_outputs <= len(trees) and len(trees) % n_outputs == 0):
            raise ValueError("the trees do not match their outputs")
        return cls(n_features, n_outputs, trees)

    def text(self) -> str:
        """Return text that LightGBM reads."""
        header = (
            f"tree\nversion=v4\nnum_class={self.n_outputs}\n"
            f"num_tree_per_iteration={self.n_outputs}\nlabel_index=0\n"
            f"max_feature_idx={self.n_features - 1}\n"
            f"feature_names={' '.join(map(str, range(self.n_features)))}\n"
            f"feature_infos={' '.join(['none'] * self.n_features)}\n"
        )
        trees = [f"\nTree={number}\n{tree.text()}" for number, tree in enumerate(self.trees)]
        return f"{header}{''.join(trees)}\nend of trees\n"

    def with_round_thresholds(self, features: np.ndarray) -> "Forest":
        """Move each threshold to a round number that splits these rows as it did.

        LightGBM's lies halfway between two rows' values, so that either gives the other away.
        """
        splits = {pair for tree in self.trees for pair in zip(*tree[:2], strict=True)}
        columns = {j: np.unique(features[:, j]).astype(np.float64) for j in dict(splits)}
        moved = {(feature, at): _round_between(columns[feature], at) for feature, at in splits}
        trees = [
            tree._replace(threshold=[moved[pair] for pair in zip(*tree[:2], strict=True)])
            for tree in self.trees
        ]
        return replace(self, trees=trees)


def _round_between(values: np.ndarray, threshold: float) -> float:
    """Return a round number in the middle half of the gap that the threshold lies in."""
    place = values.searchsorted(threshold, "right")
    if abs(threshold) < _AT_ZERO or not 0 < place < len(values):
        return threshold
    low, high = values[place - 1 : place + 1].tolist()
    if not math.isfinite(high - low):
        return threshold
    step = 2.0 ** math.floor(math.log2(high - low) - 1)
    rounded = round((low + high) / 2 / step) * step
    return rounded if rounded < high else low


def _named_lines(text: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in text.split("\n"))
