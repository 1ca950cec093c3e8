"""Results as tables for people, and as a JSON file."""

import json
from dataclasses import asdict
from itertools import groupby

from bench.results import FIGURES, Result, Target

HEADINGS = dict(
    zip(FIGURES, ("msg/s", "CPU µs/msg", "p50 ms", "p99 ms", "peak MB", "added MB", "seconds"), strict=True)
)


def number(value):
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def verdict(target):
    bound = f"at least {target.at_least:g}" if target.at_most is None else f"at most {target.at_most:g}"
    unit = target.unit if target.unit in ("x", "%") else f" {target.unit}"
    value = "not measured" if target.value is None else number(target.value) + unit
    return f"{'met' if target.met else 'MISSED':6}  {target.what}: {value} ({bound}{unit})"


def tables(findings):
    order = list(dict.fromkeys(each.case for each in findings))
    for case, group in groupby(sorted(findings, key=lambda each: order.index(each.case)), lambda each: each.case):
        of_case = list(group)
        results = [each for each in of_case if isinstance(each, Result)]
        yield f"\n{case}"
        yield from _table(results) if results else ()
        yield from (f"  {verdict(each)}" for each in of_case if isinstance(each, Target))


def _table(results):
    shown = [name for name in FIGURES if any(name in result.figures for result in results)]
    width = max(len(result.contender) for result in results)
    yield f"  {'':{width}}" + "".join(f"{HEADINGS[name]:>12}" for name in shown)
    for result in results:
        cells = "".join(f"{number(getattr(result, name)):>12}" for name in shown)
        remark = f"FAILED: {result.error}" if result.error else result.note
        yield f"  {result.contender:{width}}{cells}  {remark}".rstrip()


def summary(findings):
    targets = [each for each in findings if isinstance(each, Target)]
    yield f"\n{sum(target.met for target in targets)} of {len(targets)} targets met"
    yield from (f"  {verdict(target)}  [{target.case}]" for target in targets if not target.met)


def save(path, setting, findings_by_job):
    jobs = {
        job: {
            "results": [asdict(each) for each in findings if isinstance(each, Result)],
            "targets": [asdict(each) | {"met": each.met} for each in findings if isinstance(each, Target)],
        }
        for job, findings in findings_by_job.items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"setting": setting, "jobs": jobs}, indent=1) + "\n")
