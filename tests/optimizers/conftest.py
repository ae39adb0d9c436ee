import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torchao would compile each optimizer, for a minute

import torch

torch.set_num_threads(1)

with warnings.catch_warnings():  # what these libraries say of torch as they load
    warnings.simplefilter("ignore")
    import drivers  # noqa: F401
