import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # The networks are tiny, and the tests run in several processes.


@pytest.fixture(scope="session")
def data_folder():
    if "SKMETA_DATA" not in os.environ:
        pytest.skip("SKMETA_DATA is not set")
    return Path(os.environ["SKMETA_DATA"])
