"""Merged profiles of many hosts."""

import json
import random
from dataclasses import replace

import pytest

from avxkit.host.machine import Host
from avxprof.analysis.report import report_on
from avxprof.profile.columns import merge
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    MAIN,
    PARSE,
    SERVER,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof

ZEN = Host("", "AMD EPYC", "AuthenticAMD-25-11-1")


def recorded(name, wide=100, exposed=0.2, samples=1000, host=HOST):
    process = replace(SERVER, host=replace(host, name=name))
    plain = profile(
        sample(MAIN, CHACHA, count=wide, process=process),
        sample(MAIN, PARSE, count=samples - wide, process=process),
        sample(MAIN, CHACHA, event="bursts", weight=300, process=process),
    )
    return with_bursts(plain, exposed)


def usual(count):
    chance = random.Random(0)
    return [
        recorded(f"web{n}", chance.randint(80, 120), chance.uniform(0.17, 0.23))
        for n in range(count)
    ]


def test_the_hosts_that_stand_out_are_named(tmp_path):
    hosts = [*usual(97), recorded("hot", wide=600), recorded("cold", wide=1)]
    hosts.append(recorded("bursty", exposed=0.85))
    inputs = [f"-i{saved(tmp_path, each, f'{n}.profile')}" for n, each in enumerate(hosts)]
    document = json.loads(avxprof("report", "--format=json", *inputs).stdout)
    odd = {row["name"]: row["stands_out"] for row in document["hosts"] if row["stands_out"]}
    assert odd == {"hot": ["zmm"], "cold": ["zmm"], "bursty": ["estimated loss", "exposed"]}
    assert len(document["hosts"]) == 100
    text = avxprof("report", *inputs).stdout
    assert "Of the 100 hosts, 3 stand out: bursty (" in " ".join(text.split())
    assert len(text.splitlines()) < 100


def test_a_host_with_few_samples_does_not_stand_out_by_chance():
    report = report_on(merge([*usual(20), recorded("idle", wide=3, samples=10)]))
    assert "None of the 21 hosts stands out" in report.conclusion


def test_each_host_is_priced_at_its_own_drop():
    alone = report_on(recorded("old", exposed=0.8)).verdict.loss
    others = [recorded(f"zen{n}", exposed=0.8, host=ZEN) for n in range(3)]
    verdict = report_on(merge([recorded("old", exposed=0.8), *others])).verdict
    assert alone == pytest.approx(0.8 * (1 - 2.4 / 2.8))
    assert verdict.loss == pytest.approx(alone / 4)
    assert "old loses most, 11.4%" in verdict.text


def test_a_host_whose_drop_is_unknown_is_not_priced_in_silence():
    unknown = recorded("new", host=Host("", "Some CPU", "GenuineIntel-6-FE-1"))
    verdict = report_on(merge([recorded("old"), unknown])).verdict
    assert "prices every host at the drop of old" in verdict.text
