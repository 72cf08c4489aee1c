"""The check for swapped weights, on each device and without a framework."""

import pytest

pytestmark = pytest.mark.slow


def shift(layer, by):
    for weight in layer.parameters():
        weight.data = weight.data + by


def swaps_the_head(net, inputs):
    code = net["encoder"](inputs)
    shift(net["head"], 1)
    net["head"](code)
    shift(net["head"], -1)


def swaps_a_layer_with_a_part_that_it_never_calls(net, inputs):
    code = net["encoder"](inputs)
    shift(net["attention"], 1)
    net["attention"](code, code, code)
    shift(net["attention"], -1)


def runs_the_head_with_two_sets(net, inputs):
    net["head"](net["encoder"](inputs))
    swaps_the_head(net, inputs)


def lets_a_layer_change_itself(net, inputs):
    net["encoder"](inputs)
    for row in range(3):
        net["embedding"](inputs.new_tensor([row]).long())


def swaps_nothing(net, inputs):
    for _ in range(2):
        net["head"](net["encoder"](inputs))


@pytest.mark.parametrize(
    ("validate", "swapped"),
    [
        (swaps_nothing, set()),
        (lets_a_layer_change_itself, set()),
        (swaps_the_head, {"head"}),
        (swaps_a_layer_with_a_part_that_it_never_calls, {"attention"}),
        (runs_the_head_with_two_sets, None),
    ],
)
def test_each_layer_counts_with_the_weights_that_it_ran_with(device, validate, swapped):
    import torch

    from tune_policies.integrations._scoring.evaluation import Evaluation
    from tune_policies.integrations._scoring.torch_weights import ForwardWatch, TorchWeights

    layers = {
        "encoder": torch.nn.Linear(2, 2),
        "head": torch.nn.Linear(2, 1),
        "attention": torch.nn.MultiheadAttention(2, 1),
        "embedding": torch.nn.Embedding(3, 2, max_norm=0.1),
    }
    weights = TorchWeights(net := torch.nn.ModuleDict(layers))
    for weight in net.parameters():
        weight.data.fill_(2)
    evaluation = Evaluation(weights, weights.fingerprints())
    watch = ForwardWatch(weights, evaluation)
    with torch.no_grad():
        validate(net, torch.ones(1, 2))
    watch.close()
    found = evaluation.differences()
    if swapped is None:
        assert found is None
    else:
        expected = {name for name in weights.tensors() if name.split(".")[0] in swapped}
        assert (
            {name for name, values in found.items() if (values == 3).all()} == expected == {*found}
        )
