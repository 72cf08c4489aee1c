"""Reading what `save_pretrained` writes: the folders of Transformers, and peft's adapters."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_policies.errors import needs_extra

INDEX = ".index.json"
_WEIGHTS = re.compile(
    r"(adapter_model|(diffusion_)?(pytorch_)?model)\.(safetensors|bin)(\.index\.json)?"
)
_PEFT_PREFIX = "base_model.model."
# These settings of an adapter change its outputs and leave its tensors' shapes as they are.
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "alpha")


def is_weights(path: Path) -> bool:
    """Whether it is the file with a pretrained model's weights, or the index of their shards."""
    config = "adapter_config.json" if is_adapter(path) else "config.json"
    return bool(_WEIGHTS.fullmatch(path.name)) and path.with_name(config).is_file()


def is_adapter(path: Path) -> bool:
    return path.name.startswith("adapter_model.")


def shards(index: Path) -> list[Path]:
    """The files that an index names. They lie beside it, and it may lead nowhere else."""
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for name in names:
        if Path(name).name != name or not index.with_name(name).is_file():
            raise FileNotFoundError(f"{index.name} names {name!r}, which is not beside it.")
    return [index.with_name(name) for name in names]


def as_transformers_loads_it(folder: Path, model: Any) -> dict[str, Any]:
    """The weights under the model's own keys.

    Transformers saves some architectures under older keys, which only its loader can translate.
    """
    twin, found = type(model).from_pretrained(
        folder,
        config=model.config,
        dtype=model.dtype,
        output_loading_info=True,
        local_files_only=True,
    )
    for kind in ("missing", "unexpected"):
        if keys := sorted(found[f"{kind}_keys"]):
            raise RuntimeError(
                f"The checkpoint does not fit the model. The {kind} keys are {keys}."
            )
    return dict(twin.state_dict())


def load_adapter(model: Any, file: Path, state: Mapping[str, Any]) -> None:
    """Load an adapter into a peft model that has one of the same kind, or else change nothing."""
    if not (configs := getattr(model, "peft_config", None)):
        raise ValueError(
            "The checkpoint is a peft adapter, and the model has none. Pass the model that "
            "peft.get_peft_model gives, or use PeftModel.from_pretrained on a download."
        )
    with needs_extra("peft", "Loading an adapter"):
        import peft

    # peft saves each adapter but the default one in a folder of its own name.
    name = file.parent.name if file.parent.name in configs else next(iter(configs))
    _check_scaling(file.with_name("adapter_config.json"), configs[name])
    needed = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    needed, known, saved = (
        {key.removeprefix(_PEFT_PREFIX): value for key, value in one.items()}
        for one in (needed, {**model.state_dict(), **needed}, state)
    )
    for key in (*needed, *saved):
        was, now = (tuple(one[key].shape) if key in one else "missing" for one in (saved, known))
        if was != now:
            raise RuntimeError(
                f"The adapter does not fit the model: {key!r} is {was} in the checkpoint, and "
                f"{now} in the model."
            )
    peft.set_peft_model_state_dict(model, dict(state), adapter_name=name)


def _check_scaling(file: Path, config: Any) -> None:
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    for setting in filter(saved.__contains__, _SCALING):
        if saved[setting] != (own := getattr(config, setting, None)):
            raise ValueError(
                f"The adapter was trained with {setting}={saved[setting]!r}, and the model has "
                f"{own!r}. Build the model from the checkpoint's own config."
            )
