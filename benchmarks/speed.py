"""The speed and memory of `annotate` and `export`, on noisy images and on a study of many takes.

    python -m benchmarks.speed [throughput] [workers] [cluster] [long] [rerun] [inventory]

All parts need an otherwise idle machine, and `long` needs 14 GB of disk.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from annotate.export.inventory import are_files_intact, record_files
from annotate.export.state import ExportState
from benchmarks.common import (
    ResourceUsage,
    create_working_directory,
    link_directory,
    print_metric,
    run_polarrig,
    run_selected_parts,
)
from benchmarks.noisy_dataset import NoisyDataset
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.published import IMAGE_SIZES
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate

FRAME_COUNT, PHSPD_TAKE_COUNT = 600, 156
_SIMULATED_FRAME_COUNT, _SEED, _CLIP = 150, 2031, "86_09"
"""The pipeline was profiled and tuned with seed 7, on the training clip 86_01."""


@contextmanager
def create_dataset(frame_count: int) -> Iterator[NoisyDataset]:
    source = NoisyDataset.from_simulation(_SIMULATED_FRAME_COUNT, _SEED, _CLIP)
    with create_working_directory() as directory:
        yield source.create_loop(directory, frame_count)


def annotate_dataset(dataset: NoisyDataset, *options: object) -> ResourceUsage:
    """Annotate a new study of `dataset`, in its subdirectory `study`."""
    return run_polarrig("annotate", dataset.import_study(dataset.directory / "study"), *options)


def print_throughput(frame_count: int) -> None:
    """Annotate and export a take with two workers, and print a row for each command."""
    with create_dataset(frame_count) as dataset:
        study, baselines_ms = dataset.directory / "study", [dataset.measure_decoding_ms()]
        usages = {"annotate": annotate_dataset(dataset, "--workers", 2)}
        baselines_ms.append(dataset.measure_decoding_ms())
        usages["export"] = run_polarrig("export", study, study.with_name("export"), "--workers", 2)
        baselines_ms.append(dataset.measure_decoding_ms())
        error_mm, labelled_fraction = dataset.measure_joint_error_mm(study)
    baseline_ms = sorted(baselines_ms)[1]
    for command, usage in usages.items():
        frame_ms = 1000 * usage.cpu_s / frame_count
        print(
            f"{f'{command}, {frame_count:,} frames':<26}{frame_count / usage.wall_s:9.1f}"
            f"{frame_ms:9.0f}{baseline_ms:13.0f}{frame_ms / baseline_ms:7.2f}{usage.peak_mb:9.0f}"
        )
    print(f"  joint error {error_mm:.1f} mm, {labelled_fraction:.1%} labelled", flush=True)


def benchmark_throughput(frame_counts: tuple[int, ...] = (FRAME_COUNT // 10, FRAME_COUNT)) -> None:
    with create_dataset(3) as dataset:  # On a new install, this compiles the kernels.
        annotate_dataset(dataset, "--workers", 1)
        run_polarrig("export", dataset.directory / "study", dataset.directory / "export")
    print("Per frame, start-up included. The target ratios are 0.85 and 1.0.")
    print(f"{'':<26} Frames/s   CPU ms  Decoding ms  Ratio  Peak MB")
    for frame_count in frame_counts:
        print_throughput(frame_count)


def benchmark_workers() -> None:
    """Compare two workers with one worker on one core, on a take as long as PHSPD's."""
    with create_dataset(frame_count := 3 * FRAME_COUNT) as dataset:
        parallel_s = annotate_dataset(dataset, "--workers", 2).wall_s
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        serial_s = annotate_dataset(dataset, "--workers", 1).wall_s
        os.sched_setaffinity(0, cores)
    rates = f"{frame_count / parallel_s:.1f} and {frame_count / serial_s:.1f} frames/s"
    print_metric(f"annotate, {frame_count:,} frames: two workers, and one on one core", rates)
    print_metric("  two against one", f"{serial_s / parallel_s:.2f} times", "at least 1.7")


def benchmark_cluster() -> None:
    """Compare local workers with a cluster of dask's default settings on the loopback interface."""
    import psutil
    from distributed import LocalCluster

    with create_dataset(FRAME_COUNT // 2) as dataset:
        local_s = annotate_dataset(dataset, "--workers", 2).cpu_s
        with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
            workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
            start_s = sum(sum(worker.cpu_times()[:2]) for worker in workers)
            client_s = annotate_dataset(dataset, "--scheduler", cluster.scheduler_address).cpu_s
            cluster_s = client_s + sum(sum(worker.cpu_times()[:2]) for worker in workers) - start_s
    print_metric("annotate, CPU: on dask, and locally", f"{cluster_s:.1f} and {local_s:.1f} s")


def benchmark_rerun() -> None:
    """Time the commands on up-to-date takes, which are hard links to one short take."""
    with create_working_directory() as directory:
        (name,) = simulate(root := directory / "study", frames=3, conditions=Conditions(scale=0.25))
        study = Study.open(root)
        with study.editing() as settings:
            settings["annotate"] = {"moved_cameras": "ignore"}
        for number in range(1, PHSPD_TAKE_COUNT):
            info = study.read_take_info(name).model_copy(update={"name": f"take{number}"})
            link_directory(*map(study.get_take_directory, (name, info.name)), "take.json")
            study.add_take(info)
        for command in ("annotate", root), ("export", root, directory / "out"), ("status", root):
            run_polarrig(*command)
            usage, row_name = run_polarrig(*command), f"{command[0]}, {PHSPD_TAKE_COUNT} takes"
            value = f"{usage.wall_s:.1f} s, {usage.cpu_s:.1f} s of CPU"
            print_metric(f"{row_name} that are up to date", value, "under 3")


def benchmark_inventory() -> None:
    """Time the search for altered files in a long take. They are empty, because none is read."""
    with create_working_directory() as root:
        files, frame_count = TakeFiles(root, "take"), 18_000
        for first_path in files.list_frame_paths(IMAGE_SIZES, 0):
            first_path.parent.mkdir(parents=True, exist_ok=True)
            for frame in range(frame_count):
                first_path.with_name(first_path.name.replace("_0.", f"_{frame}.")).touch()
        state, directories = ExportState(root, "phspd", "take"), [*files.find_directories()]
        record_files(state, directories, {"unused": ""})
        start_s = time.process_time()
        assert are_files_intact(state, directories)
        name = f"CPU time to check the files of {frame_count:,} frames"
        print_metric(name, f"{time.process_time() - start_s:.1f} s")


PARTS = {
    "throughput": benchmark_throughput,
    "workers": benchmark_workers,
    "cluster": benchmark_cluster,
    "long": lambda: benchmark_throughput((5 * FRAME_COUNT,)),
    "rerun": benchmark_rerun,
    "inventory": benchmark_inventory,
}

if __name__ == "__main__":
    run_selected_parts(PARTS)
