import subprocess
import sys

import pytest


@pytest.mark.parametrize(("module", "loaded"), [("cli.main", ["hydra"]), ("model", ["torch"])])
def test_imports_run_one_way(module, loaded, tmp_path):
    probe = (
        f"import sys, torch_lifelong.{module};"
        "print(sorted({'torch', 'lightning', 'hydra'} & set(sys.modules)))"
    )
    said = subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path, text=True)
    assert said.strip() == str(loaded)
