"""Times each built-in rule beside plain Inductor, and compares their peak memory.

python benchmarks/patterns_rules.py [cuda]
"""

import sys

import torch
import torch.nn.functional as F

import fxgraft
from fxgraft.measure import best_times, peak_memory


def mm_plus_mm(x, a, y, b):
    return x @ a + y @ b


def cat_mm_0(x, a, y, b):
    return torch.cat([x @ a, y @ b], 0)


def cat_mm_1(x, a, y, b):
    return torch.cat([x @ a, y @ b], 1)


def cat_addmm_0(x, a, y, b):
    return torch.cat([F.linear(x, a.T, a[0]), F.linear(y, b.T, b[0])], 0)


def cat_addmm_1(x, a, y, b):
    return torch.cat([F.linear(x, a.T, a[0]), F.linear(y, b.T, b[0])], 1)


def cat_slice_cat(x, a, y, b):
    c = torch.cat([x, y], 1)
    return torch.cat([c, c[:, :19]], 1)


def addmm(x, a, y, b):
    return x @ a + b[0]


RULES = (mm_plus_mm, cat_mm_0, cat_mm_1, cat_addmm_0, cat_addmm_1, cat_slice_cat, addmm)
SIZES = ((64, 64, 64), (1024, 128, 1024), (512, 1024, 512))


def repeated(fn, inputs, count):
    def run():
        for _ in range(count):
            fn(*inputs)

    return run


def main(device):
    print("rule           rows x inner x columns   time  peak memory   (as shares of Inductor's)")
    for fn in RULES:
        for rows, inner, columns in SIZES:
            torch.compiler.reset()
            shapes = [(rows, inner), (inner, columns)] * 2
            inputs = [torch.randn(shape, device=device) for shape in shapes]
            compiled = {
                "inductor": torch.compile(fn),
                "fxgraft": torch.compile(fn, backend="fxgraft", options={"only": ["patterns"]}),
            }
            with fxgraft.record() as report:
                results = [run(*inputs) for run in compiled.values()]
            torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
            assert [remark.status for remark in report.remarks] == ["applied"], report
            count = 20 if rows < 100 else 1
            runs = {name: repeated(run, inputs, count) for name, run in compiled.items()}
            times = best_times(runs, 100, device)
            peaks = {name: peak_memory(run, device) for name, run in runs.items()}
            time, peak = (found["fxgraft"] / found["inductor"] for found in (times, peaks))
            size = f"{rows} x {inner} x {columns}"
            print(f"{fn.__name__:14} {size:>22} {time:6.2f} {peak:12.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
