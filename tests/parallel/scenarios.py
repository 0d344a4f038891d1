"""What each of two hosts does in test_hosts.py. They import JAX but not Trax, to start quickly."""

import contextlib
import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.cli.terminal import say
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.parallel.sharding import make_mesh, shard_batch
from reloom.parallel.startup import start
from reloom.store import run_folder
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from tests.store import samples

VALUES = np.arange(128 * 64, dtype=np.float32).reshape(128, 64)


def sharded(values, *spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec(*spec))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def order_of_work(folder):
    with hosts.chief_first():
        if hosts.is_chief():
            time.sleep(1.5)  # Longer than one of the waiting host's polls.
            (folder / "built").touch()
        return (folder / "built").exists()


def rows_read(_):
    seen = []

    def read(first, count):
        seen.extend(range(first, first + count))
        return VALUES[first : first + count]

    shard_batch(read, 8, make_mesh(fsdp=2))
    return sorted(seen)


def failure_of(host):
    def scenario(_):
        with hosts.chief_first():
            if hosts.host_index() == host:
                raise UserError("line 3 is bad")

    return scenario


def agreement(_):
    return hosts.require_agreement({"steps": "5"})


def disagreement(_):
    hosts.require_agreement({"steps": "5", "seed": str(hosts.host_index())})


def unshared_folder(folder):
    run_folder.SHARING_SECONDS = 0
    with RunFolder(folder / f"disk-{hosts.host_index()}").claim():
        pass


def sharded_checkpoints(folder):
    with RunFolder(folder / "run").claim() as run:
        checkpoints = Checkpoints(run)
        frozen = {"base": sharded(-VALUES, "x")}
        checkpoints.save_frozen(frozen)
        for step in (1, 2):
            arrays = {"weights.w": sharded(VALUES * step, "x"), "optimizer.count": sharded(np.int32(step))}
            samples.save(checkpoints, step, arrays)
            run.metrics.append({"step": step, "host": hosts.host_index()})
        second_hosts_part = folder / "run" / "checkpoints" / "2" / "arrays" / "ocdbt.process_1"
        hosts.from_chief(lambda: samples.truncate(samples.largest_file(second_hosts_part)))
        return checkpoints.restore_latest(samples.targets(arrays), samples.targets(frozen)).step


def full_disk_on(host):
    def scenario(folder):
        with RunFolder(folder / f"full-{host}").claim() as run:
            checkpoints, arrays = Checkpoints(run), {"weights.w": sharded(VALUES, "x")}
            samples.save(checkpoints, 1, arrays)
            try:
                with samples.files_limited_to(4000) if hosts.host_index() == host else contextlib.nullcontext():
                    samples.save(checkpoints, 2, arrays)
            except ReloomError as error:
                return str(error), checkpoints.restore_latest(samples.targets(arrays)).step

    return scenario


def cooperate(folder):
    scenarios = {"chief_fails": failure_of(0), "other_fails": failure_of(1)}
    scenarios |= {f"full_disk_{host}": full_disk_on(host) for host in (0, 1)}
    others = order_of_work, rows_read, agreement, disagreement, unshared_folder, sharded_checkpoints
    scenarios |= {scenario.__name__: scenario for scenario in others}
    results = {"place": [hosts.host_index(), hosts.host_count(), jax.device_count()]}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario(folder)
        except ReloomError as error:
            results[name] = f"{type(error).__name__}: {error}"
    print(json.dumps(results))


def leave_early(_):
    if hosts.is_chief():
        hosts.exchange(None)
    raise UserError("this host has no such file")


def step_forever(_):
    total = jax.jit(lambda x: x.sum())
    while True:
        print(float(total(sharded(VALUES, "x"))), flush=True)
        time.sleep(0.05)


if __name__ == "__main__":
    scenario, folder, *place = sys.argv[1:]
    try:
        start(None, *((place[0], 2, int(place[1])) if place else (None, None, None)))
        globals()[scenario](Path(folder))
    except ReloomError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)
