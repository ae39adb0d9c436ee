import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import gradclip
from gradclip import _kernels
from gradclip._kernels import runtime

once = pytest.mark.parametrize("kernel_set", ["numpy"], indirect=True)


def test_info_names_the_kernel_set_and_the_native_ones_were_built(kernel_set):
    info = gradclip.info()
    assert info["cpu"] == kernel_set
    assert "portable" in info["cpu_available"], info["native"]


@once
def test_info_finds_a_framework_under_another_name(monkeypatch):
    def version(name):
        if name != "tensorflow-cpu":
            raise metadata.PackageNotFoundError(name)
        return "2.19.0"

    monkeypatch.setattr(metadata, "version", version)
    info = gradclip.info()
    assert info["tensorflow"] == "2.19.0" and "torch" not in info


@once
def test_a_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(ValueError, match="must be one of"):
        _kernels.use_kernel_set("sve")


WITHOUT_THE_EXTENSION = """
import sys
sys.modules["gradclip._kernels._native"] = None
import numpy, gradclip, gradclip.numpy
report = gradclip.numpy.Clipper(gradclip.GlobalNorm(1)).clip([numpy.array([3.0, 4.0])])
print(report.norm, gradclip.info()["cpu"], gradclip.info()["native"])
"""


@once
def test_without_the_extension_the_fallback_serves():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_EXTENSION], text=True)
    assert output.startswith("5.0 numpy not built: ")


@once
def test_a_compiler_that_fails_leaves_a_note_and_no_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    source = Path(__file__).parents[2] / "native"
    subprocess.run(["cmake", "-S", source, "-B", tmp_path], check=True)
    subprocess.run(["cmake", "--install", tmp_path, "--prefix", tmp_path], check=True)
    assert "no working C++ compiler" in (tmp_path / "gradclip/_kernels/not_built.txt").read_text()


def test_attributes_finds_a_repeat_anywhere():
    owners = [SimpleNamespace(grad=i) for i in range(300)]
    assert runtime.attributes(owners, "grad") == list(range(300))
    assert all(runtime.attributes([*owners, owner], "grad") is None for owner in owners)
    with pytest.raises(AttributeError):
        runtime.attributes([*owners, None, object(), 1.5, (), b"", True], "grad")


@pytest.mark.parametrize("address", [8, 0, -1, 2**70, "text", None])
def test_attributes_follows_no_pointer_on_an_objects_word(address):
    owners = [SimpleNamespace(grad=i, _cdata=address) for i in range(300)]
    assert runtime.attributes(owners, "grad") == list(range(300))


def test_attributes_stops_where_a_property_has_cut_the_list():
    class Cuts:
        @property
        def grad(self):
            del owners[-10:]
            return 1

    owners = [Cuts() for _ in range(110)]
    assert runtime.attributes(owners, "grad") == [1] * 10


def test_classes():
    assert runtime.classes([1, 2, None, 3, "a"]) == {int, type(None), str}
    assert runtime.classes([]) == set()
