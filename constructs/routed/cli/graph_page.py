"""The graph as one HTML page with an SVG drawing: no script and no request, so it works offline."""

from dataclasses import dataclass, field
from html import escape
from itertools import pairwise
from statistics import mean

from routed.cli.graph import Edge, Graph, Node
from routed.cli.output import inert

_CHARACTER, _LINE, _GAP, _COLUMN_GAP, _LONGEST = 7.4, 16, 18, 46, 44
_STYLE = """
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { margin: 2rem }
svg { font: 12px ui-monospace, monospace; max-width: 100%; height: auto }
text { fill: CanvasText; text-anchor: middle }
.title { font-weight: bold }
.subtitle { opacity: .7 }
rect { stroke-width: 1.5 }
.function rect { fill: #e8890c33; stroke: #e8890c }
.source rect { fill: #2f7de122; stroke: #2f7de1 }
.dead rect { fill: #d6404018; stroke: #d64040 }
.keys rect { fill: Canvas }
path { fill: none; stroke: #888; stroke-width: 1.5 }
path.dead { stroke: #d64040; stroke-dasharray: 5 4 }
marker path { fill: #888; stroke: none }
"""


@dataclass(eq=False)
class _Box:
    """A node, an edge's keys, or an empty slot that keeps a long edge clear of the boxes that it passes."""

    lines: list[str]
    role: str
    neighbours: list["_Box"] = field(default_factory=list)
    x: float = 0
    y: float = 0
    reach: float = 0
    """Half its column's width. Edges bend only between columns, so they cross no box."""

    @property
    def width(self) -> float:
        return max((min(len(line), _LONGEST) * _CHARACTER + 20 for line in self.lines), default=0)

    @property
    def height(self) -> float:
        return max(len(self.lines), 2) * _LINE + 16


def page(graph: Graph) -> str:
    ranks = _ranks(graph.nodes, graph.edges)
    boxes = {node.id: _Box([node.title, node.subtitle], node.role) for node in graph.nodes}
    columns: list[list[_Box]] = [[] for _ in range(max(ranks.values()) + 1)]
    for name, box in boxes.items():
        columns[ranks[name]].append(box)
    routes = []
    for edge in graph.edges:
        first, last = ranks[edge.start], ranks[edge.end]
        between = range(first + 1, last) if first < last else range(first - 1, last, -1)
        slots = [_Box(edge.label() if rank == between[0] else [], "keys") for rank in between]
        for rank, slot in zip(between, slots, strict=True):
            columns[rank].append(slot)
        routes.append([boxes[edge.start], *slots, boxes[edge.end]])
        for one, other in pairwise(routes[-1]):
            one.neighbours.append(other)
            other.neighbours.append(one)
    width, height = _arrange(columns)
    drawing = [*map(_line, graph.edges, routes), *(_shape(box) for column in columns for box in column if box.lines)]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Routes</title>
<style>{_STYLE}</style>
<h1>Routes</h1>
<p>Sources are blue and functions orange. Dashed lines lead to where failed messages are kept.</p>
<svg role="img" aria-label="The app's routes" width="{width:.0f}" viewBox="0 0 {width:.0f} {height:.0f}">
<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">
<path d="M0 0L8 4L0 8z"/></marker>
{chr(10).join(drawing)}
</svg>
</html>
"""


def _ranks(nodes: list[Node], edges: list[Edge]) -> dict[str, int]:
    """Each node's column: even, to leave one for the keys, and after all that feed it, except round a cycle."""
    feeders = {node.id: [edge.start for edge in edges if edge.end == node.id] for node in nodes}
    ranks: dict[str, int] = {}
    while waiting := [node for node in nodes if node.id not in ranks]:
        ready = [node for node in waiting if all(each in ranks for each in feeders[node.id])]
        entered = [node for node in waiting if node.role != "dead" and any(each in ranks for each in feeders[node.id])]
        for node in ready or entered[:1] or [node for node in waiting if node.role == "source"][:1]:
            ranks[node.id] = max((ranks[each] + 2 for each in feeders[node.id] if each in ranks), default=0)
    for name in (name for name, fed_by in feeders.items() if not fed_by):  # Beside the first that it feeds.
        ranks[name] = min(ranks[edge.end] for edge in edges if edge.start == name) - 2
    return ranks


def _arrange(columns: list[list[_Box]]) -> tuple[float, float]:
    """Move each box towards the mean height of its neighbours, which uncrosses most edges."""
    height = max(sum(box.height + _GAP for box in column) for column in columns) + _GAP
    for sweep in range(9):
        for column in columns[:: -1 if sweep % 2 else 1]:
            wanted = {box: mean(each.y for each in box.neighbours) if sweep else 0 for box in column}
            column.sort(key=wanted.__getitem__)
            top, needed = _GAP / 2, sum(box.height + _GAP for box in column)
            for box in column:
                top = min(max(top, wanted[box] - (box.height + _GAP) * len(column) / 2), height - needed)
                box.y = top + (box.height + _GAP) / 2
                top, needed = top + box.height + _GAP, needed - box.height - _GAP
    left = 2.0
    for column in columns:
        width = max((box.width for box in column), default=0)
        for box in column:
            box.x, box.reach = left + width / 2, width / 2
        left += width + _COLUMN_GAP
    return left, height


def _line(edge: Edge, route: list[_Box]) -> str:
    side = 1 if route[0].x < route[-1].x else -1
    steps = [f"M{route[0].x + side * route[0].width / 2:.0f} {route[0].y:.0f}"]
    for one, other in pairwise(route):
        start, end = one.x + side * one.reach, other.x - side * other.reach
        middle = (start + end) / 2
        steps.append(
            f"L{start:.0f} {one.y:.0f}C{middle:.0f} {one.y:.0f} {middle:.0f} {other.y:.0f} {end:.0f} {other.y:.0f}"
        )
    steps.append(f"H{route[-1].x - side * route[-1].width / 2:.0f}")
    return f'<path class="{"dead" if edge.dead else ""}" marker-end="url(#tip)" d="{"".join(steps)}"/>'


def _shape(box: _Box) -> str:
    styles = [""] * len(box.lines) if box.role == "keys" else ["title", "subtitle"]
    first = box.y - (len(box.lines) - 1) * _LINE / 2 + 4
    texts = [
        f'<text class="{style}" x="{box.x:.0f}" y="{first + index * _LINE:.0f}">{escape(inert(_cut(line)))}</text>'
        for index, (line, style) in enumerate(zip(box.lines, styles, strict=True))
    ]
    place = f'x="{box.x - box.width / 2:.0f}" y="{box.y - box.height / 2:.0f}"'
    rect = f'<rect {place} width="{box.width:.0f}" height="{box.height:.0f}" rx="{18 if box.role == "source" else 5}"/>'
    return f'<g class="{box.role}"><title>{escape(inert(", ".join(box.lines)))}</title>{rect}{"".join(texts)}</g>'


def _cut(line: str) -> str:
    return line if len(line) <= _LONGEST else line[: _LONGEST - 1] + "…"
