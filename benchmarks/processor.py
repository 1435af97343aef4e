"""Times `ttp.Processor` alone, through the NumPy example: from detection until all ranks have committed a step."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ttp.storage.run_dir import RunDir

EXAMPLE = Path(__file__).parents[1] / "examples" / "numpy_training.py"
REPEATS = 5


def measure(ranks: int) -> dict[str, float]:
    """By strategy."""
    with tempfile.TemporaryDirectory() as directory:
        launch = [sys.executable, "-m", "ttp", "run", f"--nproc-per-node={ranks}", f"--run-dir={directory}"]
        faults = ["--steps=1500", "--lose-state=0:500", "--kill=1:1000"]
        subprocess.run([*launch, EXAMPLE, *faults], check=True, capture_output=True)
        return {each.strategy: each.duration_s for each in RunDir(Path(directory)).read_incidents()[0]}


def main() -> None:
    print("| Ranks | Lost state: median, worst s | SIGKILL: median, worst s |\n|---|---|---|")
    for ranks in (2, 4, 8):
        runs = [measure(ranks) for _ in range(REPEATS)]
        times = ([run[strategy] for run in runs] for strategy in ("retry", "replace"))
        print(f"| {ranks} | {' | '.join(f'{statistics.median(each):.3f}, {max(each):.3f}' for each in times)} |")


if __name__ == "__main__":
    main()
