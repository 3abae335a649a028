"""The worker's threads: for each source one that polls and one that renews leases, and those that run batches."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from routed.registry.event_registry import EventRegistry
from routed.runtime.aws.client import error_code
from routed.runtime.aws.sqs import group_of
from routed.runtime.context import is_host
from routed.runtime.report.logs import log
from routed.runtime.settle.attempts import jitter
from routed.runtime.tracebacks import log_background_failure
from routed.work.broker import Broker, Settings
from routed.work.leases import Leases
from routed.work.runner import Runner, deliveries
from routed.work.turns import BRISK_SECONDS, Job, Turns

POLL_SECONDS, LONGEST_PAUSE = 5, 10
WATCH_SECONDS = 0.25
SUSPECT_PAST_ATTEMPTS = 12
"""Deliveries beyond `max_attempts`. Failures that were seen take fewer, even with an hour of `retry_for`."""


class Host:
    def __init__(
        self,
        registries: Sequence[EventRegistry],
        broker: Broker,
        settings: Settings,
        *,
        only: Collection[str] = (),
        concurrency: int = 1,
        notes_folder: Path | None = None,
    ) -> None:
        self._broker, self._settings, self._concurrency = broker, settings, concurrency
        feeds = broker.open(registries, only)
        self._turns, self._stopped = Turns(concurrency), threading.Event()
        self._runner = Runner(registries, broker, settings.function, self._turns, notes_folder)
        self._wires = self._runner.wires
        self._leases = {name: Leases(name, feed, self._runner.notes(name)) for name, feed in feeds.items()}
        for name in feeds:
            self._turns.limits[name] = getattr(self._wires[name].source, "max_concurrency", None) or concurrency
        self._brisk = dict.fromkeys(feeds, 1)
        """By source: how many of its messages have lately taken BRISK_SECONDS."""
        self._crashed = False

    def run(self) -> bool:
        """Until `stop`, and then until all that has started is settled. Whether it ended well."""
        ended = threading.Event()
        keepers = [self._start(self._keep, each, ended) for each in self._leases.values()]
        keepers.append(self._start(self._watch, ended))
        pollers = [self._start(self._poll, each) for each in self._leases.values()]
        runners = [self._start(self._work) for _ in range(self._concurrency)]
        log.info("Serving %s.", ", ".join(self._leases))
        self._stopped.wait()
        log.info("Stopping, once what has started is finished.")
        for threads, then in ((pollers, self._turns.close), (runners, ended.set)):
            for thread in threads:
                thread.join()
            then()
        for thread in keepers:
            thread.join()
        ended_well = self._runner.close()
        self._broker.close()
        log.info("Stopped.")
        return ended_well and not self._crashed

    def stop(self) -> None:
        self._turns.stop()
        self._stopped.set()

    def _start(self, loop: Callable[..., None], *arguments: Any) -> threading.Thread:
        def guarded() -> None:
            is_host.set(True)
            try:
                loop(*arguments)
            except BaseException as error:  # A worker that has lost a thread must not look healthy.
                log_background_failure(error)
                self._crashed = True
                self.stop()
                self._turns.close()

        (thread := threading.Thread(target=guarded, name=f"routed{loop.__name__}", daemon=True)).start()
        return thread

    def _keep(self, leases: Leases, ended: threading.Event) -> None:
        while not ended.wait(self._settings.lease / 3):
            leases.extend()

    def _watch(self, ended: threading.Event) -> None:
        """A slow batch is shed a round after it is cut, so that a record that was about to start has done so."""
        while not ended.wait(WATCH_SECONDS):
            for job in self._turns.running():
                if job.is_cut and job.shed:
                    job.shed()
                elif time.monotonic() - job.began > 2 * BRISK_SECONDS:
                    job.is_cut, self._brisk[job.source] = not job.must_run, 1

    def _poll(self, leases: Leases) -> None:
        name, setbacks = leases.name, 0
        while self._turns.await_room(name, lambda: self._brisk[name] > 1 and not self._wires[name].source.ordered):
            records: list[Any] = []
            try:
                self._fetch(leases, records)
                if setbacks:
                    log.info('The broker is back, for "%s".', name, extra={"source": name})
                setbacks = 0
            except Exception as error:
                if setbacks % 30 == 0:
                    log.warning('Could not receive from "%s": %s.', name, error_code(error), extra={"source": name})
                setbacks += 1
                if not records:
                    self._stopped.wait(min(0.1 * 2 ** min(setbacks, 10), LONGEST_PAUSE))
            job = self._job(leases, records)
            job.must_run = self._wires[name].source.ordered
            if job.records and not self._turns.offer(job):
                leases.put_back([(each, 0) for each in job.records], have_run=False)

    def _fetch(self, leases: Leases, records: list[Any]) -> None:
        """Only a route that takes a batch gains by waiting for one to fill."""
        wire = self._wires[leases.name]
        size, window = getattr(wire.source, "batch_size", 1), getattr(wire.source, "batch_window", 0) * wire.defers
        enough = max(self._brisk[leases.name], getattr(wire.source, "concurrency", 1))
        count = (size or 10) if wire.defers else min(size or leases.feed.most, enough)
        # A poll ahead of time is over before a slow batch is shed, so that it does not take that back.
        until, seconds = 0.0, POLL_SECONDS if self._turns.has_a_runner(leases.name) else BRISK_SECONDS
        while len(records) < count and seconds > 0 and not self._turns.is_stopping:
            leases.hold(more := leases.feed.receive(count - len(records), min(seconds, POLL_SECONDS)))
            records += more
            until = until or time.monotonic() + window
            seconds = until - time.monotonic() if records else 0

    def _job(self, leases: Leases, records: list[Any]) -> Job:
        """A suspect is parted from its batch, whose other records come back at different times."""
        wire = self._wires[leases.name]
        limit = getattr(wire.source, "max_attempts", 0) + SUSPECT_PAST_ATTEMPTS
        again = (each for each in records if each["attributes"]["ApproximateReceiveCount"] != "1")
        suspect = next(
            (it for it in again if leases.notes.get(it["messageId"]).running or deliveries(it) > limit), None
        )
        if suspect is None:
            return Job(leases.name, records)
        group = group_of if wire.source.ordered else lambda record: record["messageId"]
        kept = [each for each in records if group(each) == group(suspect)]
        others = (each for each in records if group(each) != group(suspect))
        delays = [(each, self._settings.lease * jitter(str(group(each)), deliveries(suspect))) for each in others]
        leases.put_back(delays, have_run=False)
        return Job(leases.name, kept, is_suspect=True)

    def _work(self) -> None:
        while job := self._turns.take():
            self._runner.run(job, self._leases[job.source])
            each = max((time.monotonic() - job.began) / len(job.records), 1e-6)
            most = 1 if job.is_cut else min(int(BRISK_SECONDS / each), 4 * self._brisk[job.source], 10_000)
            self._brisk[job.source] = max(most, 1)
            self._turns.end(job)
