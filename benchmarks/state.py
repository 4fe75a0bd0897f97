"""What late fixes, checkpoints and restarts cost in a running daemon."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.measure import resident_megabytes
from tests.support.processes import DaemonProcess, eventually
from tests.support.rows import fix, jsonl


@contextmanager
def daemon(**settings: object) -> Iterator[DaemonProcess]:
    with TemporaryDirectory() as folder:
        process = DaemonProcess(Path(folder))
        try:
            yield process.start(**{"sinks": [{"type": "file", "path": "updates"}]} | settings)
        finally:
            process.kill()


def feed(process: DaemonProcess, fixes: list[dict[str, object]]) -> None:
    for at in range(0, len(fixes), 20_000):
        assert process.backfill(jsonl(fixes[at : at + 20_000]))["accepted"] == len(fixes[at : at + 20_000])


def milliseconds_to_post(process: DaemonProcess, record: dict[str, object]) -> float:
    started = time.perf_counter()
    assert process.backfill(record)["accepted"] == 1
    return 1000 * (time.perf_counter() - started)


def await_checkpoints(process: DaemonProcess, count: int) -> None:
    before = process.metric("checkpoints_total")
    eventually(lambda: time.sleep(0.2) or process.metric("checkpoints_total") >= before + count, 300)


def late_fixes() -> None:
    print("Milliseconds from a late fix to its rows, by the entity's history and the fixes after it")
    for history in (1000, 100_000, 1_000_000):
        with daemon(checkpoint_every="1s") as process:
            feed(process, [fix(n, 51 + n * 1e-6) for n in range(history)])
            await_checkpoints(process, 2)
            for after in (after for after in (0, 100, 10_000, 500_000) if after < history):
                late = [fix(history - after - 1 + n / 10, 51.001 + (history - after) * 1e-6) for n in range(1, 8)]
                took = statistics.median(milliseconds_to_post(process, record) for record in late)
                print(f"  history {history:>9,}, {after:>7,} after: {took:7.1f}")


def segment_sizes(process: DaemonProcess) -> dict[Path, int]:
    return {path: path.stat().st_size for path in (process.folder / "tarry-state" / "segments").iterdir()}


def a_million_entities() -> None:
    print("A million entities")
    with daemon(checkpoint_every="1h") as process:
        feed(process, [fix(0, entity=f"e{n}") for n in range(1_000_000)])
        for second, changed in enumerate((0, 1000, 100_000, 500_000)):
            before = segment_sizes(process)
            feed(
                process,
                [fix(second, entity=f"e{n}") for n in range(0, 1_000_000, 1_000_000 // (changed or 1))][:changed],
            )
            started = time.perf_counter()
            process.request("PUT", "/v1/shards", {"shards": 2})  # To the number that it has: only a checkpoint.
            written = sum(size for path, size in segment_sizes(process).items() if path not in before) / 2**20
            if changed:
                print(
                    f"  checkpoint of {changed:>9,} changed: {time.perf_counter() - started:5.2f} s, {written:6.1f} MB"
                )
        print(f"  {resident_megabytes(psutil.Process(process.process.pid)):.0f} MB of memory")

        for second, (stop, count) in enumerate(((process.stop, 0), (process.kill, 100_000), (process.kill, 10**6)), 10):
            process.request("PUT", "/v1/shards", {"shards": 2})
            feed(process, [fix(second, entity=f"e{n}") for n in range(count)])
            stop()
            started = time.perf_counter()
            process.start()
            cause = f"kill -9, straight after {count:,} fixes" if count else "SIGTERM"
            print(f"  ready {time.perf_counter() - started:.1f} s after {cause}")

        process.stop()
        process.start(checkpoint_every="10s")
        feed(process, [fix(100, entity=f"e{n}") for n in range(1_000_000)])
        waiting, waits = threading.Thread(target=await_checkpoints, args=(process, 2)), []
        waiting.start()
        while waiting.is_alive():
            waits.append(milliseconds_to_post(process, fix(101, entity=f"e{len(waits)}")))
        print(
            f"  a POST through two checkpoints: median {statistics.median(waits):.1f} ms, longest {max(waits):.0f} ms"
        )


if __name__ == "__main__":
    late_fixes()
    a_million_entities()
