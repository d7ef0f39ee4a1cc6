"""The engine's counters, in Prometheus's format."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from cudarun.engine.engine import Engine

_GAUGE_ENDINGS = ("_sequences", "_pages")  # these counters describe the present; the others are totals


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in asdict(self._engine.counters()).items():
            family = GaugeMetricFamily if name.endswith(_GAUGE_ENDINGS) else CounterMetricFamily
            yield family(f"cudarun_{name}", name.replace("_", " ").capitalize(), value)
