"""A PyTorch module's tensors, as an `Evaluation` needs them. Lightning and Transformers use it."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from tune_policies.integrations._evaluation import Evaluation, Fingerprints, Role
from tune_policies.integrations._sharded import is_shard

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The most looks in one batch, since a recurrent model calls the same layer at every token.
_MOST_LOOKS = 4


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

    def trained_layers(self) -> set[int]:
        """The ids of the modules that have trained weights of their own."""
        return {
            id(layer)
            for layer in (self._module.modules() if self.can_copy else ())
            if any(weight.requires_grad for weight in layer.parameters(recurse=False))
        }


class ForwardWatch:
    """Shows an evaluation its weights from inside a forward pass, until `close` is called.

    A script may swap weights in for no longer than one call, in a `with` block. The hook is
    PyTorch's global one, so that the script can still copy or pickle its modules.
    """

    def __init__(
        self, weights: TorchWeights, evaluation: Evaluation, when: Callable[[], bool] = lambda: True
    ) -> None:
        """`when` says whether the pass in hand belongs to the evaluation."""
        self.looks = 0
        self._layers, self._evaluation, self._when = weights.trained_layers(), evaluation, when
        watch = weakref.ref(self)

        def after_forward(layer: torch.nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling() and (alive := watch()) is not None:
                alive._after_forward(layer)

        hook = torch.nn.modules.module.register_module_forward_hook(after_forward)
        self.close = weakref.finalize(self, hook.remove)

    def _after_forward(self, layer: torch.nn.Module) -> None:
        if id(layer) in self._layers and self.looks < _MOST_LOOKS and self._when():
            self._layers = {id(layer)}  # One look for each pass through the model is enough.
            self.looks += 1
            self._evaluation.see()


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
