"""The rules for what each parameter of an estimator may be, and the check that applies them."""

import math
from collections.abc import Callable
from dataclasses import field
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch


class Rule(NamedTuple):
    """A Rule says which values one parameter takes. ``a | b`` takes those of either rule."""

    wording: str  # Completes "... must be".
    accepts: Callable[[Any], bool]
    options: tuple[str, ...] = ()  # The strings that it takes, to guess what a typo meant.

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(
            f"{self.wording}, or {other.wording}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.options + other.options,
        )


def one_of(*options: str | None) -> Rule:
    """Return the rule that takes just these values."""

    def accepts(value: Any) -> bool:
        return (value is None or isinstance(value, str)) and value in options

    strings = tuple(option for option in options if option is not None)
    return Rule(" or ".join(map(repr, options)), accepts, strings)


def integer(least: int, most: int) -> Rule:
    """Return the rule that takes the integers in this range, but no booleans."""

    def accepts(value: Any) -> bool:
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        return is_integer and least <= int(value) <= most

    return Rule(f"an integer from {least} to {most:,}", accepts)


def number(wording: str, is_in_range: Callable[[float], bool]) -> Rule:
    """Return the rule that takes the real numbers in a range, but no booleans."""

    def accepts(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and is_in_range(float(value))

    return Rule(wording, accepts)


def of_type(wording: str, *types: type) -> Rule:
    """Return the rule that takes any instance of these types."""
    return Rule(wording, lambda value: isinstance(value, types))


def fixed(value: Any) -> Any:
    """Turn an inherited parameter into a constant of the subclass."""
    return field(default=value, init=False)


def _is_device(value: Any) -> bool:
    if not isinstance(value, str | torch.device):
        return False
    try:
        torch.device(value)
    except RuntimeError:
        return False
    return True


def _is_patterns(value: Any) -> bool:
    """Return whether the value is a string, or a list or tuple of one or more strings."""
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
    "device": Rule("a torch device, such as 'cuda' for a GPU", _is_device, ("cuda",)) | AUTO,
    "verbose": integer(0, 1000) | FLAG,
    "n_jobs": Rule("an integer other than 0", lambda v: isinstance(v, Integral) and v != 0) | NONE,
    "distributed": FLAG,
}


def check_params(estimator: Any, rules: dict[str, Rule]) -> None:
    """Raise for the first parameter that its rule does not accept."""
    for name, value in estimator.get_params(deep=False).items():
        rule = rules.get(name)
        if rule is not None and not rule.accepts(value):
            hint = _typo_hint(value, rule.options)
            raise ValueError(f"{name} must be {rule.wording}; got {value!r}.{hint}")


def _typo_hint(value: Any, options: tuple[str, ...]) -> str:
    close = get_close_matches(value, options, 1) if isinstance(value, str) else []
    return f" Did you mean {close[0]!r}?" if close else ""
