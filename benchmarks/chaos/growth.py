"""Watches long-lived processes for leaks."""

import asyncio
import statistics

MIN_SAMPLES = 60  # In a shorter run, pools and caches are still filling.
TOLERANCES = {"memory MB": 5, "threads": 2, "descriptors": 4}


class Growth:
    def __init__(self, processes):
        self._processes = processes
        self.samples = {(process.name, name): [] for process in processes for name in TOLERANCES}

    async def watch(self):
        while True:
            for process in self._processes:
                values = process.megabytes, process.stats.num_threads(), process.stats.num_fds()
                for name, value in zip(TOLERANCES, values, strict=True):
                    self.samples[process.name, name].append(value)
            await asyncio.sleep(1)

    def rows(self):
        return [
            {"resource": f"{process}: {name}"} | trend(values, TOLERANCES[name])
            for (process, name), values in self.samples.items()
            if values
        ]


def trend(values, tolerance):
    """Counts swing with the load, so a leak is when the early peak has become the usual."""
    third = max(1, len(values) // 3)
    early_peak, late = max(values[:third]), statistics.median_low(values[-third:])
    verdict = "grew" if late > early_peak + tolerance else "flat"
    return {
        "first third, median": statistics.median_low(values[:third]),
        "first third, peak": early_peak,
        "last third, median": late,
        "trend": verdict if len(values) >= MIN_SAMPLES else "too short to tell",
    }
