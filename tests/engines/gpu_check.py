"""Times both engines on a CUDA GPU, and then tests them. It installs nothing.

Whatever is printed is also saved at once, so a run that is cut short keeps what it had. With
GRADCLIP_TEST_DEVICE=cpu it is a rehearsal: the same steps without a GPU. Options that it does not
know go to pytest.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("GRADCLIP_TEST_DEVICE", "cuda")

# The other files need no GPU, and `make test` runs them. The slowest are first.
TESTS = ["dropins", "steps", "suite", "features", "triton", "launches", "graphs", "jax"]
ESSENTIAL = {"python", "numpy", "torch", "gpu"}
OPTIONAL = {"jax", "native"}

# The machine's libraries are not the pinned ones, so what they deprecate is shown, and passes.
WARNINGS = ["-Wignore::pytest.PytestConfigWarning", "-Wdefault::DeprecationWarning"]

# The shares of the time by which these must have ended. The tests get the rest.
BUILT_BY, TIMED_BY = 0.2, 0.6


class Check:
    def __init__(self, folder, seconds):
        self.folder, self.seconds, self.began = folder, seconds, time.monotonic()
        self.env = os.environ | {
            "GRADCLIP_TEST_DEVICE": DEVICE,
            "TRITON_INTERPRET": str(int(DEVICE == "cpu")),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX takes most of the GPU's memory
        }
        self.import_from(ROOT / "src")

    def import_from(self, folder):
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        self.env["PYTHONPATH"] = os.pathsep.join(paths)

    def run(self, command, name, by=1.0, show=False):
        """Save the output as it comes. Return `None`, or what went wrong."""
        deadline = self.began + by * self.seconds
        if (left := deadline - time.monotonic()) <= 0:
            return "ran out of time"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with (
            open(self.folder / name, "a", buffering=1) as file,
            subprocess.Popen(
                command, cwd=ROOT, env=self.env, start_new_session=True, **pipes
            ) as job,
        ):
            timer = threading.Timer(left, _stop, [job])
            timer.start()
            try:
                for line in job.stdout:
                    file.write(line)
                    if show:
                        print(line, end="", flush=True)
                job.wait()
            finally:
                timer.cancel()
                _stop(job)
        if job.returncode == 0:
            return None
        return "failed" if time.monotonic() < deadline else "ran out of time"

    def lacking(self):
        command = [sys.executable, ROOT / "tests/engines/gpu_needs.py"]
        printed = subprocess.check_output(command, env=self.env, text=True, timeout=120)
        return json.loads(printed.splitlines()[-1])

    def build(self):
        """Build the extension into a copy of the sources, and say whether that worked."""
        place = ROOT / "build/gpu-check"
        shutil.copytree(ROOT / "src", place / "src", dirs_exist_ok=True)
        configure = [
            "-S",
            "native",
            "-B",
            place / "native",
            f"-DPython_EXECUTABLE={sys.executable}",
        ]
        for options in (configure, ["--build", place / "native", "--parallel", str(_cores())]):
            if not shutil.which("cmake") or self.run(["cmake", *options], "build.txt", BUILT_BY):
                return False
        for file in (place / "native").glob("_native*.so"):
            shutil.copy(file, place / "src/gradclip/_kernels")
        self.import_from(place / "src")
        return not self.run([sys.executable, "-c", "import gradclip._kernels._native"], "build.txt")

    def time(self):
        rehearse = ["--rehearse"] if DEVICE == "cpu" else []
        command = [sys.executable, "benchmarks/gpu.py", *rehearse]
        return self.run(command, "timings.md", TIMED_BY, show=True)

    def test(self, names, options):
        """A process for each file, as most of the time goes on compiling kernels."""

        def one(name):
            command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
            command += [*WARNINGS, *options]
            fault = self.run([*command, f"tests/engines/test_{name}.py"], f"test_{name}.txt")
            file = self.folder / f"test_{name}.txt"
            lines = file.read_text().splitlines() if file.exists() else []
            shown = [line for line in lines if line.startswith(("FAILED", "ERROR"))][:10]
            print(
                f"test_{name}.py: {(lines or [fault])[-1].strip('= ')}",
                *shown,
                sep="\n",
                flush=True,
            )
            return fault

        with ThreadPoolExecutor(_cores()) as pool:
            return dict(
                zip([f"test_{name}.py" for name in names], pool.map(one, names), strict=True)
            )


def _cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _stop(job):
    """With its children, since a compiler that outlived it would hold the pipe open."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(job.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=ROOT / "out/gpu-check", help="where to save")
    parser.add_argument("--seconds", type=float, default=460, help="when to stop, whatever is left")
    parser.add_argument("--tests", nargs="+", default=TESTS, choices=TESTS, help="only these files")
    args, options = parser.parse_known_args()
    check = Check(args.out.resolve(), args.seconds)
    lacking = check.lacking()
    if needed := [text for name, text in lacking if name in ESSENTIAL]:
        sys.exit(f"gpu-check ran nothing. {sys.executable} lacks:\n- " + "\n- ".join(needed))

    check.folder.mkdir(parents=True, exist_ok=True)
    for name in ["build.txt", "timings.md", "verdict.txt", *(f"test_{x}.txt" for x in TESTS)]:
        (check.folder / name).unlink(missing_ok=True)
    if "native" in dict(lacking) and check.build():
        lacking = [pair for pair in lacking if pair[0] != "native"]
    names = {name for name, _ in lacking}
    check.env["GRADCLIP_TEST_LACKING"] = " ".join(names)
    notes = [f"It lacks {text}." for _, text in lacking]
    print(*notes, f"Saving to {check.folder}\n", sep="\n", flush=True)

    faults = {"The timings": check.time()}
    print(flush=True)
    if "pytest" not in names:
        faults |= check.test([name for name in args.tests if name not in names], options)
    failures = [f"{step} {fault}." for step, fault in faults.items() if fault]
    word = "FAILED" if failures else "INCOMPLETE" if names - OPTIONAL else "passed"
    verdict = "\n".join([*notes, *failures, f"gpu-check {word} on {DEVICE}\n"])
    (check.folder / "verdict.txt").write_text(verdict)
    print(f"\n{verdict}", end="")
    sys.exit(word != "passed")


if __name__ == "__main__":
    main()
