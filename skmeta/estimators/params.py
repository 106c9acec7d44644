"""What each parameter may be, checked from one table."""

import math
from collections.abc import Callable
from dataclasses import field
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch


class Rule(NamedTuple):
    wording: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wording}, or {other.wording}", lambda v: self.accepts(v) or other.accepts(v)
        )


def one_of(*options: str | None) -> Rule:
    wording = " or ".join(map(repr, options))
    return Rule(wording, lambda v: (v is None or isinstance(v, str)) and v in options)


def integer(least: int, most: int) -> Rule:
    return Rule(
        f"an integer from {least} to {most:,}",
        lambda v: isinstance(v, Integral) and not isinstance(v, bool) and least <= int(v) <= most,
    )


def number(wording: str, accepts: Callable[[float], bool]) -> Rule:
    return Rule(
        wording, lambda v: isinstance(v, Real) and not isinstance(v, bool) and accepts(float(v))
    )


def of_type(wording: str, *types: type) -> Rule:
    return Rule(wording, lambda v: isinstance(v, types))


def fixed(value: Any) -> Any:
    """Turns an inherited parameter into a constant of the subclass."""
    return field(default=value, init=False)


def _is_device(value: Any) -> bool:
    try:
        return isinstance(value, str | torch.device) and torch.device(value) is not None
    except RuntimeError:
        return False


def _is_patterns(value: Any) -> bool:
    patterns = [value] if isinstance(value, str) else value
    return isinstance(patterns, list | tuple) and {type(p) for p in patterns} == {str}


AUTO = one_of("auto")
NONE = one_of(None)
FLAG = of_type("True or False", bool, np.bool_)
POSITIVE = number("a positive number", lambda v: 0 < v < math.inf)
WEIGHT = number("a finite number, at least 0", lambda v: 0 <= v < math.inf)
SHARE = number("a share between 0 and 1", lambda v: 0 < v < 1)

COMMON_RULES = {
    "module": Rule("a torch.nn.Module, as a class or an instance", callable) | NONE,
    "module_params": of_type("a dict", dict) | NONE,
    "adapt_params": Rule("'head', 'all' or a list of name patterns", _is_patterns),
    "inner_steps": integer(0, 100_000),
    "inner_lr": POSITIVE | AUTO,
    "head_init": one_of("auto", "prototype", "cosine", "learned"),
    "label_space": one_of("auto", "shared", "per_task"),
    "support_size": integer(1, 10**9) | SHARE | NONE,
    "prior_size": number("a share from 0 to 1", lambda v: 0 <= v <= 1) | AUTO,
    "prior_std": WEIGHT | AUTO,
    "max_epochs": integer(0, 10**6) | AUTO,
    "batch_size": integer(1, 10**6),
    "max_queries": integer(1, 10**9) | AUTO | NONE,
    "lr": POSITIVE,
    "optimizer": Rule("a torch optimizer class", callable),
    "optimizer_params": of_type("a dict", dict) | NONE,
    "callbacks": of_type("a list of skorch callbacks", list, tuple) | NONE,
    "device": Rule("a torch device, such as 'cuda' for a GPU", _is_device) | AUTO,
    "verbose": integer(0, 1000) | FLAG,
    "n_jobs": Rule("an integer other than 0", lambda v: isinstance(v, Integral) and v != 0) | NONE,
    "distributed": FLAG,
}


def check_params(estimator: Any) -> None:
    for name, value in estimator.get_params(deep=False).items():
        rule = estimator._rules.get(name)
        if rule is not None and not rule.accepts(value):
            options = rule.wording.split("'")[1::2]
            close = get_close_matches(value, options, 1) if isinstance(value, str) else []
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{name} must be {rule.wording}; got {value!r}.{hint}")
