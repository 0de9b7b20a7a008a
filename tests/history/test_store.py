"""Searches and sums agree with a plain reading of every request."""

import itertools
import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from proxy.exchange import Exchange, Query
from proxy.report.store import QUARTER_S, SCHEMA, Store

START = 1_790_000_100
VERDICTS = [("completed", None), ("truncated", "upstream_closed"), ("rejected", "overloaded")]


@pytest.fixture
def store():
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        for statement in SCHEMA:
            database.execute(statement)
        yield Store(database)


def fill(store, chance, batches, step_s, budget_bytes=2**30):
    records, numbers, at = [], itertools.count(), START
    for _ in range(batches):
        at += chance.uniform(0, step_s)
        outcome, reason = chance.choice(VERDICTS)
        alike = {
            "client": chance.choice(["a", "b", "%"]),
            "outcome": outcome,
            "reason": reason,
            "findings": chance.choice([None, ["x", "xy"], ["xy"]]),
        }
        batch = []
        for _ in range(chance.choice([1, 1, 5])):
            if batch and (at + 1) // QUARTER_S != at // QUARTER_S:
                break
            at += chance.random()
            counts = {"output_tokens": chance.randrange(99), "is_counted_by_peer": chance.random() < 0.1}
            counts["user"] = chance.choice([None, "ann", "bo", "joann", "ann\nbo"])
            batch.append(
                (at, Exchange(f"r{next(numbers)}", 0, duration_s=chance.uniform(0, 60), **alike, **counts))
            )
        store.add_batch("answers", batch)
        store.trim(budget_bytes, 0)
        records += batch
    return records


def some_time(chance, records):
    return chance.choice([None, chance.choice(records)[0] + chance.uniform(-0.5, 0.5)])


def assert_usage_is_that_of_its_range(store, records, since, until):
    found, expected = store.usage(since, until), Counter()
    assert (found.since or 0) <= (since or 0)
    assert (found.until or 2**40) >= (until or 2**40)
    for at, one in records:
        if (found.since or 0) <= at < (found.until or 2**40) and one.outcome != "rejected":
            expected[one.client, "requests"] += 1
            expected[one.client, "output_tokens"] += 0 if one.is_counted_by_peer else one.output_tokens
    names = ("requests", "output_tokens")
    assert {(row["client"], name): row[name] for row in found.usage for name in names} == expected
    return found


@pytest.mark.parametrize("seed", range(3))
def test_a_search_finds_the_latest_that_fit_and_sums_are_exact_to_the_request(store, seed):
    chance = random.Random(seed)
    records = fill(store, chance, 300, 30)
    for _ in range(150):
        times = some_time(chance, records), some_time(chance, records)
        since, until = sorted(times) if all(times) else times
        client, user, finding = (chance.choice([None, name]) for name in ("%", "ann", "x"))
        outcome = chance.choice([None, "completed", "overloaded", "truncated/upstream_closed"])
        expected = [
            one.request_id
            for at, one in reversed(records)
            if (since or 0) <= at
            and at - one.duration_s <= (until or at)
            and (client or one.client, user or one.user) == (one.client, one.user)
            and (not finding or finding in (one.findings or ()))
            and (outcome or "") in f"{one.outcome}/{one.reason}"
        ]
        found = store.search(Query(None, since, until, client, user, outcome, finding), 25)
        assert [one.request_id for _, one in found] == expected[:25]
        usage = assert_usage_is_that_of_its_range(store, records, since, until)
        assert (usage.since, usage.until) == (since, until)


def test_where_requests_have_gone_the_sums_are_those_of_the_wider_range_that_they_name(store):
    chance = random.Random(0)
    records = fill(store, chance, 2000, 1500, budget_bytes=2**18)
    assert store.one("SELECT max(span) FROM sums") > QUARTER_S
    assert not store.search(Query(records[len(records) // 2][1].request_id), 1)
    for _ in range(100):
        times = some_time(chance, records), some_time(chance, records)
        assert_usage_is_that_of_its_range(store, records, *(sorted(times) if all(times) else times))


def test_a_flood_of_callers_names_pushes_out_no_earlier_day(store):
    for day in range(31):
        exchange = Exchange("r", 0, client="team", outcome="completed", output_tokens=1)
        store.add_batch("answers", [(START + day * 86400, exchange)])
    for number in range(3000):
        exchange = Exchange("r", 0, client=f"made-up-{number}", outcome="http_error", reason="worker_4xx")
        store.add_batch("refusals", [(START + 30 * 86400, exchange)])
        store.trim(2**20, 0)
    usage = store.usage(None, None).usage
    assert (usage[0]["client"], usage[0]["requests"]) == ("team", 31)
    assert sum(row["requests"] for row in usage) == 3031
