"""Writes the benchmarks' results into docs/performance.md, and draws its chart. `report.py RESULTS`"""

import json
import sys
from pathlib import Path

from harness import number
from matplotlib.figure import Figure
from matplotlib.patches import Patch

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
MARK = "<!-- `make report` writes the rest. -->\n"
MET, MISSED = "#2b7bba", "#e08a2e"


def read(path):
    """Heading -> (work, peer) -> build -> row."""
    sections = {}
    for row in map(json.loads, Path(path).read_text("utf-8").splitlines()):
        if "heading" in row:
            section = sections.setdefault(row["heading"], {})
        else:
            section.setdefault((row["work"], row.get("peer_name")), {})[row["build"]] = row
    return sections


def amount(row, field="ours"):
    return f"{number(row[field])}{'' if row['unit'] == '/s' else ' '}{row['unit']}"


def verdict(row):
    if "ratio" not in row:
        return amount(row)
    ratio = f"{row['ratio']:.2f}x"
    if row["goal"] is None:
        return ratio
    return f"{ratio}, goal {row['goal']:g}x" if row["ratio"] >= row["goal"] else f"**{ratio}, misses {row['goal']:g}x**"


def table(heading, rows):
    has_peers = any(peer for _, peer in rows)
    header = ["Work", "taskreg", "Peer", "Compiled", "Pure"] if has_peers else ["Work", "Compiled", "Pure"]
    lines = [header, ["---"] * len(header)]
    for (work, peer), builds in rows.items():
        compiled = builds["compiled"]
        sides = [amount(compiled), f"{peer}, {amount(compiled, 'peer')}"] if peer else ["", ""] * has_peers
        lines.append([work, *sides, verdict(compiled), verdict(builds["pure"])])
    return f"\n### {heading}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def draw(rows):
    figure = Figure(figsize=(10, 0.8 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    colours = [MET if row["ratio"] >= row["goal"] else MISSED for row in rows]
    axes.barh(places, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    goals = axes.scatter([row["goal"] for row in rows], places, marker="|", s=170, color="black", label="goal")
    for place, row in enumerate(rows):
        axes.text(max(row["ratio"], row["goal"]) * 1.05, place, f"{row['ratio']:.1f}x", va="center", size=9)
    axes.set(xscale="log", xlim=(0.7, 130), ylim=(len(rows) - 0.4, -0.6), xlabel="times better than the peer, compiled")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_yticks(places, [f"{row['work']} / {row['peer_name']}" for row in rows], size=9)
    axes.legend(handles=[Patch(color=MET, label="met"), Patch(color=MISSED, label="missed"), goals], loc="upper right")
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)


def main(path):
    sections = read(path)
    introduction, _ = PAGE.read_text("utf-8").split(MARK)
    PAGE.write_text(introduction + MARK + "".join(table(*section) for section in sections.items()), "utf-8")
    compiled = [builds["compiled"] for rows in sections.values() for builds in rows.values()]
    draw([row for row in compiled if row.get("goal")])


if __name__ == "__main__":
    main(*sys.argv[1:])
