"""One self-contained HTML page. All text is escaped, and all figures are embedded."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from pontryagin.files import replaced_atomically
from pontryagin.report.panels import Panel, draw

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 66rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d9dee6 }
ul { background: #f2f5fa; border-left: 4px solid #1f77b4; padding: .8rem 1rem .8rem 2.2rem }
img { max-width: 100% }
.scroll { overflow-x: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; overflow-wrap: normal }
td, th { padding: .2rem 1.4rem .2rem 0; text-align: left; border-bottom: 1px solid #e6e9ef }
"""


@dataclass
class Section:
    title: str
    text: str = ""
    table: Sequence[Sequence[str]] = ()  # Its first row is the header.
    panels: list[Panel] = field(default_factory=list)
    finding: str = ""

    def html(self) -> str:
        parts = [f"<h2>{escape(self.title)}</h2>", f"<p>{escape(self.text)}</p>" * bool(self.text)]
        if self.panels:
            figure, image = draw(self.panels), io.BytesIO()
            figure.savefig(image, format="png", dpi=120)
            described = escape("; ".join(panel.title for panel in self.panels))
            source = "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
            parts.append(f'<img width="{figure.get_figwidth() * 80:.0f}" alt="{described}" src="{source}">')
        if self.table:
            tags = ["th"] + ["td"] * (len(self.table) - 1)
            rows = (
                "".join(f"<{t}>{escape(cell)}</{t}>" for cell in row) for t, row in zip(tags, self.table, strict=True)
            )
            parts.append(f'<div class="scroll"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>')
        return "\n".join(parts)


@dataclass
class Report:
    title: str
    findings: list[str]
    sections: list[Section]

    def html(self) -> str:
        findings = "".join(f"<li>{escape(finding)}</li>" for finding in self.findings)
        return (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">\n'
            f"<title>{escape(self.title)}</title><style>{_STYLE}</style>\n<h1>{escape(self.title)}</h1>\n"
            f"<h2>Findings</h2><ul>{findings}</ul>\n"
            + "\n".join(section.html() for section in self.sections)
            + "</html>\n"
        )

    def save(self, path: str | Path) -> None:
        page = self.html().encode()
        with replaced_atomically(Path(path)) as file:
            file.write(page)

    def __str__(self) -> str:
        return "\n".join(f"- {finding}" for finding in self.findings)
