import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tune_policies

SOURCE = Path(tune_policies.__file__).parent
MODULES = {path.relative_to(SOURCE).with_suffix("").parts: path for path in SOURCE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_rules_see_no_ray_no_file_and_no_clock():
    paths = [path for module, path in MODULES.items() if module[:2] == ("core", "rules")]
    used = {name.split(".")[0] for path in paths for name in imports(path)}
    assert used <= {
        "tune_policies",
        "collections",
        "dataclasses",
        "difflib",
        "bisect",
        "heapq",
        "copyreg",
        "hashlib",
        "sys",
        "types",
        "re",
        "math",
        "numbers",
        "operator",
        "typing",
        "enum",
        "fnmatch",
    }


def test_one_package_touches_rays_private_parts():
    private_import = re.compile(r"ray\.(.*\.)?(_|execution|experimental)")
    private_attribute = re.compile(
        r"\b(controller|trial|trainable|actor)\.(_|run_metadata|temporary_state|storage)"
        r"|_checkpoint_results|__ray_|experiment_state-|\.tune_metadata"
    )
    touching = {
        module[0]
        for module, path in MODULES.items()
        if any(map(private_import.match, imports(path)))
        or private_attribute.search(path.read_text())
    }
    assert touching == {"ray_compat"}


def test_every_public_name_exists():
    assert all(hasattr(tune_policies, name) for name in tune_policies.__all__)


@pytest.mark.parametrize(
    "name",
    ["torch", "lightning", "xgboost", "transformers", "lightgbm", "keras", "mlflow", "wandb"],
)
@pytest.mark.costly
def test_a_missing_framework_names_its_extra(name):
    hide = f"sys.modules['{name}'] = sys.modules['pytorch_lightning'] = None"
    script = f"import sys; {hide}; import tune_policies.integrations.{name}"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"tune-policies[{name}]" in failed.stderr


def test_every_private_name_of_rays_is_checked_before_training():
    from tune_policies.ray_compat import checks

    listed, used = set(re.findall(r"\w+", " ".join(checks._NEEDED.values()))), set()
    for path in (SOURCE / "ray_compat").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(ast.Name("self" | "endings" | "sys")):
                    pass
                case ast.Attribute(attr=name) | ast.Call(
                    ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]
                ):
                    used.add(name)
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    assert len(private) > 50 and private - listed == set()
