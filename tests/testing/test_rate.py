"""`rate=` is a ceiling on a source's handler calls."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from routed import Batch, Delivery, Event, EventRegistry, Queue, RegistryError, Retry, Stream, Topic
from routed.registry.options import Rate, parse_rate
from routed.testing import Harness
from tests.support.events import Item

pytestmark = pytest.mark.usefixtures("no_logs")
STYLES = ["plain", "async", "batch", "transaction"]


class Transaction:
    pass


def transaction():
    yield Transaction()


class Vendor:
    """Notes when each message reached it, and on which attempt."""

    def __init__(self, source, style="plain", seconds=0, **options):
        self.times, self.attempts, self.ids, self._seconds = [], set(), [], seconds
        registry = EventRegistry()
        registry.provide(Transaction, transaction, scope="invocation")
        registry.register("K", getattr(self, f"_{style}"), source=source)
        self.harness = Harness(registry, **options)

    def _plain(self, item: Item, delivery: Delivery):
        self.times.append(self.harness.now.timestamp())
        self.attempts.add(delivery.attempt)
        self.ids.append(int(item.id))
        self.harness.spend(self._seconds)
        if item.do == "retry" and delivery.attempt == 1:
            raise Retry(after=1)

    async def _async(self, item: Item, delivery: Delivery):
        self._plain(item, delivery)

    def _batch(self, items: Batch[Item]):
        for item, delivery in zip(items, items.deliveries, strict=True):
            self._plain(item, delivery)

    def _transaction(self, item: Item, delivery: Delivery, transaction: Transaction):
        self._plain(item, delivery)

    def run(self, count, do="ok"):
        self.harness.send("q", *(Item(id=str(n), do=do) for n in range(count)), group="g")
        self.harness.advance(timedelta(days=1))

    def most_calls_within(self, seconds):
        times = sorted(self.times)
        return max(sum(start <= time < start + seconds - 0.001 for time in times) for start in times)

    @property
    def duration(self):
        return max(self.times) - min(self.times)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("source", [Queue("q", rate="10/minute"), Topic("q", rate="10/minute")], ids=repr)
def test_a_backlog_keeps_to_the_rate_and_uses_up_no_receives(source, style):
    vendor = Vendor(source, style)
    vendor.run(1000)
    assert sorted(vendor.ids) == list(range(1000))
    assert vendor.attempts == {1}
    assert vendor.duration == pytest.approx(6000, abs=30)
    assert vendor.most_calls_within(60) == 10


@pytest.mark.parametrize("style", ["plain", "async"])
@pytest.mark.parametrize("options", [{"concurrency": 5}, {"max_concurrency": 10}, {"batch_size": 1}], ids=repr)
def test_the_rate_holds_with_other_options(options, style):
    vendor = Vendor(Queue("q", rate="10/second", **options), style)
    vendor.run(600)
    assert len(vendor.ids) == 600
    assert vendor.duration == pytest.approx(60, abs=3)
    assert vendor.most_calls_within(1) == 10


@pytest.mark.parametrize(("calls", "invocations", "most"), [(5, 2, 4), (11, 3, 9), (3, 3, 3), (1, 2, 2)])
def test_each_invocation_gets_a_whole_share_of_the_rate(calls, invocations, most):
    vendor = Vendor(Queue("q", rate=f"{calls}/second", max_concurrency=invocations))
    vendor.run(100)
    assert vendor.most_calls_within(1) == most


def test_a_fifo_group_keeps_its_order_at_the_rate():
    vendor = Vendor(Queue("q", fifo=True, rate="60/minute"))
    vendor.run(100)
    assert vendor.ids == list(range(100))
    assert vendor.most_calls_within(60) <= 60


@pytest.mark.parametrize("seconds", [1, 11])
def test_a_handlers_own_time_is_part_of_its_turn(seconds):
    vendor = Vendor(Queue("q", rate="10/minute"), seconds=seconds)
    vendor.run(100)
    assert vendor.attempts == {1}
    assert vendor.duration == pytest.approx(600, abs=30)


def test_a_retry_takes_a_turn_too():
    vendor = Vendor(Queue("q", rate="10/minute"), allow_failures=True)
    vendor.run(50, "retry")
    assert len(vendor.ids) == 100
    assert vendor.most_calls_within(60) == 10


def test_each_element_of_an_array_takes_a_turn():
    vendor = Vendor(Queue("q", rate="2/second"))
    vendor.harness.send("q", [{"id": str(n)} for n in range(10)])
    assert vendor.duration == pytest.approx(9)


@pytest.mark.parametrize("style", STYLES)
def test_an_array_whose_turns_cannot_fit_is_dead_lettered_unrun(style):
    vendor = Vendor(Queue("q", rate="10/minute"), style, allow_failures=True)
    vendor.harness.send("q", [{"id": str(n)} for n in range(4)])
    [letter] = vendor.harness.dead_letters("q")
    assert letter.reason == "at this rate, its 4 elements need 48 s, and one message may take 24 s"
    assert vendor.ids == []


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("fifo", [False, True])
def test_arrays_that_do_not_fit_together_each_run_once(style, fifo):
    vendor = Vendor(Queue("q", rate="10/second", fifo=fifo), style, allow_failures=True)
    vendor.harness.send("q", *([{"id": str(100 * array + n)} for n in range(100)] for array in range(10)))
    vendor.harness.advance(timedelta(hours=1))
    assert sorted(vendor.ids) == list(range(1000))
    assert vendor.duration >= 80


def test_a_batch_call_gets_no_more_than_one_share():
    vendor = Vendor(Queue("q", rate="10/second"), "batch")
    vendor.run(200)
    assert vendor.most_calls_within(1) == 10


def test_waiting_for_a_turn_does_not_make_a_slow_handler_time_out():
    registry = EventRegistry()
    registry.register("K", lambda seconds: harness.spend(seconds["s"]), source=Queue("q", rate="10/minute"))
    harness = Harness(registry)
    harness.send("q", *({"s": seconds} for seconds in [1, 20] * 10))
    harness.advance(timedelta(minutes=10))
    assert harness.failures == []


@pytest.mark.parametrize(("override", "seconds"), [("1/second", 100), (None, 0)])
def test_a_stage_overrides_the_rate(override, seconds):
    vendor = Vendor(Queue("q", rate="10/minute"), options={"q": {"rate": override}})
    vendor.run(100)
    assert vendor.duration == pytest.approx(seconds, abs=5)


def test_a_rate_that_does_not_fit_the_timeout_is_refused_with_the_timeout_that_would():
    with pytest.raises(RegistryError, match=r"spend 120 s on a message.*timeout=Duration.seconds\(150\)"):
        Vendor(Queue("q", rate="60/hour"))
    vendor = Vendor(Queue("q", rate="60/hour"), timeout=timedelta(seconds=150))
    vendor.run(120)
    assert vendor.most_calls_within(3600) == 60


@pytest.mark.parametrize("rate", ["10", "10/day", "0/second", "-1/second", "ten/second", "", 10, "1e3/second"])
def test_a_rate_that_is_not_well_written_is_refused(rate):
    with pytest.raises(RegistryError, match='such as "10/second"'):
        Vendor(Queue("q", rate=rate))


def test_only_queue_backed_sources_take_a_rate():
    assert Event("shop", "K", rate="1/second").rate == "1/second"
    with pytest.raises(TypeError, match="rate"):
        Stream("q", rate="1/second")


@given(
    st.integers(1, 10**9 - 1),
    st.sampled_from([("second", 1), ("minute", 60), ("hour", 3600)]),
    st.sampled_from(["{}/{}", " {} / {}s ", "{}.0/{}\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_a_rate_means_the_same_however_it_is_typed(count, unit, form, case):
    assert parse_rate(case(form.format(count, unit[0]))) == Rate(count, unit[1])


@given(st.text("0123456789./ secondhurmit-", max_size=14))
def test_any_text_is_a_rate_above_zero_or_none(text):
    rate = parse_rate(text)
    assert rate is None or rate.interval > 0
