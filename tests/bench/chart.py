"""Draws the chat scenario's CPU per event as an SVG bar chart."""

from tests.bench.comparisons import CPU, LITELLM_STREAMS
from tests.bench.report import Report

LEFT, BAR_WIDTH, ROW_HEIGHT, TOP = 110, 400, 30, 62


def draw(report: Report) -> str:
    costs = {name: row[CPU] for name, row in report.rows.items() if CPU in row}
    # On LiteLLM's scale the other bars could not be told apart, so it gets a line of text.
    litellm = costs.pop("litellm", None)
    scale = BAR_WIDTH / max((cost.high for cost in costs.values()), default=1)
    parts = [
        '<text x="16" y="26" font-weight="bold">CPU time per event, µs (lower is better)</text>',
        f'<text x="16" y="46" font-size="12">{report.load}: median, lowest and highest</text>',
    ]
    y = TOP
    for name, cost in sorted(costs.items(), key=lambda item: item[1].median):
        colour = "#2f81f7" if name == "tailrace" else "#afb8c1"
        low, high = LEFT + cost.low * scale, LEFT + cost.high * scale
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{cost.median * scale:.1f}" height="20" fill="{colour}"/>',
            f'<path d="M{low:.1f} {y + 10}H{high:.1f}" stroke="#1f2328"/>',
            f'<text x="{high + 8:.1f}" y="{y + 15}">{cost.median:.1f}</text>',
        ]
        y += ROW_HEIGHT
    if litellm:
        remark = f"{litellm.median:.0f}, off the scale, with {LITELLM_STREAMS} streams"
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">litellm</text>',
            f'<text x="{LEFT}" y="{y + 15}">{remark}</text>',
        ]
        y += ROW_HEIGHT
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="580" height="{y + 8}" role="img" '
            'font-family="sans-serif" font-size="14" fill="#1f2328">',
            "<title>CPU time per event, by proxy</title>",
            # A background of its own keeps it legible on light and dark pages.
            '<rect width="100%" height="100%" rx="8" fill="#f6f8fa"/>',
            *parts,
            "</svg>\n",
        ]
    )
