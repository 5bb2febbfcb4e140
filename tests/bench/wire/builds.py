"""Times the same calls on several builds of Warpline, with and without mutual TLS, over loopback.

Each build's `warpline bench` calls that build's own server. It prints a Markdown table.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from jobs import Job
from rig import Rig

GEMM = Job("gemm", 1, 4096, 4096)
HEAD = Job("hidden", 1, 128256, 4096)
# Each job, with its number of callers.
JOBS = {
    "GEMM 4096 × 4096, M = 1": (GEMM, 1),
    "Sample 1 row (513 KB)": (Job("probs", 1, 128256), 1),
    "Sample 64 rows (33 MB)": (Job("probs", 64, 128256), 1),
    "Hidden state to token": (HEAD, 1),
    "The same, 256 threads": (HEAD, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bins", type=Path, nargs="+", help="each build's folder of programs")
    parser.add_argument("--backend", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="of one contender's turn")
    args = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        Rig(args.bins[0], Path(folder), args.backend) as rig,
    ):
        servers = {
            (programs, tls): rig.start_warpline([GEMM, HEAD], tls=tls, programs=programs)
            for programs in args.bins
            for tls in (False, True)
        }

        def turn(job: Job, callers: int, programs: Path, tls: bool) -> float:
            flags = ["--callers", callers, *(rig.client_tls_flags() if tls else [])]
            server = servers[programs, tls]
            bench = rig.start_bench(server, job, args.seconds, *flags, programs=programs)
            return float(json.loads(bench.output())["latency_us"]["p50"])

        # Each server starts, plans its GEMMs and builds its screen before any is timed.
        for contender in servers:
            for job, callers in [(GEMM, 1), (HEAD, 1), (HEAD, 256), (HEAD, 256)]:
                turn(job, callers, *contender)
        rig.await_idle_gpu()
        names = [f"{programs}{', TLS' * tls}" for programs, tls in servers]
        print("| Median time of a call, µs |", " | ".join(names), "|")
        print("|---" * (len(names) + 1) + "|")
        for name, (job, callers) in JOBS.items():
            times = defaultdict(list)
            for _ in range(args.rounds):
                for contender in servers:
                    times[contender].append(turn(job, callers, *contender))
            cells = [f"{statistics.median(one):,.0f}" for one in times.values()]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
