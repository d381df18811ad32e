"""Times region detection and the whole overlap pass on graphs of up to 50,000 nodes.

python benchmarks/overlap_scaling.py [SIZE ...]
"""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.overlap import detect, schedule, synthetic


def seconds(run, gm):
    start = time.process_time()
    run(gm)
    return time.process_time() - start


def main():
    schedule(synthetic("layers", 50))  # imports Inductor
    print("shape    nodes   detection   whole pass   per node")
    for shape in ("layers", "fan", "run"):
        for size in [int(size) for size in sys.argv[1:]] or [5_000, 50_000]:
            gm = synthetic(shape, size)
            detection = seconds(detect, gm)
            whole = seconds(schedule, gm)
            each = whole / size * 1e6
            print(f"{shape:<6} {size:7} {detection:9.2f} s {whole:10.2f} s {each:7.0f} us")


if __name__ == "__main__":
    main()
