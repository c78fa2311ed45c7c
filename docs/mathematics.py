"""A hook for MkDocs that turns formulas into MathML, which browsers show without a script or a download."""

import html
import re

from latex2mathml.converter import convert

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(page_html: str, **_: object) -> str:
    def as_mathml(formula: re.Match) -> str:
        return convert(html.unescape(formula[2]), display="block" if formula[1] == "div" else "inline")

    return _FORMULA.sub(as_mathml, page_html)
