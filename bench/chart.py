"""Draw the headline rates of a benchmark run as an SVG."""

import argparse
import json
from html import escape
from pathlib import Path

from bench import RESULTS
from bench.report import number

JOBS = ("consume", "relay", "publish", "calls")
WIDTH, MARGIN, BARS_START, LONGEST_BAR, ROW = 760, 20, 200, 470, 22

# It has a background of its own, so that it reads on light and dark pages alike.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.case { font-weight: 600; font-size: 14px }
.name { text-anchor: end }
.small { font-size: 11px; fill: #59636e }
.page { fill: #fff } .ours { fill: #1f6feb } .peer { fill: #afb8c1 }
"""


def rates_by_case(run):
    cases = {}
    for job in JOBS:
        for result in run["jobs"].get(job, {}).get("results", ()):
            if result["rate"]:
                cases.setdefault(result["case"], {})[result["contender"]] = result["rate"]
    return cases


def draw(run):
    cases = rates_by_case(run)
    if not cases:
        raise ValueError(f"it has no rates from any of the jobs {', '.join(JOBS)}")
    shapes, y = [_text(MARGIN, 24, "Messages a second. Each group has a scale of its own.", "small")], 24
    for case, rates in cases.items():
        y += ROW + 10
        shapes.append(_text(MARGIN, y, case[0].upper() + case[1:], "case"))
        for contender, rate in sorted(rates.items(), key=lambda each: -each[1]):
            y += ROW
            length = LONGEST_BAR * rate / max(rates.values())
            kind = "ours" if contender.startswith("leveret") else "peer"
            shapes += [
                _text(BARS_START - 8, y, contender, "name"),
                f'<rect class="{kind}" x="{BARS_START}" y="{y - 12}" width="{length:.1f}" height="15" rx="2"/>',
                _text(BARS_START + length + 6, y, number(rate), "rate"),
            ]
    caption = "RabbitMQ {RabbitMQ}, Python {Python}, {cores} cores ({processor}), {sizes} sizes, median of {median of}"
    shapes.append(_text(MARGIN, y + 32, caption.format_map(run["setting"]), "small"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 48}" width="{WIDTH}" role="img">',
            "<title>Messages a second, for Leveret and its peers</title>",
            f"<style>{STYLE}</style>",
            '<rect class="page" width="100%" height="100%" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x, y, text, kind):
    return f'<text class="{kind}" x="{x:.0f}" y="{y}">{escape(text)}</text>'


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("svg", nargs="?", type=Path, default=RESULTS.with_suffix(".svg"), help="where to write it")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON file of a run")
    options = parser.parse_args()
    try:
        options.svg.write_text(draw(json.loads(options.results.read_text())))
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot draw {options.results}, which `make bench` writes: {error}\n")
    print(f"Saved in {options.svg}")


if __name__ == "__main__":
    main()
