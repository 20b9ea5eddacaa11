"""The report as a browser would parse it."""

from html.parser import HTMLParser

from kernelmill.codegen.report import render
from kernelmill.frontends import spec
from kernelmill.targets.target import get_native_target
from kernelmill.transforms.pipeline import lower_problem
from support import models

MARKUP = "</title><script>alert('&amp;')</script>\"'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def find_all(self, expected_tag):
        return [attributes for tag, attributes in self.elements if tag == expected_tag]


def test_a_model_with_markup_in_its_names():
    nodes = "a = Conv(x, w) b = Conv(a, w) c = Conv(b, w) y = Conv(c, w)"
    model = models.parse_model(f"(float[1,16,12,12] x) => (y) {{ {nodes} }}", w=(16, 16, 3, 3))
    for node in model.graph.node:
        node.name = MARKUP
    model.graph.node[0].input[0] = model.graph.input[0].name = MARKUP
    program = lower_problem(*models.load_model(model), get_native_target())
    page = Page(render(MARKUP, [program]))

    assert not page.find_all("script")
    assert page.texts.count(MARKUP) == 1 + len(program.run)
    assert {step.algorithm for step in program.run} <= set(page.texts)
    rows = {f"#{row['id']}" for row in page.find_all("tr") if row}
    for _, attributes in page.elements:
        assert "src" not in attributes and attributes.get("href", min(rows)) in rows

    boxes = [
        [float(rect[name].rstrip("%")) for name in ("x", "width", "y", "height")]
        for rect in page.find_all("rect")
    ]
    assert len(boxes) >= 3
    for i, (x, width, y, height) in enumerate(boxes):
        assert min(x, y) >= 0 and max(x + width, y + height) < 100.01
        for x2, width2, y2, height2 in boxes[:i]:
            gaps = x - x2 - width2, x2 - x - width, y - y2 - height2, y2 - y - height
            assert max(gaps) > -0.01, "two buffers overlap"


def test_a_spec_has_a_section_for_each_kernel():
    text = """[[kernel]]
        operator = "conv2d"
        input = ["N", 8, 9, 9]
        weight = [8, 8, 3, 3]
        dtype = ["f32", "f16"]"""
    programs = [
        lower_problem(problem, get_native_target()) for problem in spec.parse(text).problems
    ]
    page = Page(render("layers", programs))
    assert len(page.find_all("details")) == 2
    assert len(page.find_all("tr")) == sum(1 + len(p.pack) + len(p.run) for p in programs)
