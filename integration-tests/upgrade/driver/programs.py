"""Runs the command and the fixture of either version on one broker, database and blob store."""

import json
import os
import queue
import subprocess
import threading
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

RELEASED, CURRENT = "released", "current"
CLI = {RELEASED: "released-cli", CURRENT: "surebus"}
FIXTURE = {RELEASED: "released-fixture", CURRENT: "upgrade-fixture"}

# The timeout of every wait. Only a failing run reaches it.
TIMEOUT_SECONDS = 120


def wait_until_equal(description, get_actual, expected):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (actual := get_actual()) != expected:
        if time.monotonic() > deadline:
            assert_equal(f"{description} after {TIMEOUT_SECONDS} s", actual, expected)
        time.sleep(0.5)


def assert_equal(description, actual, expected):
    if actual != expected:
        raise AssertionError(
            f"{description}: expected {expected!r:.1500}, got {actual!r:.1500}"
        )


class Deployment:
    """Creates a database on entry. On exit, kills its processes, and deletes its endpoints and database."""

    def __init__(
        self,
        *,
        program_directory,
        directory,
        prefix,
        broker_url,
        database,
        blob_store_url,
    ):
        self.program_directory = program_directory
        self.directory = directory
        self.prefix = prefix
        self.broker_url = broker_url
        self.database = database
        self.database_url = f"sqlite:{directory}/bus.db"
        self.blob_store_url = blob_store_url
        self.instances = []
        self.cleanup = ExitStack()

    def __enter__(self):
        self.directory.mkdir()
        if self.database == "postgres":
            server_url = os.environ["SUREBUS_TEST_POSTGRES"]
            name = self.prefix.replace("-", "_")
            self.query(f"CREATE DATABASE {name}", server_url)
            self.cleanup.callback(
                self.query, f"DROP DATABASE {name} WITH (FORCE)", server_url
            )
            self.database_url = urlsplit(server_url)._replace(path=f"/{name}").geturl()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def remove_endpoints_on_exit(self, endpoints):
        mode = {"remove_endpoints": self.build_config(endpoints=endpoints)}
        self.cleanup.callback(self.run_program, FIXTURE[CURRENT], json.dumps(mode))

    def query(self, sql, database_url=None):
        """Returns the first column of the rows, which must be text."""
        mode = {
            "query": {"database_url": database_url or self.database_url, "sql": sql}
        }
        return json.loads(self.run_program(FIXTURE[RELEASED], json.dumps(mode)))

    def write_topology(self, version, endpoints):
        """Returns the path of the topology file."""
        mode = {"print_topology": self.build_config(endpoints=endpoints)}
        path = self.directory / f"topology-{version}.json"
        path.write_text(self.run_program(FIXTURE[version], json.dumps(mode)))
        return path

    def run_cli(self, version, *arguments, **options):
        """Returns the JSON value of each line of output."""
        output = self.run_program(CLI[version], "--json", *arguments, **options)
        return [json.loads(line) for line in output.splitlines()]

    def start_instance(self, version, **options):
        log = self.directory / f"{len(self.instances)}-{version}.log"
        mode = {"run": self.build_config(**options)}
        command = [self.program_directory / FIXTURE[version], json.dumps(mode)]
        environment = self.build_environment(FIXTURE[version])
        instance = Instance(version, command, environment, log)
        self.instances.append(instance)
        self.cleanup.callback(instance.kill)
        instance.read_result()
        return instance

    def build_config(
        self, *, endpoints=(), relay=False, verify_only=False, inject_failures=False
    ):
        return {
            "prefix": self.prefix,
            "broker_url": self.broker_url,
            "database_url": self.database_url,
            "blob_store_url": self.blob_store_url,
            "endpoints": endpoints,
            "relay": relay,
            "verify_only": verify_only,
            "inject_failures": inject_failures,
        }

    def build_environment(self, program_name):
        if program_name not in (CLI[RELEASED], FIXTURE[RELEASED]):
            return dict(os.environ)
        preload = self.program_directory / "released-preload.so"
        return os.environ | {"LD_PRELOAD": str(preload)}

    def run_program(self, name, *arguments, stdin="", with_database=True):
        urls = {
            "BUS_URL": self.broker_url,
            "DATABASE_URL": self.database_url,
            "CLAIM_CHECK_URL": self.blob_store_url,
        }
        environment = self.build_environment(name) | urls
        if not with_database:
            del environment["DATABASE_URL"]
        process = subprocess.run(
            [self.program_directory / name, *arguments],
            input=stdin,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
        if process.returncode != 0:
            raise AssertionError(
                f"{name} {arguments} exited with {process.returncode}\n"
                f"{process.stdout:.3000}{process.stderr:.3000}"
            )
        return process.stdout


class Instance:
    """A running fixture. `calls` has one entry for each successful call of a handler."""

    def __init__(self, version, command, environment, log):
        self.version = version
        self.log = log
        self.calls = []
        self.results = queue.Queue()
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        self.reader = threading.Thread(target=self.read_output, daemon=True)
        self.reader.start()

    def read_output(self):
        for line in self.process.stdout:
            match json.loads(line):
                case {"call": call}:
                    self.calls.append(call)
                case {"result": result}:
                    self.results.put(result)
        self.results.shutdown()

    def read_result(self):
        try:
            return self.results.get(timeout=TIMEOUT_SECONDS)
        except queue.Empty, queue.ShutDown:
            raise AssertionError(self.describe_failure("did not answer")) from None

    def execute(self, command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        return self.read_result()

    def shut_down(self):
        self.process.stdin.close()
        status = self.process.wait(TIMEOUT_SECONDS)
        self.reader.join()
        assert status == 0, self.describe_failure(f"exited with {status}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def describe_failure(self, failure):
        return f"the {self.version} fixture {failure}; {self.log} ends:\n{self.log.read_text()[-2000:]}"
