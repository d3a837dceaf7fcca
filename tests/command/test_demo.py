import re

from tests.support import run_python


def test_the_demo_learns_the_digits():
    printed = run_python(
        "import runpy, sys; sys.argv[1:] = ['demo']; runpy.run_module('gpunn', run_name='__main__')",
        GPUNN_BACKEND="numpy",
    )
    assert "back end  numpy" in printed
    assert re.search(r"[\d,]+ rows/s", printed)
    assert float(re.search(r"accuracy  ([\d.]+)%", printed)[1]) > 96
