import ast
import doctest
import importlib
import re
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxsample as js
from jaxsample._core.arguments import is_concrete
from jaxsample._core.report.problems import Checked, RowChecked

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The functions that take a message: its place among the arguments, and its kind.
REPORTERS = {
    "invalid": (1, "Invalid"),
    "doubtful": (1, "Doubtful"),
    "imprecise": (1, "Doubtful"),
    "warn": (0, "Doubtful"),
    "test": (2, "Doubtful"),
}
# The calls with which a page means to show a result that is not ok.
SHOWN_FAILURES = {"warnings": ["jax.vmap(beyond)(jnp.array([1.0, 6.0]))"]}


def python_blocks(page):
    blocks = re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return list(map(textwrap.dedent, blocks))


class WatchedCalls(ast.NodeTransformer):
    """Turns each `f(x)` into `_watch(f(x), "f(x)")`."""

    def visit_Call(self, node):
        source = ast.Constant(ast.unparse(node))
        return ast.Call(ast.Name("_watch", ast.Load()), [self.generic_visit(node), source], [])


def calls_that_are_not_ok(blocks):
    """Run the blocks. Watching calls finds results that have no name, or soon lose it."""
    failed = []

    def has_verdict(value):
        return isinstance(value, Checked | RowChecked)

    def watch(value, source):
        results = filter(has_verdict, jax.tree.leaves(value, is_leaf=has_verdict))
        if any(is_concrete(result.ok) and not result.ok.all() for result in results):
            failed.append(source)
        return value

    names = {"_watch": watch}
    for block in blocks:
        tree = ast.fix_missing_locations(WatchedCalls().visit(ast.parse(block)))
        exec(compile(tree, "<manual>", "exec"), names)
        if isinstance(names.get("samples"), jax.Array):
            assert jnp.isfinite(names["samples"]).all()
    return failed


@pytest.mark.parametrize(
    "block",
    [
        "other = draw(x)",
        "print(draw(x).indices)",
        "for row in (x, jnp.zeros(2)): result = draw(row)",
        "state, outputs = jax.jit(lambda x: (x, {'step': draw(x)}))(x)",
        "runs = jax.vmap(judge)(x)",
    ],
)
def test_a_result_that_is_not_ok_is_found_whatever_its_name(block):
    start = textwrap.dedent("""
        import jax, jax.numpy as jnp, jaxsample as js
        from jaxsample._core.report.problems import Checked, doubtful
        draw = lambda x: js.weights.resample(jax.random.key(0), x)
        judge = lambda x: Checked((doubtful(jnp.isnan(x), "NaN"),))
    """)
    assert not calls_that_are_not_ok([start, "x = jnp.array([0, 1.0])", block])
    assert calls_that_are_not_ok([start, "x = jnp.array([0, jnp.nan])", block])


@pytest.mark.slow(optimised=False)
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.stem)
def test_a_pages_code_runs_and_is_ok(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert calls_that_are_not_ok(python_blocks(page)) == SHOWN_FAILURES.get(page.stem, [])


def words_of(node):
    """An expression's literal text, with an ellipsis for each value that is filled in."""
    if isinstance(node, ast.Constant):
        return re.sub(r"\{.*?\}", "…", str(node.value))
    if isinstance(node, ast.FormattedValue):
        return "…"
    return "".join(map(words_of, ast.iter_child_nodes(node)))


def messages_of(module):
    """Each message with its kind, or with None if it comes from a table of faults."""
    nodes = list(ast.walk(ast.parse(module.read_text(encoding="utf-8"))))
    assigned = [
        (ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0]), node)
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign)
    ]
    for name, node in assigned:
        if name == "MESSAGES" and isinstance(node.value, ast.Dict):
            yield from ((words_of(value), None) for value in node.value.values)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if reporter := REPORTERS.get(ast.unparse(call.func).removeprefix("warnings.")):
            place, kind = reporter
            source = ast.unparse(call.args[place])
            values = [node.value for name, node in assigned if name == source] or [call.args[place]]
            for words in map(words_of, values):
                # The others only pass on a message from elsewhere.
                if "MESSAGES" not in source and re.search(r"\w", words):
                    yield words, kind


def test_the_page_of_warnings_has_every_message_and_no_other():
    page = (ROOT / "docs" / "warnings.md").read_text(encoding="utf-8")
    rows = set(re.findall(r"^\| (.*?) \| (Invalid|Doubtful|Row) \|", page, re.MULTILINE))
    messages = {found for module in ROOT.glob("jaxsample/**/*.py") for found in messages_of(module)}
    pairs = [
        ((quote, listed), (message, kind))
        for quote, listed in rows
        for message, kind in messages
        if kind in (listed, None)
        and re.search(".*".join(re.escape(part.strip()) for part in quote.split("…")), message)
    ]
    listed, raised = zip(*pairs, strict=True)
    assert messages - set(raised) == set(), "Add these to docs/warnings.md."
    assert rows - set(listed) == set(), "The source no longer has these."


@pytest.mark.parametrize(
    "module",
    [
        "control._weights",
        "decoding._sample",
        "diffusion._schedule",
        "diffusion._times",
        "gradients._expectation",
        "gradients._gaussian",
        "gradients._kl",
        "gradients._relaxed",
        "qmc._sobol",
        "weights._normalize",
        "weights._resample",
    ],
)
def test_the_docstrings_examples(module):
    outcome = doctest.testmod(
        importlib.import_module(f"jaxsample.{module}"),
        extraglobs={"jax": jax, "jnp": jnp, "js": js},
    )
    assert outcome.attempted
    assert not outcome.failed
