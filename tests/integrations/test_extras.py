"""What an integration says when its extra is not installed."""

import importlib.util
import runpy
import sys

import pytest


@pytest.mark.parametrize(("run_name", "error"), [("__main__", SystemExit), ("imported", ModuleNotFoundError)])
def test_without_the_harness_one_line_names_the_extra(monkeypatch, run_name, error):
    for name in ("lm_eval", "lm_eval.models"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(error, match=r"^.*pip install 'samesay\[lm-eval\]'$"):
        runpy.run_path(importlib.util.find_spec("samesay.integrations.lm_eval").origin, run_name=run_name)
