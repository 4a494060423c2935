import ast
import re
import subprocess
import sys
from pathlib import Path

import jaxae

ROOT = Path(__file__).parents[1]
PACKAGE = Path(jaxae.__file__).parent
SOURCES = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.stem[0] != "_"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_point_down_the_documented_layout():
    parts = re.findall(r"^\| `(\w+)` ", (ROOT / "docs/contributing.md").read_text(), re.M)
    assert set(parts) == set(map(part_of, SOURCES))
    for path in SOURCES:
        imported = {name.split(".")[1] for name in imports(path) if name.startswith("jaxae.")}
        assert imported <= set(parts[parts.index(part_of(path)) :]), path


def test_only_data_and_training_know_of_tracers_and_meshes():
    for path in SOURCES:
        if part_of(path) not in ("data", "training"):
            assert not re.search(r"is_tracer|tracing\(|Tracer|Mesh|shard", path.read_text()), path


def test_no_private_api_of_a_dependency_and_few_annotations_that_say_nothing():
    annotations = []
    for path in SOURCES:
        assert not [name for name in imports(path) if "._" in name], path
        for node in ast.walk(ast.parse(path.read_text())):
            found = getattr(node, "annotation", None) or getattr(node, "returns", None)
            annotations += [ast.unparse(found)] if found else []
    assert sum("Any" in re.split(r"\W", text) for text in annotations) < 0.02 * len(annotations)


def test_import_is_light_and_training_changes_no_global_setting():
    program = """
import sys, jax, numpy
before = dict(jax.config.values)
import jaxae
assert not {"sklearn", "matplotlib", "pooch", "flax.nnx", "pandas"} & set(sys.modules)
jaxae.pretrain(jax.random.key(0), numpy.eye(3), 2, solver=jaxae.LBFGS(2))
assert before.items() <= jax.config.values.items()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
