import io
import os
import subprocess
import sys
import threading

import pytest

from gpunn.engines.numba import compiler
from tests.support import ROOT, python_command, run_python

FIT = """
    import sys, numpy as np, gpunn
    X = np.random.default_rng(0).normal(size=(100, 20))
    network = gpunn.Network([20, 32, 3], engine="compiled", device="cpu", random_state=0)
    network.fit(X, X[:, :3].argmax(axis=1), epochs=3, batch_size=32)
    print(network.theta[0].tobytes().hex(), "numba" in sys.modules)
"""
OP = """
import numpy as np
from gpunn.engines.numba.native.instructions import pointer

def op(place, number):
    pointer(place, np.int64)[0] = number + 1
"""


def test_processes_share_the_cache_and_get_the_same_bits(tmp_path):
    environment = os.environ | {"GPUNN_CACHE_DIR": str(tmp_path)}
    options = {"env": environment, "cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    racing = [subprocess.Popen(python_command(FIT), text=True, **options) for _ in range(2)]
    outputs = [process.communicate()[0].split() for process in racing]
    assert [process.returncode for process in racing] == [0, 0]
    (first, _), (second, _) = outputs  # and no notice, since nobody watches
    cached, imports_numba = run_python(FIT, GPUNN_CACHE_DIR=str(tmp_path)).split()
    assert first == second == cached
    assert imports_numba == "False"


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Runs OP as a new process would, and says whether that took compiling."""
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(tmp_path))
    compile_op = compiler._compile

    def run():
        compiled, result = [], (compiler.ctypes.c_int64 * 1)()
        monkeypatch.setattr(compiler, "_addresses", {})
        monkeypatch.setattr(compiler, "_compile", lambda source: compiled.append(1) or compile_op(source))
        compiler.as_function(compiler.load([OP])[OP])(compiler.ctypes.addressof(result), 41)
        assert result[0] == 42
        return bool(compiled)

    return run


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:100] + b"\xcc" + b[101:]])
def test_a_damaged_cache_is_rebuilt(damage, compiles, tmp_path):
    assert compiles() and not compiles()
    (path,) = tmp_path.glob("compiled/*")
    path.write_bytes(damage(path.read_bytes()))
    assert compiles() and not compiles()


def test_with_no_writable_folder_ops_are_compiled_each_time(compiles, tmp_path):
    (tmp_path / "compiled").touch()
    assert compiles() and compiles()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_code_that_others_can_write_is_compiled_anew(compiles, tmp_path, capsys):
    assert compiles() and not compiles()
    (path,) = tmp_path.glob("compiled/*")
    path.chmod(0o666)
    assert compiles() and not compiles()  # a private file has replaced it
    tmp_path.chmod(0o777)
    assert compiles() and compiles()
    compiler._tell()
    assert f"cannot be cached (other users can write to {tmp_path})" in capsys.readouterr().err


def test_a_slow_compile_says_so_once_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def compile_for(seconds):
        monkeypatch.setattr(compiler, "_QUIET_SECONDS", seconds)
        with compiler._notice_if_slow():
            for timer in threading.enumerate():
                if isinstance(timer, threading.Timer) and not timer.interval:
                    timer.join()
        return sys.stderr.getvalue().count("compiling")

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(compiler, "_has_told", False)
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    assert [compile_for(60), compile_for(0), compile_for(0)] == [0, 1, 1]


@pytest.mark.parametrize("package", ["numba", "llvmlite"])
def test_a_broken_numba_leaves_the_eager_engine(package, tmp_path):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise OSError('it is broken')")
    code = f"""
        import sys, warnings
        sys.path.insert(0, {str(tmp_path)!r})
        import numpy as np, gpunn
        network = gpunn.Network([4, 2], device="cpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            network.fit(np.eye(4), [0, 1, 0, 1], 10**6, callback=lambda network: True)
        print(network.engine_, caught[0].message)
    """
    output = run_python(code)
    assert output.startswith("eager") and "it is broken" in output


def test_a_compile_whose_frame_ends_in_a_cycle_frees_its_module_once():
    """A traceback inside Numba can keep our frame, whose objects are then finalised oldest first."""
    code = f"""
        import gc, sys
        from gpunn.engines.numba import compiler

        def parse_assembly(*arguments, parse=compiler.llvm.parse_assembly):
            if sys._getframe(1).f_code.co_name == "_compile":
                cycle = [sys._getframe(1)]
                cycle.append(cycle)
            return parse(*arguments)

        compiler.llvm.parse_assembly = parse_assembly
        gc.disable()
        compiler._compile({OP!r})
        gc.collect()
        print("alive")
    """
    assert run_python(code) == "alive\n"
