"""scripts/check_imports.py, on small trees with one fault each."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_imports.py"
TREES = {
    "no circle": {"python/narrows/nn/a.py": "from narrows.nn import b", "python/narrows/nn/b.py": ""},
    "a circle: python": {
        "python/narrows/nn/a.py": "from narrows.nn.b import f",
        "python/narrows/nn/b.py": "def f():\n    import narrows.nn.a",
    },
    "a circle: src": {"src/core/a.h": '#include "core/b.h"', "src/core/b.h": '#include "core/a.h"'},
    "from a higher layer": {"python/narrows/nn/a.py": "import narrows.cli"},
    "only _hf": {"python/narrows/nn/a.py": "import transformers"},
    "only sm90 files": {"src/ops/a/cuda.cu": '#include "cuda/sm90/tma.cuh"'},
    "inline PTX": {"src/ops/a/sm90.cu": 'asm volatile("trap;");'},
    "no particular scheme": {"src/ops/a/op.cpp": "if (scheme == Scheme::kFp8Block) {}"},
    "read the descriptor's fields": {"python/narrows/nn/a.py": 'is_static = scheme == "w8a8_static"'},
}


@pytest.mark.parametrize("message", TREES)
def test_reports(message, tmp_path):
    for name, text in {**TREES[message], "scripts/empty": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = shutil.copy(SCRIPT, tmp_path / "scripts")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert message in result.stdout
    assert result.returncode == (message != "no circle")
