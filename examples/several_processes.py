"""Data-parallel meta-training: torchrun --standalone --nproc-per-node 2 several_processes.py"""

import torch.distributed as dist

from skmeta import PACBUSMetaClassifier
from skmeta.datasets import make_circle_tasks

dist.init_process_group("gloo")
tasks = make_circle_tasks(2000, random_state=0)  # Every process passes the same tasks.
estimator = PACBUSMetaClassifier(distributed=True, batch_size=64, max_epochs=10, random_state=0)
estimator.fit(tasks)
if dist.get_rank() == 0:
    print(estimator.certificate_(0.05))
dist.destroy_process_group()
