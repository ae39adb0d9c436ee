"""The ranks of tests/distributed, forked once DeepSpeed is imported."""

import os
import sys
from pathlib import Path

from distributed.conftest import (  # noqa: F401
    OWN_WARNINGS,
    pytest_configure,
    pytest_pyfunc_call,
    pytest_sessionfinish,
)

sys.path.insert(0, str(Path(__file__).parent))
os.environ["DS_ACCELERATOR"] = "cpu"
OWN_WARNINGS.append(r"`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
