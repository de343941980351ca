"""The ratios as an SVG bar chart."""

from html import escape

COLOURS = ("#2a6fb0", "#d9822b")
LEFT, WIDTH, BAR = 250, 400, 16


def chart(rows):
    works = list(dict.fromkeys(row.work for row in rows))
    disks = list(dict.fromkeys(row.disk for row in rows))
    scale = WIDTH / max(row.ratio for row in rows)
    group = BAR * len(disks) + 14
    bottom = 62 + group * len(works)
    parts = ['<text x="12" y="22" font-weight="bold">Times as fast as a plain transaction for each change</text>']
    for index, (name, colour) in enumerate([*zip(disks, COLOURS, strict=True), ("target", "#111")]):
        x, width = LEFT + 110 * index, 2 if name == "target" else 12
        parts.append(f'<rect x="{x}" y="35" width="{width}" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + width + 5}" y="46">{escape(name)}</text>')
    for index, work in enumerate(works):
        parts.append(
            f'<text x="{LEFT - 10}" y="{62 + group * index + BAR + 4}" text-anchor="end">{escape(work)}</text>'
        )
    for row in rows:
        y = 62 + group * works.index(row.work) + BAR * disks.index(row.disk)
        colour, length = COLOURS[disks.index(row.disk)], row.ratio * scale
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>')
        end = LEFT + max(length, (row.target or 0) * scale)
        parts.append(f'<text x="{end + 6:.0f}" y="{y + 12}">{row.ratio:.1f}x</text>')
        if row.target:
            parts.append(
                f'<rect x="{LEFT + row.target * scale:.0f}" y="{y}" width="2" height="{BAR - 2}" fill="#111"/>'
            )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{bottom}"'
            ' font-family="sans-serif" font-size="13" fill="#111">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *parts,
            "</svg>\n",
        ]
    )
