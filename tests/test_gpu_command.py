import runpy

import torch

from support.pages import CHECKOUT

command = runpy.run_path(str(CHECKOUT / "benchmarks/gpu.py"))


def test_with_no_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command["main"]() == 0
    assert "There is no GPU" in capsys.readouterr().out


def test_a_job_that_hangs_is_stopped_and_the_others_still_run():
    jobs = {
        "hangs": (0.001, ["-c", "import time; time.sleep(600)"]),
        "fails": (0.5, ["-c", "raise SystemExit(1)"]),
        "passes": (0.4, ["-c", ""]),
    }
    assert list(command["run"](jobs, 200).values()) == ["ran out of time", "failed", "passed"]
