"""Prints, as JSON, what this Python lacks for gpu_check.py: a name, and what would mend it."""

import importlib
import importlib.util
import json
import os
import shutil
import sys
import sysconfig

LEAST = {"numpy": (1, 23), "torch": (2, 11), "triton": (3, 6)}


def lacking():
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        yield "python", f"Python 3.10 or later (this is {sys.version.split()[0]})"
    for name, least in LEAST.items():
        wanted = f"{name} {least[0]}.{least[1]} or later"
        try:
            version = importlib.import_module(name).__version__
        except (ImportError, OSError) as error:
            yield name, f"{wanted} ({error})"
        else:
            if tuple(map(int, version.split(".")[:2])) < least:
                yield name, f"{wanted} (this is {version})"
    if not is_installed("pytest"):
        yield "pytest", "pytest (it is pure Python, so PYTHONPATH will do)"
    if not (is_installed("jax") and is_installed("optax")):
        yield "jax", "JAX and Optax"
    if not is_built():
        yield "native", "gradclip's extension, without which the host is slower"
    if os.environ["GRADCLIP_TEST_DEVICE"] != "cpu":
        yield from lacking_for_a_gpu(sys.modules.get("torch"))


def lacking_for_a_gpu(torch):
    if torch and not torch.cuda.is_available():
        yield "gpu", f"a CUDA GPU (torch {torch.__version__} sees none)"
    if torch and not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        yield "distributed", "NCCL"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield "triton", "gcc or clang, with which Triton builds its launcher"
    if not os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY"), "Python.h")):
        yield "triton", "Python's C headers, with which Triton builds its launcher"


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def is_built():
    try:
        importlib.import_module("gradclip._kernels._native")
    except ImportError:
        return False
    return True


if __name__ == "__main__":
    print(json.dumps(list(lacking())))
