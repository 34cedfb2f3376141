"""The geometry of a chain's graph: each fire stands to the right of those that it came after."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ngnd.api.history import Row
from ngnd.dashboard.filters import short_key

NODE_WIDTH_PX = 176
NODE_HEIGHT_PX = 44
COLUMN_GAP_PX = 36
ROW_GAP_PX = 12
MAX_NODES = 200
MAX_LABEL_CHARS = 22


class ChainNode(NamedTuple):
    """One fire, and its top left corner."""

    run: Row
    label: str
    x: int
    y: int


class ChainGraph(NamedTuple):
    """A drawn chain, ready for the template."""

    nodes: list[ChainNode]
    edges: list[str]  # SVG paths
    width: int
    height: int
    fire_count: int  # more than there are nodes, if the chain is too large to draw whole
    node_width: int = NODE_WIDTH_PX
    node_height: int = NODE_HEIGHT_PX


def draw(fires: list[Row]) -> ChainGraph | None:
    """`fires` are those of `whole_chain`, in which an upstream comes before its followers."""
    if not fires:
        return None
    columns: dict[int, int] = {}
    column_sizes: Counter[int] = Counter()
    nodes: dict[int, ChainNode] = {}
    edges = []
    for run in fires[:MAX_NODES]:
        upstreams = [run_id for run_id in run["after"] if run_id in nodes]
        column = columns[run["id"]] = max((columns[each] + 1 for each in upstreams), default=0)
        node = nodes[run["id"]] = ChainNode(
            run,
            short_key(run["task"], MAX_LABEL_CHARS),
            x=column * (NODE_WIDTH_PX + COLUMN_GAP_PX),
            y=column_sizes[column] * (NODE_HEIGHT_PX + ROW_GAP_PX),
        )
        column_sizes[column] += 1
        edges += [_edge(nodes[each], node) for each in upstreams]
    width = max(node.x for node in nodes.values()) + NODE_WIDTH_PX
    height = max(node.y for node in nodes.values()) + NODE_HEIGHT_PX
    return ChainGraph(list(nodes.values()), edges, width, height, len(fires))


def _edge(upstream: ChainNode, follower: ChainNode) -> str:
    """An edge that passes other columns goes between their rows, and not behind their nodes."""
    start_x, start_y = upstream.x + NODE_WIDTH_PX, upstream.y + NODE_HEIGHT_PX // 2
    last_gap_x = follower.x - COLUMN_GAP_PX
    path, y = f"M{start_x} {start_y}", start_y
    if last_gap_x > start_x:
        y = upstream.y + NODE_HEIGHT_PX + ROW_GAP_PX // 2
        path += f"{_curve(y - start_y)}H{last_gap_x}"
    return path + _curve(follower.y + NODE_HEIGHT_PX // 2 - y)


def _curve(drop_px: int) -> str:
    """Across the gap between two columns."""
    half = COLUMN_GAP_PX // 2
    return f"c{half} 0 {half} {drop_px} {COLUMN_GAP_PX} {drop_px}"
