"""The first step of a fit: settling how rows are read, and then checking and packing all tasks."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.containers import count_rows, is_table, stack_rows
from ..data.row_format import RowFormat
from ..networks.probing import dtype_of
from ..tasks.frames import FrameEncoder, has_frames, is_plain, joined, labelled_blocks
from ..tasks.packing import Packer, naming_task, refine_format, row_format_of
from ..tasks.splitting import number_tasks
from ..tasks.task import Task, as_task, origin_of, peek
from . import auto
from .plan import Plan
from .scheme import MarkedScheme, known_groups
from .training_set import CheckedTasks

_MOST_CELLS_TO_LEARN_FROM = 2**23


def read_tasks(
    plan: Plan, tasks: Any, module: nn.Module | None, split_seed: int
) -> tuple[CheckedTasks, FrameEncoder | None]:
    """Check and pack all tasks. Also return the encoder of their frames, if those need one.

    A user's module gets the columns as they are. For a built-in one, the prior's groups are drawn
    here already, as `Scheme.divide` would draw them, since their rows say how frames are read.
    """
    first = as_task(tasks[0], 0)
    if module is not None or isinstance(plan.scheme, MarkedScheme) or not has_frames(first):
        return CheckedTasks.read(tasks, _packer(plan, _format_of(plan, tasks, first, module))), None

    groups, numbers = number_tasks(tasks)
    certifiable = np.array(numbers.certifiable)
    share = auto.prior_size(plan.prior_size, certifiable, origin_of(first) is not None)
    rng = np.random.default_rng(split_seed)
    known = np.flatnonzero(known_groups(certifiable, share, True, rng)[groups])
    teachers = _sample(tasks, rng.permutation(known))
    blocks, y = labelled_blocks(teachers, plan.target)

    if all(not is_table(X) or is_plain(X) for _, X in blocks):
        row_format = _with_fills(_format_of(plan, tasks, first, module), blocks)
        return CheckedTasks.read(tasks, _packer(plan, row_format)).keeping_out(known), None
    group_of_row = np.repeat(groups[[at for at, _ in blocks]], [count_rows(X) for _, X in blocks])
    frames = FrameEncoder.learn(joined(blocks), y, group_of_row, plan.target)
    prepare = partial(frames.encode_tasks, {})
    row_format = RowFormat((frames.encoder.width,), derived=frames.encoder.derived_columns())
    packer = _packer(plan, refine_format(row_format, tasks, centres=False, prepare=prepare))
    packer.prepare = prepare
    if frames.encoder.has_folds:
        group_of_teacher = {position: int(groups[position]) for position in teachers}
        packer.prepare_to_train = partial(frames.encode_tasks, group_of_teacher)
    return CheckedTasks.read(tasks, packer).keeping_out(known), frames


def _format_of(plan: Plan, tasks: Any, first: Task, module: nn.Module | None) -> RowFormat:
    is_double = module is not None and dtype_of(module) == torch.float64
    row_format = row_format_of([first], "float64" if is_double else "float32")
    # A built-in network centres its inputs on the prior's tasks, unless that is data-free, or its
    # body adapts under the stability bound.
    centres = module is None and plan.prior_size != 0 and not plan.needs_smooth_body
    return refine_format(row_format, tasks, centres)


def _packer(plan: Plan, row_format: RowFormat) -> Packer:
    takes_empty_support = plan.learner.takes_empty_support or plan.may_remember
    return Packer(
        row_format,
        plan.support_size,
        plan.scheme.purpose,
        plan.target,
        takes_empty_support=takes_empty_support and plan.label_space != "per_task",
    )


def _sample(tasks: Any, positions: np.ndarray) -> dict[int, Any]:
    """Return the first of these tasks by position, up to a limit on their cells."""
    sample = {}
    n_cells = 0
    for position in positions.tolist():
        if n_cells > _MOST_CELLS_TO_LEARN_FROM:
            break
        sample[position] = task = peek(as_task(tasks[position], position))
        blocks = (task.X_support, task.X_query)
        n_cells += sum(int(np.prod(X.shape)) for X in blocks if hasattr(X, "shape"))
    return dict(sorted(sample.items()))


def _with_fills(row_format: RowFormat, blocks: list[tuple[int, Any]]) -> RowFormat:
    """Return the format in which a later frame's gap becomes its column's mean in these rows."""
    rows = []
    for position, X in blocks:
        with naming_task(position):
            rows.append(row_format.numbers(X))
    if not rows:  # Packing will say what these tasks lack.
        return row_format
    return replace(row_format, fills=tuple(np.ravel(stack_rows(rows).mean(0, float)).tolist()))
