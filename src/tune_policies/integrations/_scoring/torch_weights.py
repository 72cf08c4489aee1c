"""A PyTorch module's tensors, as an `Evaluation` needs them. Lightning and Transformers use it."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from tune_policies.integrations._saving.sharded_state import is_shard
from tune_policies.integrations._scoring.evaluation import Evaluation, Fingerprints, Role

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A layer is inspected at most this often in a batch, since a recurrent model calls it many times.
_MOST_LOOKS = 4


class _Place(NamedTuple):
    """Where a trained weight is, so that a look also finds a tensor that has replaced it."""

    owner: torch.nn.Module
    attribute: str
    names: list[str]
    is_own: bool  # Whether it is the watched layer's own, and not a part's.


class TorchWeights:
    """Only rank 0 looks at the weights, since it is the one that writes them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._fixed = module, None
        tensors = self.tensors()
        # FSDP's first version and DeepSpeed gather and free weights at times of their own.
        is_opaque = any(_is_managed(tensor) for tensor in tensors.values())
        if is_opaque or (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            self._fixed = dict[str, torch.Tensor]()
        elif any(map(is_shard, tensors.values())):
            self._fixed = tensors  # In a forward pass, the module lists gathered copies instead.

    @property
    def can_copy(self) -> bool:
        return self._fixed is None

    def tensors(self) -> dict[str, torch.Tensor]:
        if self._fixed is not None:
            return self._fixed
        parameters = self._module.named_parameters(remove_duplicate=False)
        named = (*parameters, *self._module.named_buffers(remove_duplicate=False))
        return {n: t for n, t in named if not (torch.nn.parameter.is_lazy(t) or t.is_meta)}

    def roles(self) -> dict[str, Role]:
        tensors = self.tensors()
        layers = {
            name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.requires_grad
        }

        def role(name: str) -> Role:
            if tensors[name].requires_grad:
                return Role.TRAINED
            return Role.STATISTIC if name.rpartition(".")[0] in layers else Role.SPARE

        return {name: role(name) for name in tensors}

    def fingerprints(self) -> Fingerprints:
        return {name: fingerprint(tensor) for name, tensor in self.tensors().items()}

    @torch.inference_mode(False)
    def copy(self, names: Iterable[str]) -> dict[str, Any]:
        tensors = self.tensors()
        return {name: tensors[name].detach().to("cpu", copy=True) for name in names}

    def assign(self, values: Mapping[str, Any]) -> None:
        tensors = self.tensors()
        for name, value in values.items():
            tensors[name].data.copy_(value)

    def trained_layers(self) -> dict[int, list[_Place]]:
        """By the id of each module that has trained weights of its own: where those are.

        They include the weights of its parts, which it may use without calling them.
        """
        modules = dict(self._module.named_modules(remove_duplicate=False)) if self.can_copy else {}
        names: dict[int, list[str]] = defaultdict(list)  # A tied weight has several names.
        for name, tensor in self.tensors().items():
            names[id(tensor)] += [name] * tensor.requires_grad
        return {
            id(layer): [
                _Place(part, attribute, names[id(weight)], part is layer)
                for part in layer.modules()
                for attribute, weight in part.named_parameters(recurse=False)
                if names[id(weight)]
            ]
            for layer in modules.values()
            if any(names[id(weight)] for weight in layer.parameters(recurse=False))
        }


class ForwardWatch:
    """Shows an evaluation each layer's weights as that layer runs, until `close` is called.

    A script may swap weights in for no longer than one call, in a `with` block. The hooks are
    PyTorch's global ones, so that the script can still copy or pickle its modules.
    """

    def __init__(
        self, weights: TorchWeights, evaluation: Evaluation, when: Callable[[], bool] = lambda: True
    ) -> None:
        """`when` says whether the pass in hand belongs to the evaluation."""
        self.looks: Counter[int] = Counter()  # By the id of the layer.
        self._layers, self._evaluation, self._when = weights.trained_layers(), evaluation, when
        watch = weakref.ref(self)

        def hook(is_after: bool, layer: torch.nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling() and (alive := watch()) is not None:
                alive._look(id(layer), is_after)

        registry, hooks = torch.nn.modules.module, ExitStack()
        hooks.enter_context(registry.register_module_forward_pre_hook(partial(hook, False)))
        hooks.enter_context(registry.register_module_forward_hook(partial(hook, True)))
        self.close = weakref.finalize(self, hooks.close)

    def _look(self, layer: int, is_after: bool) -> None:
        """Look after each call, and also before a repeated one, so that a swap between two calls
        is told from a change that the layer makes itself.
        """
        count = self.looks[layer]
        if layer not in self._layers or count >= _MOST_LOOKS or not (is_after or count):
            return
        if self._when():
            self.looks[layer] += is_after
            # A submodule that has been called was already inspected in its own hook.
            places = [
                one for one in self._layers[layer] if one.is_own or not self.looks[id(one.owner)]
            ]
            found = ((one, fingerprint(getattr(one.owner, one.attribute))) for one in places)
            now = {name: value for place, value in found for name in place.names}
            self._evaluation.see_layer(now, by_itself=is_after and count > 0)


def fingerprint(tensor: torch.Tensor) -> Hashable:
    """Two sums of its bits, which are exact, and are worked out on the tensor's own device."""
    values: Any = tensor.detach()
    values = values.to_local() if is_shard(values) else values
    if values.is_quantized or type(values) is not torch.Tensor:
        return values.shape, values.dtype  # Its bits cannot be read, and training leaves it alone.
    values = values if values.layout == torch.strided else values.to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    bits = values.reshape(-1).contiguous().view(kind)
    return values.shape, bits.sum(dtype=kind).item(), bits[::2].sum(dtype=kind).item()


def from_rank_zero(value: Any) -> Any:
    """Every rank must call this, and all get rank 0's value."""
    box = [value]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(box, src=0)
    return box[0]


def _is_managed(tensor: torch.Tensor) -> bool:
    is_flat = type(tensor).__name__ == "FlatParameter" or hasattr(tensor, "_fsdp_flattened")
    return is_flat or hasattr(tensor, "ds_id")
