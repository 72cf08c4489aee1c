import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tune_policies

SOURCE = Path(tune_policies.__file__).parent
LAYERS = [
    ("errors", "text"),
    ("rules",),
    ("storage",),
    ("plugins",),
    ("results",),
    ("cli", "integrations"),
    ("__init__", "__main__"),
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
MODULES = {path.relative_to(SOURCE).with_suffix("").parts: path for path in SOURCE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_downward():
    upward = [
        (module, name)
        for module, path in MODULES.items()
        for name in imports(path)
        if name.startswith("tune_policies.") and HEIGHT[name.split(".")[1]] > HEIGHT[module[0]]
    ]
    assert upward == []


def test_rules_see_no_ray_no_file_and_no_clock():
    paths = [path for module, path in MODULES.items() if module[0] == "rules"]
    used = {name.split(".")[0] for path in paths for name in imports(path)}
    assert used <= {
        "tune_policies",
        "collections",
        "dataclasses",
        "difflib",
        "math",
        "numbers",
        "typing",
    }


def test_one_module_touches_rays_private_parts():
    private_import = re.compile(r"ray\.(.*\.)?(_|execution)")
    private_attribute = re.compile(
        r"\b(controller|trial)\.(_|run_metadata|temporary_state|storage)"
    )
    touching = {
        module
        for module, path in MODULES.items()
        if any(map(private_import.match, imports(path)))
        or private_attribute.search(path.read_text())
    }
    assert touching == {("plugins", "ray_private")}


def test_every_public_name_exists():
    assert all(hasattr(tune_policies, name) for name in tune_policies.__all__)


@pytest.mark.parametrize("name", ["torch", "lightning", "xgboost", "transformers"])
def test_a_missing_framework_names_its_extra(name):
    hide = f"sys.modules['{name}'] = sys.modules['pytorch_lightning'] = None"
    script = f"import sys; {hide}; import tune_policies.integrations.{name}"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"tune-policies[{name}]" in failed.stderr
