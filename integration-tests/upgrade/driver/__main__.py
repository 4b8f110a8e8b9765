"""Runs the upgrade scenarios in parallel. scripts/upgrade-test builds the programs and calls this."""

import argparse
import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from blob_stores import start_blob_store
from programs import Deployment
from scenario import Scenario

# Each broker runs with each database, and each blob store with two brokers and both databases.
SCENARIOS = [
    "rabbitmq-postgres-local",
    "rabbitmq-sqlite-s3",
    "kafka-postgres-s3",
    "kafka-sqlite-azure",
    "asb-postgres-azure",
    "asb-sqlite-local",
]


def get_broker_url(broker):
    url = os.environ[f"SUREBUS_TEST_{broker.upper()}"]
    if broker == "kafka":
        url += ("&" if "?" in url else "?") + "partitions=2"
    return url


def run_scenario(name, program_directory, run_directory, blob_stores):
    """Returns whether the scenario passed."""
    broker, database, blob_store = name.split("-")
    started_at = time.monotonic()
    prefix = f"upgrade-{secrets.token_hex(4)}"
    try:
        with Deployment(
            program_directory=program_directory,
            directory=run_directory / name,
            prefix=prefix,
            broker_url=get_broker_url(broker),
            database=database,
            blob_store_url=blob_stores[blob_store].result()(prefix),
        ) as deployment:
            Scenario(deployment).run()
    except Exception:  # noqa: BLE001 - reported here, so that the other scenarios finish
        print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok     {name} ({time.monotonic() - started_at:.0f} s)", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(prog="scripts/upgrade-test")
    parser.add_argument("program_directory", type=Path)
    parser.add_argument("filters", nargs="*", default=[""])
    arguments = parser.parse_args()
    names = [
        name
        for name in SCENARIOS
        if any(pattern in name for pattern in arguments.filters)
    ]
    if not names:
        parser.error(f"no scenario matches {arguments.filters}; they are {SCENARIOS}")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    programs = arguments.program_directory
    directory = Path(tempfile.mkdtemp(prefix="run-", dir=programs.parent / "upgrade"))
    with ExitStack() as cleanup, ThreadPoolExecutor(2 * len(SCENARIOS)) as pool:
        blob_stores = {
            kind: pool.submit(start_blob_store, kind, directory / kind, cleanup)
            for kind in {name.split("-")[2] for name in names}
        }
        runs = [
            pool.submit(run_scenario, name, programs, directory, blob_stores)
            for name in names
        ]
    if not all(run.result() for run in runs):
        sys.exit(f"error: an upgrade scenario failed; the logs are in {directory}")
    shutil.rmtree(directory)


main()
